// Real FFTs between the tensors of a launch and cache-resident spectra.
#pragma once

#include "layout.h"

namespace promea::cpu::PROMEA_ISA {

template <class From, class To>
__attribute__((noinline)) void convert_row(const From* __restrict source, int64_t stride, To* __restrict destination,
                                           int width) {
    const auto convert = [&](int64_t step) PROMEA_LAMBDA {
        for (int i = 0; i < width; ++i) from_float(to_float(source[i * step]), destination[i]);
    };
    // Constant strides vectorize; 3 is the stride of channels-last RGB images.
    if (stride == 1) convert(1);
    else if (stride == 3) convert(3);
    else convert(stride);
}

// The FFTs and scratch memory of one thread.
class Transform {
  public:
    static size_t get_scratch_size(const Layout& layout) { return 2 * get_line_size(layout) + get_padded_size(layout); }

    Transform(const Layout& layout, ComplexVector* scratch)
        : layout(layout),
          params(layout.params),
          tables(layout.tables),
          line(scratch),
          padded(line + get_line_size(layout)),
          staging(reinterpret_cast<float*>(padded + get_padded_size(layout))) {}

    void transform_rows_forward(int64_t unit, int block, ComplexVector* spectrum) const {
        if (layout.is_spectrum_input) return copy_spectrum<false>(unit, block, spectrum);
        const int row = block * layout.rows_per_block;
        Prefetcher prefetcher = params.height == 1 ? make_spectral_prefetcher(unit, 0, 1) : Prefetcher();
        prefetch_next_input(prefetcher, unit, block);
        transform_line_forward(unit, row, prefetcher);
        const RealFft real_fft = tables.real_fft;
        const int* position = tables.row.position.data();
        const Complex<float>* roots = tables.row_roots.data();
        for (int k = 0; k < real_fft.pair_count(); ++k) real_fft.unpack_spectrum(line, k, position, roots);
        for_each_transpose_block(
            row, spectrum, [&](ComplexVector* block_values, const int* offsets, int count, auto part) PROMEA_LAMBDA {
                Vector v[lane_count];
                static_for<lane_count>([&]<int i>()
                                           PROMEA_LAMBDA { v[i] = i < count ? line[offsets[i]].*part : Vector{}; });
                transpose(v);
                static_for<lane_count>([&]<int i>() PROMEA_LAMBDA { block_values[i].*part = v[i]; });
            });
    }

    template <bool Inverse>
    void transform_columns(int64_t unit, int strip, ComplexVector* spectrum) const {
        const Prefetcher prefetcher =
            Inverse ? Prefetcher() : make_spectral_prefetcher(unit, strip, layout.strip_count);
        transform_line<Inverse>(spectrum + int64_t{strip} * layout.pitch, tables.column, padded, prefetcher);
    }

    void transform_rows_inverse(int64_t unit, int block, ComplexVector* spectrum) const {
        if (layout.is_spectrum_input) return copy_spectrum<true>(unit, block, spectrum);
        const int row = block * layout.rows_per_block;
        const RealFft real_fft = tables.real_fft;
        const int* position = tables.row.position.data();
        const Complex<float>* roots = tables.row_roots.data();
        for_each_transpose_block(row, spectrum,
                                 [&](ComplexVector* block_values, const int* offsets, int count, auto part) PROMEA_LAMBDA {
                                     Vector v[lane_count];
                                     static_for<lane_count>([&]<int i>() PROMEA_LAMBDA { v[i] = block_values[i].*part; });
                                     transpose(v);
                                     static_for<lane_count>([&]<int i>() PROMEA_LAMBDA {
                                         if (i < count) line[offsets[i]].*part = v[i];
                                     });
                                 });
        if (!real_fft.is_packed() && !has_row_pairs(row))
            for (int k = 0; k < real_fft.pair_count(); ++k)
                line[tables.second_positions[k]] = ComplexVector{Vector{}, Vector{}};
        for (int k = 0; k < real_fft.pair_count(); ++k) real_fft.pack_spectrum(line, k, position, roots);
        transform_line_inverse(unit, row);
    }

    // Writes the packed FFT of the block that starts at `row` to `line`.
    void transform_line_forward(int64_t unit, int row, const Prefetcher& prefetcher) const {
        read_rows<false>(unit, row);
        if (has_row_pairs(row)) read_rows<true>(unit, row + lane_count);
        transform_line<false>(line, tables.row, padded, prefetcher);
    }

    void transform_line_inverse(int64_t unit, int row) const {
        const int64_t row_bytes = params.width * get_element_size(params.dtype);
        Prefetcher prefetcher;
        prefetcher.add_stream(params.output, (unit * layout.rows_per_unit + row + layout.rows_per_block) * row_bytes,
                              layout.rows_per_block * row_bytes);
        transform_line<true>(line, tables.row, padded, prefetcher);
        write_rows<false>(unit, row);
        if (has_row_pairs(row)) write_rows<true>(unit, row + lane_count);
    }

    // Copies rows of the input to the output.
    void copy_rows(const Segment& segment) const {
        dispatch_dtype(params.dtype, [&]<class Scalar>() {
            const Scalar* source = static_cast<const Scalar*>(params.input) + params.get_input_offset(segment.plane);
            Scalar* destination = static_cast<Scalar*>(params.output) + segment.plane * params.height * params.width;
            for (int64_t row = segment.first; row < segment.last; ++row)
                convert_row(source + row * params.strides[2], params.strides[3], destination + row * params.width,
                            params.width);
        });
    }

    void prefetch_next_input(Prefetcher& prefetcher, int64_t unit, int block) const {
        const int64_t start = block + 1 < layout.block_count ? get_row_offset(unit, (block + 1) * layout.rows_per_block)
                                                             : get_row_offset(unit + 1, 0);
        prefetcher.add_stream(
            params.input, start * get_element_size(params.dtype),
            layout.rows_per_block * params.width * params.strides[3] * get_element_size(params.dtype));
    }

    ComplexVector* get_line() const { return line; }

  private:
    const Layout& layout;
    const KernelParams& params;
    const FftTables& tables;
    ComplexVector *line, *padded;
    float* staging;  // `lane_count` float rows, for another dtype or stride

    static size_t get_line_size(const Layout& layout) { return layout.tables.real_fft.length() + lane_count; }

    static size_t get_padded_size(const Layout& layout) {
        const int row = layout.tables.row.plan.length, column = layout.tables.column.plan.length;
        return row > column ? row : column;
    }

    bool has_row_pairs(int row) const { return layout.has_paired_rows && row + lane_count < params.height; }

    int get_row_count(int64_t unit, int row) const {
        if (params.height == 1) return minimum<int64_t>(lane_count, params.plane_count() - unit * lane_count);
        return minimum(lane_count, params.height - row);
    }

    int64_t get_row_offset(int64_t unit, int row) const {
        return params.height == 1 ? params.get_input_offset(unit * lane_count + row)
                                  : params.get_input_offset(unit) + row * params.strides[2];
    }

    // Prefetches part `part` of `part_count` of each array that the spectral arithmetic on `unit` accesses.
    Prefetcher make_spectral_prefetcher(int64_t unit, int part, int part_count) const {
        const PlaneParams plane(params, unit * layout.planes_per_unit);
        const int64_t bytes = layout.planes_per_unit * params.frequency_count() * sizeof(float) / part_count;
        Prefetcher prefetcher;
        if (!params.style_count && params.output) prefetcher.add_stream(plane.amplitude, part * bytes, bytes);
        prefetcher.add_stream(plane.spectrum, 2 * part * bytes, 2 * bytes);
        prefetcher.add_stream(plane.amplitude_grad, part * bytes, bytes);
        prefetcher.add_stream(plane.weighted_magnitudes, part * bytes, bytes);
        return prefetcher;
    }

    // Calls function(values, column offsets in `line`, column count, member) for the real and the imaginary part of
    // each square transpose block.
    template <class Function>
    PROMEA_INLINE void for_each_transpose_block(int row, ComplexVector* spectrum, Function function) const {
        for (int second = 0; second <= has_row_pairs(row); ++second) {
            const int* offsets = second ? tables.second_positions.data() : tables.row.position.data();
            ComplexVector* block_values = spectrum + row + second * lane_count;
            for_each_vector(params.column_count(), [&](int k, int count) PROMEA_LAMBDA {
                function(block_values, offsets + k, count, &ComplexVector::re);
                function(block_values, offsets + k, count, &ComplexVector::im);
                block_values += layout.pitch;
            });
        }
    }

    // The second row of a pair is stored in the line's imaginary parts.
    template <bool IsSecondRow>
    void read_rows(int64_t unit, int row) const {
        const int count = get_row_count(unit, row), width = params.width;
        const float* rows[lane_count];
        const int64_t start = get_row_offset(unit, row);
        for (int i = 0; i < count; ++i) {
            const int64_t offset = params.height == 1 ? get_row_offset(unit, i) : start + i * params.strides[2];
            rows[i] = staging + i * width;
            if (params.dtype == ScalarType::float32 && params.strides[3] == 1)
                rows[i] = static_cast<const float*>(params.input) + offset;
            else
                dispatch_dtype(params.dtype, [&]<class Scalar>() {
                    convert_row(static_cast<const Scalar*>(params.input) + offset, params.strides[3],
                                staging + i * width, width);
                });
        }
        if (count < lane_count) memset(staging + count * width, 0, width * sizeof(float));
        for (int i = count; i < lane_count; ++i) rows[i] = staging + count * width;

        ComplexVector* const destination = line;
        const bool is_packed = tables.real_fft.is_packed();
        for_each_vector(width, [&](int n, int sample_count) PROMEA_LAMBDA {
            const FrequencyTile tile{n, sample_count};
            Vector v[lane_count];
            static_for<lane_count>([&]<int i>() PROMEA_LAMBDA { v[i] = tile.load(rows[i]); });
            transpose(v);
            if (IsSecondRow) static_for<lane_count>([&]<int i>() PROMEA_LAMBDA { destination[n + i].im = v[i]; });
            else if (is_packed)
                static_for<lane_count / 2>([&]<int i>()
                                               PROMEA_LAMBDA { destination[n / 2 + i] = {v[2 * i], v[2 * i + 1]}; });
            else static_for<lane_count>([&]<int i>() PROMEA_LAMBDA { destination[n + i] = {v[i], Vector{}}; });
        });
    }

    template <bool IsSecondRow>
    void write_rows(int64_t unit, int row) const {
        const int count = get_row_count(unit, row), width = params.width;
        const int64_t start = (unit * layout.rows_per_unit + row) * width;
        const bool is_direct = params.dtype == ScalarType::float32 && count == lane_count,
                   is_packed = tables.real_fft.is_packed();
        float* const destination = is_direct ? static_cast<float*>(params.output) + start : staging;
        const ComplexVector* const source = line;
        for_each_vector(width, [&](int n, int sample_count) PROMEA_LAMBDA {
            const FrequencyTile tile{n, sample_count};
            Vector v[lane_count];
            if (IsSecondRow) static_for<lane_count>([&]<int i>() PROMEA_LAMBDA { v[i] = source[n + i].im; });
            else if (is_packed)
                static_for<lane_count>(
                    [&]<int i>() PROMEA_LAMBDA { v[i] = i % 2 ? source[n / 2 + i / 2].im : source[n / 2 + i / 2].re; });
            else static_for<lane_count>([&]<int i>() PROMEA_LAMBDA { v[i] = source[n + i].re; });
            transpose(v);
            static_for<lane_count>([&]<int i>() PROMEA_LAMBDA { tile.store(destination + i * width, v[i]); });
        });
        if (is_direct) return;
        dispatch_dtype(params.dtype, [&]<class Scalar>() {
            convert_row(staging, 1, static_cast<Scalar*>(params.output) + start, count * width);
        });
    }

    template <bool ToOutput>
    void copy_spectrum(int64_t plane, int block, ComplexVector* spectrum) const {
        const int64_t start = 2 * plane * params.frequency_count();
        layout.for_each_segment(plane, block, spectrum, [&](const Segment& segment) {
            layout.for_each_frequency_tile(segment, [&](const FrequencyTile& tile, ComplexVector& points) PROMEA_LAMBDA {
                if constexpr (ToOutput) tile.store_complex(static_cast<float*>(params.output) + start, points);
                else points = tile.load_complex(static_cast<const float*>(params.input) + start);
            });
        });
    }
};

}  // namespace promea::cpu::PROMEA_ISA
