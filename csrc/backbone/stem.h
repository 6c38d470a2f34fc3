// The two passes over the feature map of a ResNet stem: 3 x 3 pooling with stride 2 fused with BatchNorm's sums, and
// its backward pass.
#pragma once

#include "../cpu/parallel.h"
#include "feature_map.h"
#include "kernels.h"

namespace promea::backbone::PROMEA_ISA {
namespace {

// Calls function(image, first channel) for each vector of channels of each image.
template <class Function>
void for_each_channel_vector(const PoolParams& params, int thread_count, Function function) {
    const int64_t vector_count = params.channels / lane_count;
    cpu::parallel_region(thread_count, [&](int) {
        cpu::parallel_for(params.shape.batch_size * vector_count,
                          [&](int64_t task) { function(task / vector_count, task % vector_count * lane_count); });
    });
}

void batch_norm_max_pool(const PoolParams& params, const float* scales, void* pooled, float* sums, int thread_count) {
    const int64_t height = params.shape.height, width = params.shape.width, channels = params.channels;
    for_each_channel_vector(params, thread_count, [&](int64_t image, int64_t channel) {
        const Indices sign = Indices(load(scales + channel)) & INT32_MIN;
        Vector total{}, square_total{};
        for (int64_t top = 0; top < height; top += 2) {
            Vector row_total{}, row_square_total{};
            for (int64_t left = 0; left < width; left += 2) {
                const Element* center = static_cast<const Element*>(params.x) +
                                        ((image * height + top) * width + left) * channels + channel;
                Vector best = Vector{} - INFINITY;
                static_for<9>([&]<int tap>() PROMEA_LAMBDA {
                    constexpr int y = tap / 3 - 1, x = tap % 3 - 1;
                    if (top + y < 0 || left + x < 0) return;
                    const Vector value = load_elements(center + (y * width + x) * channels);
                    if (y >= 0 && x >= 0) row_total += value, row_square_total += value * value;
                    // The tap index replaces the lowest four bits.
                    const auto candidate = Vector(((Indices(value) ^ sign) & -16) | tap);
                    best = candidate > best ? candidate : best;
                });
                const int64_t pooled_offset = ((image * height + top) / 2 * width + left) / 2 * channels + channel;
                store_elements(static_cast<Element*>(pooled) + pooled_offset, Vector((Indices(best) ^ sign) & -16));
                store_bytes(params.taps + pooled_offset, Indices(best) & 15);
            }
            total += row_total, square_total += row_square_total;
        }
        store(sums + 2 * image * channels + channel, total);
        store(sums + (2 * image + 1) * channels + channel, square_total);
    });
}

void batch_norm_max_pool_backward(const PoolParams& params, const void* grad, const float* affine_coefficients,
                                  void* output, int thread_count) {
    const int64_t height = params.shape.height, width = params.shape.width, channels = params.channels;
    for_each_channel_vector(params, thread_count, [&](int64_t image, int64_t channel) {
        const Vector slope = load(affine_coefficients + channel),
                     offset = load(affine_coefficients + channels + channel);
        for (int64_t top = 0; top < height; top += 2)
            for (int64_t left = 0; left < width; left += 2) {
                const int64_t corner_offset = ((image * height + top) * width + left) * channels + channel;
                const auto get_pixel_offset = [&](int i) PROMEA_LAMBDA {
                    return corner_offset + (i / 2 * width + i % 2) * channels;
                };
                Vector sums[4];
                static_for<4>([&]<int i>() PROMEA_LAMBDA {
                    sums[i] =
                        slope * load_elements(static_cast<const Element*>(params.x) + get_pixel_offset(i)) + offset;
                });
                // These 2 x 2 pixels lie in four windows.
                static_for<4>([&]<int window>() PROMEA_LAMBDA {
                    constexpr int window_y = window / 2 * 2, window_x = window % 2 * 2;
                    if (top + window_y == height || left + window_x == width) return;
                    const int64_t pooled_offset =
                        ((image * height + top + window_y) / 2 * width + left + window_x) / 2 * channels + channel;
                    const Indices taps = load_bytes(params.taps + pooled_offset);
                    const Vector window_grad = load_elements(static_cast<const Element*>(grad) + pooled_offset);
                    static_for<4>([&]<int i>() PROMEA_LAMBDA {
                        constexpr int y = i / 2 - window_y + 1, x = i % 2 - window_x + 1;
                        if constexpr (y >= 0 && x >= 0) sums[i] = taps == 3 * y + x ? sums[i] + window_grad : sums[i];
                    });
                });
                static_for<4>([&]<int i>() PROMEA_LAMBDA {
                    store_elements(static_cast<Element*>(output) + get_pixel_offset(i), sums[i]);
                });
            }
    });
}

}  // namespace
}  // namespace promea::backbone::PROMEA_ISA
