// FFT tables and the workspace. Compiled without vector flags, so that the linker cannot share allocator or container
// code for a newer instruction set with the portable kernel.
#pragma once

#include <cstddef>

#include "../core/kernel_params.h"
#include "line_fft.h"

namespace promea::cpu {

constexpr int max_lane_count = 16;

struct FftTables {
    RealFft real_fft;
    FftAxis row, column;
    std::vector<Complex<float>> row_roots;
    std::vector<int> second_positions;  // frequency positions of the second row of an odd-width pair
    // Indexed by half-spectrum column, padded to full vectors.
    std::vector<float> squared_frequencies, multiplicities;

    explicit FftTables(const KernelParams& params);
};

// Both results are thread-local and valid until the thread's next call.
const FftTables& get_tables(const KernelParams& params);
std::byte* get_workspace(size_t bytes);

// Page faults on a new array with small pages take longer than its FFT.
void prefer_huge_pages(void* array, size_t bytes);

// Frees the workspace if it exceeds max_retained_workspace_bytes.
void trim_workspace();

}  // namespace promea::cpu
