#include "geometry.h"

#include <algorithm>
#include <cmath>

namespace promea::cuda {
namespace {

bool compute_shared_layout(const KernelParams& params, int max_shared_bytes, LaunchGeometry& geometry) {
    const int64_t point_count = int64_t{geometry.planes_per_block} * params.height * geometry.pitch;
    int64_t end = point_count * sizeof(Complex<float>);
    const auto reserve = [&](int64_t count, int size) {
        return static_cast<int>(std::exchange(end, end + count * size));
    };
    // About one butterfly per thread, rounded up to full warps per plane.
    const int64_t preferred_size = ceil_div(point_count / geometry.planes_per_block, 16 * warp_size) * warp_size;
    // With half the threads, two blocks can share a multiprocessor if their planes also fit.
    const int available_threads =
        params.height > 1 && 2 * end < max_shared_bytes - 16384 ? max_threads / 2 : max_threads;
    geometry.group_size =
        static_cast<int>(std::min<int64_t>(preferred_size, available_threads / geometry.planes_per_block));

    geometry.row_roots = reserve(params.width, sizeof(Complex<float>));
    geometry.column_roots = reserve(params.height, sizeof(Complex<float>));
    geometry.row_positions = reserve(geometry.real_fft.length() + 1, sizeof(int));
    geometry.column_positions = reserve(params.height, sizeof(int));
    geometry.warp_moments =
        reserve(int64_t{geometry.thread_count() / warp_size} * params.moment_count(), sizeof(float));
    geometry.moments = reserve(int64_t{geometry.planes_per_block} * params.moment_count(), sizeof(float));
    geometry.shared_bytes = reserve(0, 0);
    return end <= max_shared_bytes;
}

}  // namespace

bool make_geometry(const KernelParams& params, int max_shared_bytes, LaunchGeometry& geometry) {
    if (std::max(params.height, params.width) > max_fft_length || get_rough_factor(params.height * params.width) > 1)
        return false;
    geometry.real_fft = {params.width, static_cast<float>(1 / std::sqrt(double{1} * params.height * params.width))};
    geometry.row_plan = make_plan(geometry.real_fft.length());
    geometry.column_plan = make_plan(params.height);
    geometry.pitch = (geometry.real_fft.length() + 1) | 1;
    const int max_planes_per_block = params.height == 1 ? max_threads / warp_size : 1;
    for (geometry.planes_per_block = max_planes_per_block; geometry.planes_per_block; geometry.planes_per_block /= 2)
        if (compute_shared_layout(params, max_shared_bytes, geometry)) return true;
    return false;
}

int compute_block_count(const KernelParams& params, const LaunchGeometry& geometry, int resident_block_count) {
    const int64_t unit_count = ceil_div(params.plane_count(), geometry.planes_per_block);
    if (!params.needs_reduction()) return static_cast<int>(std::min<int64_t>(unit_count, 1 << 30));
    // The channels of an image synchronize, so they must run in the same wave.
    return static_cast<int>(std::min<int64_t>(unit_count, resident_block_count / params.channels * params.channels));
}

}  // namespace promea::cuda
