// The reduction over the batch in the bank gradient: a matrix product too narrow for BLAS to be efficient.
#pragma once

#include "layout.h"
#include "parallel.h"

namespace promea::cpu::PROMEA_ISA {

// output (style_count, length) = transposed coefficients (row_count, style_count) @ rows (row_count, length)
struct MatmulParams {
    const float *coefficients, *rows;
    float* output;
    int64_t row_count, length;
    int style_count;
};

template <int RowCount>
PROMEA_INLINE void accumulate_rows(const MatmulParams params, int64_t row, int64_t start, int column_count) {
    const float *coefficients = params.coefficients + row * params.style_count,
                *rows = params.rows + row * params.length;
    for_each_vector(column_count, [&](int column, int count) PROMEA_LAMBDA {
        const FrequencyTile tile{start + column, count};
        Vector values[RowCount];
        static_for<RowCount>([&]<int i>() PROMEA_LAMBDA {
            values[i] = tile.load(rows + i * params.length);
            if (row + RowCount + i < params.row_count)
                __builtin_prefetch(rows + (RowCount + i) * params.length + tile.offset, 0, 2);
        });
        for (int k = 0; k < params.style_count; ++k) {
            Vector sum = values[0] * coefficients[k];
            static_for<RowCount - 1>(
                [&]<int i>() PROMEA_LAMBDA { sum += values[i + 1] * coefficients[(i + 1) * params.style_count + k]; });
            tile.store(params.output + k * params.length,
                       row ? tile.load(params.output + k * params.length) + sum : sum);
        }
    });
}

inline void reduce_column_range(const MatmulParams& params, int64_t start, int column_count) {
    int64_t row = 0;
    for (; row + 8 <= params.row_count; row += 8) accumulate_rows<8>(params, row, start, column_count);
    for (; row + 2 <= params.row_count; row += 2) accumulate_rows<2>(params, row, start, column_count);
    if (row < params.row_count) accumulate_rows<1>(params, row, start, column_count);
}

inline void reduce_rows(const MatmulParams& params, int thread_count) {
    thread_count = select_thread_count(thread_count, params.row_count * params.length);
    // One thread sums each element in row order, so the result does not depend on `chunk_size`.
    const int chunk_size =
        ceil_div(minimum<int64_t>(1024, ceil_div(params.length, thread_count)), lane_count) * lane_count;
    parallel_region(thread_count, [&](int) {
        parallel_for(ceil_div(params.length, chunk_size), [&](int64_t task) {
            reduce_column_range(params, task * chunk_size,
                                minimum<int64_t>(chunk_size, params.length - task * chunk_size));
        });
    });
}

// Adds the gradient through the bank's norms, a multiple of -bank * radius^2, to the bank gradient of align.
inline void add_bank_norm_grad(const Layout& layout, int thread_count) {
    const KernelParams& params = layout.params;
    const int64_t length = params.channels * params.frequency_count();
    parallel_region(select_thread_count(thread_count, params.style_count * length), [&](int) {
        parallel_for(params.style_count, [&](int64_t style) {
            const float* coefficients = params.coefficients + 2 * params.batch_size * params.style_count + style;
            double total = 0;
            for (int64_t image = 0; image < params.batch_size; ++image)
                total += coefficients[image * params.style_count];
            const float norm_coefficient = static_cast<float>(total);
            for (int64_t start = style * length; start < (style + 1) * length; start += params.frequency_count()) {
                const float* style_amplitude = params.amplitude + start;
                float* grad = params.bank_grad + start;
                for (int row = 0; row < params.height; ++row)
                    layout.for_each_row_tile(row, [&](const FrequencyTile& tile) PROMEA_LAMBDA {
                        tile.store(grad, tile.load(grad) -
                                             tile.load(style_amplitude) * tile.squared_radius() * norm_coefficient);
                    });
            }
        });
    });
}

}  // namespace promea::cpu::PROMEA_ISA
