// The partitioning of a launch on a CPU.
//
// A unit is one plane, or `lane_count` one-dimensional signals. Its rows are transformed one block at a time, one row
// per lane (two in a plane of odd width). Its spectrum is stored as contiguous strips of `lane_count` adjacent columns,
// so that a column FFT runs in the L1 cache.
#pragma once

#include "../core/spectral.h"
#include "frequency_tile.h"

namespace promea::cpu::PROMEA_ISA {

using ComplexVector = Complex<Vector>;

// Calls function(start, count) on each full vector, where `count` is a constant, and then on the remainder.
template <class Function>
PROMEA_INLINE void for_each_vector(int element_count, Function function) {
    int start = 0;
    for (; start + lane_count <= element_count; start += lane_count) function(start, lane_count);
    if (start < element_count) function(start, element_count % lane_count);
}

// Rows [first, last) of one plane, in a unit's spectrum.
struct Segment {
    int64_t plane;
    int first, last;
    ComplexVector* spectrum;
};

struct Layout {
    const KernelParams& params;
    const FftTables& tables;
    const bool is_spectrum_input = params.dtype == ScalarType::spectrum;
    const int planes_per_unit = params.height == 1 && !is_spectrum_input ? lane_count : 1;
    const int rows_per_unit = planes_per_unit * params.height;
    // Signals are never paired, because each would receive the other's rounding errors.
    const bool has_paired_rows = !tables.real_fft.is_packed() && params.height > lane_count;
    const int rows_per_block = has_paired_rows ? 2 * lane_count : lane_count;
    const int block_count = ceil_div(rows_per_unit, rows_per_block);
    const int strip_count = ceil_div(params.column_count(), lane_count);
    // Odd, so that the strips of one row map to different cache sets.
    const int pitch = (is_spectrum_input ? rows_per_unit : block_count * rows_per_block) | 1;
    const int64_t unit_size = int64_t{strip_count} * pitch;
    const float inverse_height = 1.0f / params.height;

    template <class Function>
    PROMEA_INLINE void for_each_segment(int64_t unit, int block, ComplexVector* spectrum, Function function) const {
        const int64_t first = unit * planes_per_unit, last = minimum(first + planes_per_unit, params.plane_count());
        for (int64_t plane = first; plane < last; ++plane)
            function(Segment{plane, block * rows_per_block, minimum((block + 1) * rows_per_block, params.height),
                             spectrum + (plane - first)});
    }

    template <class Function>
    PROMEA_INLINE void for_each_row_tile(int row, Function function) const {
        const int column_count = params.column_count();
        const bool interleaved = is_spectrum_input;
        const float *frequencies = tables.squared_frequencies.data(), *multiplicities = tables.multiplicities.data();
        const float frequency = get_squared_frequency(row, params.height, inverse_height);
        for_each_vector(column_count, [&](int k, int count) PROMEA_LAMBDA {
            function(FrequencyTile{int64_t{row} * column_count + k, count, frequency, frequencies + k,
                                   multiplicities + k, interleaved});
        });
    }

    // Calls function(tile, spectrum values) in the memory order of the amplitudes.
    template <class Function>
    PROMEA_INLINE void for_each_frequency_tile(const Segment& segment, Function function) const {
        const int step = pitch;
        for (int row = segment.first; row < segment.last; ++row) {
            ComplexVector* points = segment.spectrum + (is_spectrum_input ? row : tables.column.position[row]);
            for_each_row_tile(row, [&](const FrequencyTile& tile) PROMEA_LAMBDA {
                function(tile, *points);
                points += step;
            });
        }
    }
};

}  // namespace promea::cpu::PROMEA_ISA
