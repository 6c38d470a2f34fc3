// Parameters of one spectral kernel launch. Shapes are defined in promea/ops/spectral/interface.py. An output whose
// pointer is null is not computed.
#pragma once

#include "dtype.h"

namespace promea {

enum class Operation { recombine, align, recombine_backward, align_backward };

struct KernelParams {
    Operation operation;
    ScalarType dtype;
    int64_t batch_size;
    int channels, height, width;

    const void* input;  // x, or the gradient of the output
    int64_t strides[4];
    void* output;     // the output, or the gradient of x
    float* spectrum;  // written by the forward pass, read by the backward pass

    const float* amplitude;  // the bank if style_count > 0
    int64_t amplitude_batch_stride, amplitude_channel_stride;
    int style_count;
    float eps;
    float* moments;  // reduction buffer shared by the GPU blocks: (B, C, moment_count())

    // Written by align and read by align_backward. mix_recombine reads `weights`.
    float *weights, *similarity, *cosines, *image_scale, *bank_scale;
    float temperature, threshold;
    bool softmax;

    // Backward only. FrequencyKernels in promea/ops/spectral/torch_fft_backend.py defines the first four.
    float *amplitude_grad, *weighted_magnitudes;
    const float *bank_grad_coefficients, *magnitude_grad_coefficients;
    float* weights_grad;  // an output of recombine_backward, an input of align_backward
    const float* similarity_grad;
    // For the bank gradient of align. `coefficients` (3, B, K) multiplies amplitude_grad, weighted_magnitudes and
    // -bank * radius^2. `squared_radii` (H, V) is radius^2.
    float *coefficients, *squared_radii;
    // CPU only. If set, the kernel reduces over the batch and keeps the per-image terms in its workspace.
    float* bank_grad;

    PROMEA_INLINE bool is_backward() const { return operation >= Operation::recombine_backward; }
    // Whether a reduction over each image runs between the forward and the inverse FFT.
    PROMEA_INLINE bool needs_reduction() const { return operation == Operation::align || weights_grad; }
    PROMEA_INLINE int64_t plane_count() const { return batch_size * channels; }
    PROMEA_INLINE int column_count() const { return width / 2 + 1; }
    PROMEA_INLINE int64_t frequency_count() const { return int64_t{height} * column_count(); }
    PROMEA_INLINE int moment_count() const { return 2 * style_count + 2; }
    PROMEA_INLINE int reduced_moment_count() const { return is_backward() ? style_count : moment_count(); }
    PROMEA_INLINE int64_t get_input_offset(int64_t plane) const {
        return plane / channels * strides[0] + plane % channels * strides[1];
    }
};

}  // namespace promea
