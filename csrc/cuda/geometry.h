// The partitioning of a launch into blocks, and the layout of a block's shared memory.
#pragma once

#include "../core/fft.h"
#include "../core/kernel_params.h"

namespace promea::cuda {

constexpr int warp_size = 32;
constexpr int max_threads = 512;

// A block holds one plane or several one-dimensional signals, each processed by a thread group of full warps.
struct LaunchGeometry {
    RealFft real_fft;
    FftPlan row_plan, column_plan;
    int planes_per_block, group_size;
    int pitch;  // points per row; odd, so that adjacent rows map to different banks

    // Byte offsets in shared memory, which starts with the points, and its total size.
    int row_roots, column_roots, row_positions, column_positions, warp_moments, moments, shared_bytes;

    PROMEA_INLINE int thread_count() const { return planes_per_block * group_size; }
};

// The angle of exp(-2 pi i power / order) divided by pi, reduced to [-1, 1] for float accuracy.
PROMEA_INLINE float get_angle_over_pi(int power, int order) {
    return 2.0f * (2 * power > order ? order - power : -power) / order;
}

// Returns whether the shape is supported with `max_shared_bytes` of shared memory per block.
bool make_geometry(const KernelParams& params, int max_shared_bytes, LaunchGeometry& geometry);

// The grid size, given the number of blocks that the device can run concurrently. Zero if that number is too small.
int compute_block_count(const KernelParams& params, const LaunchGeometry& geometry, int resident_block_count);

}  // namespace promea::cuda
