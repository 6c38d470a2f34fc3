#pragma once

#include <string>
#include <vector>

#include "../core/kernel_params.h"

namespace promea::cpu {

// The instruction sets that were compiled and that this processor supports, fastest first.
std::vector<std::string> list_instruction_sets();

void launch(const KernelParams& params, size_t instruction_set, int thread_count);

}  // namespace promea::cpu
