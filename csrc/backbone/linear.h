// Linear layers and dense convolutions as int16 matrix products. Each row's result is independent of the other rows.
#pragma once

#include <algorithm>
#include <numbers>

#include "../cpu/parallel.h"
#include "../cpu/tables.h"
#include "feature_map.h"
#include "kernels.h"
#include "panel.h"

namespace promea::backbone::PROMEA_ISA {
namespace {

// The rows that are multiplied by the whole weight before the next ones are packed. They stay in the L2 cache.
constexpr int64_t row_block_bytes = 320 << 10, max_panels_per_block = 128 / block_size;

void gather_vectors(const Matrix& matrix, int64_t first, Slice* slices) {
    if (matrix.transposed)
        gather_columns(matrix.values + first, matrix.count, matrix.count - first, matrix.depth, slices);
    else gather_rows(matrix.values + first * matrix.depth, matrix.depth, matrix.count - first, matrix.depth, slices);
}

// Copies the windows from `first` on to the rows of `destination`.
void copy_windows(const Matrix& x, const Windows& windows, int64_t first, float* destination) {
    const int64_t line_length = x.depth / windows.size, channels = line_length / windows.size;
    for (int64_t index = first; index < std::min(first + block_size, x.count); ++index) {
        const int64_t row = index / windows.out_width, image = row / windows.out_height;
        const int64_t top = row % windows.out_height * windows.stride - windows.padding,
                      left = index % windows.out_width * windows.stride - windows.padding;
        const int64_t start = std::max<int64_t>(0, -left) * channels,
                      stop = std::min(windows.size, windows.width - left) * channels;
        for (int64_t y = top; y < top + windows.size; ++y, destination += line_length) {
            const bool is_in_bounds = 0 <= y && y < windows.height && start < stop;
            if (!is_in_bounds || stop - start < line_length) std::fill_n(destination, line_length, 0.f);
            if (!is_in_bounds) continue;
            const float* source = x.values + ((image * windows.height + y) * windows.width + left) * channels + start;
            std::copy_n(source, stop - start, destination + start);
        }
    }
}

PROMEA_INLINE Vector apply_gelu(Vector x, const std::array<float, 3>& c) {
    const Vector square = x * x > 50 ? 50 : x * x;
    return x / (1 + approximate_exp2(-std::numbers::log2e_v<float> * x * (c[0] + square * (c[1] + square * c[2]))));
}

[[gnu::noinline]] void write_outputs(const LinearParams& params, const Slice* products, int64_t first_row,
                                     int row_count, int64_t column) {
    const auto coefficients = params.gelu_coefficients;
    const int64_t stride = params.out_features, count = stride - column;
    const float* const residual = params.residual;
    float* const y = params.y;
    const bool relu = params.relu;
    Slice bias{};
    for (int half = 0; half < 2 && params.bias; ++half)
        bias[half] = load_first(params.bias + column + half * lane_count, count - half * lane_count);
    for (int row = 0; row < row_count; ++row)
        static_for<2>([&]<int half>() PROMEA_LAMBDA {
            const int64_t offset = (first_row + row) * stride + column + half * lane_count;
            Vector value = products[row][half] + bias[half];
            if (residual) value += load_first(residual + offset, count - half * lane_count);
            if (coefficients[0]) value = apply_gelu(value, coefficients);
            store_first(y + offset, relu ? apply_relu(value) : value, count - half * lane_count);
        });
}

int64_t get_packed_bytes(int64_t count, int64_t depth) { return ceil_div(count, block_size) * Panel::get_bytes(depth); }

void pack_matrix(const Matrix& matrix, std::byte* destination, int thread_count) {
    cpu::prefer_huge_pages(destination, get_packed_bytes(matrix.count, matrix.depth));
    std::byte* memory = cpu::get_workspace(thread_count * get_slices_bytes(matrix.depth));
    cpu::parallel_region(thread_count, [&](int thread) {
        auto* slices = reinterpret_cast<Slice*>(memory + thread * get_slices_bytes(matrix.depth));
        cpu::parallel_for(ceil_div(matrix.count, block_size), [&](int64_t index) {
            gather_vectors(matrix, index * block_size, slices);
            quantize_panel(slices, matrix.depth, Panel(destination, index, matrix.depth));
        });
    });
    cpu::trim_workspace();
}

void linear(const LinearParams& params, int thread_count) {
    const Matrix& x = params.x;
    const int64_t panel_count = ceil_div(x.count, block_size), column_count = ceil_div(params.out_features, block_size);
    const int64_t block_panels =
        std::clamp<int64_t>(row_block_bytes / Panel::get_bytes(x.depth), 1, max_panels_per_block);
    // With few rows, the threads divide the columns, so that each reads only its part of the weight.
    const int64_t part_count = panel_count < 4 * thread_count ? thread_count : 1,
                  row_threads = thread_count / part_count;
    const int64_t block_count = ceil_div(ceil_div(panel_count, block_panels), row_threads) * row_threads;
    const int64_t slices_bytes = get_slices_bytes(x.depth);
    const int64_t scratch_bytes = 2 * slices_bytes + block_panels * Panel::get_bytes(x.depth);
    std::byte* memory = cpu::get_workspace(thread_count * scratch_bytes);
    cpu::prefer_huge_pages(params.y, sizeof(float) * x.count * params.out_features);

    cpu::parallel_region(thread_count, [&](int thread) {
        std::byte *scratch = memory + thread * scratch_bytes, *panels = scratch + 2 * slices_bytes;
        auto* slices = reinterpret_cast<Slice*>(scratch);
        auto* window_rows = reinterpret_cast<float*>(scratch + slices_bytes);
        cpu::parallel_for(block_count * part_count, [&](int64_t task) {
            const int64_t block = task % block_count, part = task / block_count;
            const int64_t first = block * panel_count / block_count, last = (block + 1) * panel_count / block_count;
            for (int64_t panel = first; panel < last; ++panel) {
                if (params.windows.size) {
                    copy_windows(x, params.windows, panel * block_size, window_rows);
                    gather_rows(window_rows, x.depth, x.count - panel * block_size, x.depth, slices);
                } else gather_vectors(x, panel * block_size, slices);
                quantize_panel(slices, x.depth, Panel(panels, panel - first, x.depth), params.norm_epsilon);
            }
            for (int64_t column = part * column_count / part_count; column < (part + 1) * column_count / part_count;
                 ++column)
                for (int64_t panel = first; panel < last; ++panel) {
                    const int row_count = minimum<int64_t>(block_size, x.count - panel * block_size);
                    Slice products[block_size];
                    multiply_panels(Panel(panels, panel - first, x.depth), row_count,
                                    Panel(params.weight, column, x.depth), products);
                    write_outputs(params, products, panel * block_size, row_count, column * block_size);
                }
        });
    });
    cpu::trim_workspace();
}

}  // namespace
}  // namespace promea::backbone::PROMEA_ISA
