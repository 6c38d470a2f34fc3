#pragma once

#include "../core/kernel_params.h"

namespace promea::cuda {

// Call once per device, outside stream capture. Returns the maximum bytes of shared memory per block.
int initialize_device(int device);

bool supports_input(int device, int channels, int height, int width, int style_count);

// One launch on `stream`, without allocation, copy or synchronization.
void launch(const KernelParams& params, int device, uintptr_t stream);

}  // namespace promea::cuda
