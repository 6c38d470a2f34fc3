// One instruction set's kernels.
#include "attention.h"
#include "convolution.h"
#include "linear.h"
#include "stem.h"

namespace promea::backbone::PROMEA_ISA {

extern constinit const Kernels kernels{winograd_conv2d,
                                       winograd_conv2d_backward_weight,
                                       batch_norm_max_pool,
                                       batch_norm_max_pool_backward,
                                       get_packed_bytes,
                                       pack_matrix,
                                       linear,
                                       attention};

}  // namespace promea::backbone::PROMEA_ISA
