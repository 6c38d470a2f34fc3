// Panels: `block_size` vectors, quantized to int16 and interleaved. Either operand of a matrix product is a row of
// them.
#pragma once

#include "int16.h"

namespace promea::backbone::PROMEA_ISA {

// One element of each of a panel's vectors, or one row of the product of two panels.
using Slice = Vector[2];

struct Panel {
    float* scales;   // dequantization scale per vector
    int32_t* words;  // (pair_count, block_size)
    int64_t pair_count;

    static int64_t get_bytes(int64_t depth) { return 4 * block_size * (1 + ceil_div(depth, 2)); }

    // Entry `index` of an array of panels.
    Panel(const std::byte* array, int64_t index, int64_t depth)
        : scales(reinterpret_cast<float*>(const_cast<std::byte*>(array) + index * get_bytes(depth))),
          words(reinterpret_cast<int32_t*>(scales + block_size)),
          pair_count(ceil_div(depth, 2)) {}
};

// The scratch memory for the slices of one panel, which are written one vector's length at a time.
inline int64_t get_slices_bytes(int64_t depth) { return (depth + lane_count) * sizeof(Slice); }

// `count` may lie outside of [0, lane_count].
PROMEA_INLINE Vector load_first(const float* source, int64_t count) {
    return count >= lane_count ? load(source) : count > 0 ? load(source, count) : Vector{};
}

PROMEA_INLINE void store_first(float* destination, Vector value, int64_t count) {
    if (count >= lane_count) store(destination, value);
    else if (count > 0) store(destination, value, count);
}

// Reads up to `block_size` of `count` vectors, each of which is contiguous. Missing ones repeat the last.
inline void gather_rows(const float* source, int64_t stride, int64_t count, int64_t depth, Slice* slices) {
    for (int half = 0; half < 2; ++half) {
        const float* rows[lane_count];
        for (int lane = 0; lane < lane_count; ++lane)
            rows[lane] = source + minimum<int64_t>(half * lane_count + lane, count - 1) * stride;
        const auto transpose_square = [&](int64_t first, auto read) PROMEA_LAMBDA {
            Vector square[lane_count];
            static_for<lane_count>([&]<int lane>() PROMEA_LAMBDA { square[lane] = read(rows[lane] + first); });
            transpose(square);
            static_for<lane_count>([&]<int i>() PROMEA_LAMBDA { slices[first + i][half] = square[i]; });
        };
        int64_t first = 0;
        for (; first + lane_count <= depth; first += lane_count)
            transpose_square(first, [](const float* values) PROMEA_LAMBDA { return load(values); });
        if (first < depth)
            transpose_square(first, [&](const float* values) PROMEA_LAMBDA { return load(values, depth - first); });
    }
}

// Reads up to `block_size` of `count` adjacent vectors, whose elements are `stride` apart. Missing ones are zero.
inline void gather_columns(const float* source, int64_t stride, int64_t count, int64_t depth, Slice* slices) {
    for (int64_t index = 0; index < depth; ++index, source += stride) {
        __builtin_prefetch(source + 16 * stride);
        for (int half = 0; half < 2; ++half)
            slices[index][half] = load_first(source + half * lane_count, count - half * lane_count);
    }
}

// Returns the sum of function(element) over one half of `slices`, in two chains.
template <class Function>
PROMEA_INLINE Vector sum_elements(const Slice* slices, int half, int64_t depth, Function function) {
    Vector even{}, odd{};
    for (int64_t index = 0; index + 1 < depth; index += 2)
        even += function(slices[index][half]), odd += function(slices[index + 1][half]);
    return depth % 2 ? even + odd + function(slices[depth - 1][half]) : even + odd;
}

// With a positive `norm_epsilon`, each vector is standardized. `slices` is overwritten.
[[gnu::noinline]] inline void quantize_panel(Slice* slices, int64_t depth, const Panel& panel, float norm_epsilon = 0) {
    for (int half = 0; half < 2; ++half) {
        if (norm_epsilon > 0) {
            const Vector mean = sum_elements(slices, half, depth, [](Vector x) { return x; }) / float(depth);
            for (int64_t index = 0; index < depth; ++index) slices[index][half] -= mean;
        }
        const Vector squares = sum_elements(slices, half, depth, [](Vector x) { return x * x; });
        const Vector factor = compute_quantization_factor(squares);
        const Vector gain = norm_epsilon > 0 ? inverse_sqrt(squares / float(depth) + norm_epsilon) : Vector{} + 1;
        store(panel.scales + half * lane_count, gain / factor);
        slices[depth][half] = Vector{};
        for (int64_t pair = 0; pair < panel.pair_count; ++pair)
            store_quantized_pair(panel.words + pair * block_size + half * lane_count, slices[2 * pair][half],
                                 slices[2 * pair + 1][half], factor);
    }
}

// Writes the dot products of the first `row_count` vectors of `left` with those of `right`, and up to
// `rows_per_microkernel` - 1 further rows.
[[gnu::noinline]] inline void multiply_panels(const Panel& left, int row_count, const Panel& right, Slice* products) {
    // Both operands of a chunk stay in the L1 cache.
    constexpr int64_t pairs_per_chunk = 3072 / block_size;
    Sums partial_sums[block_size / rows_per_microkernel];
    const Vector column_scales[] = {load(right.scales), load(right.scales + lane_count)};
    for (int64_t pair = 0; pair < left.pair_count; pair += pairs_per_chunk)
        for (int row = 0; row < row_count; row += rows_per_microkernel) {
            Sums sums{}, &saved_sums = partial_sums[row / rows_per_microkernel];
            const auto for_each_sum = [](auto function)
                                          PROMEA_LAMBDA { static_for<2 * rows_per_microkernel>(function); };
            if (pair) for_each_sum([&]<int i>() PROMEA_LAMBDA { sums[i] = saved_sums[i]; });
            accumulate_products(sums, left.words + pair * block_size + row, 1, block_size,
                                right.words + pair * block_size, minimum(pairs_per_chunk, left.pair_count - pair));
            if (pair + pairs_per_chunk < left.pair_count)
                for_each_sum([&]<int i>() PROMEA_LAMBDA { saved_sums[i] = sums[i]; });
            else
                for_each_sum([&]<int i>() PROMEA_LAMBDA {
                    products[row + i / 2][i % 2] =
                        __builtin_convertvector(sums[i], Vector) * left.scales[row + i / 2] * column_scales[i % 2];
                });
        }
}

// 2^x, saturated at 2^+-100, with a relative error below 4e-6.
PROMEA_INLINE Vector approximate_exp2(Vector x) {
    x = x < -100 ? -100 : x > 100 ? 100 : x;
    const Vector rounded = x + rounding_offset, f = x - (rounded - rounding_offset);
    const Vector power = 0.99999926f + f * (0.69312181f + f * (0.24024745f + f * (0.05591786f + f * 0.00957010f)));
    return power * Vector((Indices(rounded) + 127) << 23);
}

}  // namespace promea::backbone::PROMEA_ISA
