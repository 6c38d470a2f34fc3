// The spectral operators on one-dimensional signals. Each signal stays in one lane from the forward FFT to the inverse
// FFT, so no complex data is transposed and no sum crosses lanes.
//
// The saved spectrum of a unit has shape (V, 2, signals) and occupies the memory of those signals in (B, C, V, 2).
#pragma once

#include "../core/moments.h"
#include "transform.h"

namespace promea::cpu::PROMEA_ISA {

// One frequency of a unit's signals: a Tile type for SpectralFormulas.
struct SignalTile {
    using Real = Vector;

    int index;
    const float *squared_frequencies, *multiplicities;
    float* spectrum;
    int count;

    PROMEA_INLINE ComplexVector load_spectrum() const {
        return {get_planar_part(0).load(spectrum), get_planar_part(1).load(spectrum)};
    }

    PROMEA_INLINE void save_spectrum(const ComplexVector& x) const {
        if (!spectrum) return;
        get_planar_part(0).store(spectrum, x.re);
        get_planar_part(1).store(spectrum, x.im);
    }

    PROMEA_INLINE FrequencyTile get_planar_part(int part_index) const {
        return {(int64_t{2} * index + part_index) * count, count};
    }
    PROMEA_INLINE float squared_radius() const { return squared_frequencies[index]; }
    PROMEA_INLINE float multiplicity() const { return multiplicities[index]; }
    static PROMEA_INLINE Vector inverse_sqrt(Vector value) { return PROMEA_ISA::inverse_sqrt(value); }
};

// Consecutive signals, one in each of the first `count` lanes.
struct SignalUnit {
    int64_t first;
    int count;
    float* spectrum;

    // Loads the array get_row(first + i) into lane i of `destination`, which must be padded to full tiles. Inactive
    // lanes repeat the last signal.
    template <class GetRow>
    void load_transposed(Vector* destination, int length, GetRow get_row) const {
        const float* rows[lane_count];
        for (int i = 0; i < lane_count; ++i) rows[i] = get_row(first + minimum(i, count - 1));
        for_each_vector(length, [&](int start, int size) PROMEA_LAMBDA {
            Vector vectors[lane_count];
            static_for<lane_count>([&]<int i>()
                                       PROMEA_LAMBDA { vectors[i] = FrequencyTile{start, size}.load(rows[i]); });
            transpose(vectors);
            static_for<lane_count>([&]<int i>() PROMEA_LAMBDA { destination[start + i] = vectors[i]; });
        });
    }

    // The inverse of `load_transposed`: calls function(tile, one vector per signal).
    template <class Function>
    PROMEA_INLINE static void for_each_transposed_tile(const Vector* source, int length, Function function) {
        for_each_vector(length, [&](int start, int size) PROMEA_LAMBDA {
            Vector vectors[lane_count];
            static_for<lane_count>([&]<int i>()
                                       PROMEA_LAMBDA { vectors[i] = i < size ? source[start + i] : Vector{}; });
            transpose(vectors);
            function(FrequencyTile{start, size}, vectors);
        });
    }

    // `rows` is (count, length).
    void store_transposed(const Vector* source, int length, float* rows) const {
        for_each_transposed_tile(source, length,
                                 [&, count = count](const FrequencyTile& tile, const Vector* vectors) PROMEA_LAMBDA {
                                     static_for<lane_count>([&]<int i>() PROMEA_LAMBDA {
                                         if (i < count) tile.store(rows + int64_t{i} * length, vectors[i]);
                                     });
                                 });
    }
};

// The kernel and scratch memory of one thread.
class SignalKernel {
  public:
    // All lanes must read the same bank values, so PlaneKernel handles a bank with several channels.
    static bool supports_input(const KernelParams& params) {
        return params.height == 1 && params.dtype != ScalarType::spectrum &&
               (params.channels == 1 || !params.style_count);
    }

    static size_t get_scratch_size(const Layout& layout) {
        return Transform::get_scratch_size(layout) + layout.strip_count * lane_count +
               2 * get_moment_capacity(layout.params);
    }

    SignalKernel(const Layout& layout, ComplexVector* scratch)
        : layout(layout),
          params(layout.params),
          transform(layout, scratch),
          values(reinterpret_cast<Vector*>(scratch + Transform::get_scratch_size(layout))),
          secondary_values(values + layout.strip_count * lane_count),
          moments(secondary_values + layout.strip_count * lane_count),
          signal_moments(reinterpret_cast<float*>(moments + get_moment_capacity(params))) {
        if (params.operation == Operation::align) compute_style_energies();
    }

    void run_forward(int64_t index) const {
        const SignalUnit unit = get_unit(index);
        const float squared_eps = get_squared_eps(params);
        Vector* const amplitudes = values;
        const auto recombine = [=](const SignalTile& tile, ComplexVector& x) PROMEA_LAMBDA {
            x = SpectralFormulas<SignalTile>{tile, x, squared_eps}.recombine(amplitudes[tile.index]);
        };
        const Prefetcher deferred_prefetcher = start_unit(index, unit);
        if (params.operation == Operation::align) {
            for_each_frequency<true, false>(
                unit, deferred_prefetcher, [=](const SignalTile& tile, ComplexVector& x) PROMEA_LAMBDA {
                    tile.save_spectrum(x);
                    amplitudes[tile.index] = SpectralFormulas<SignalTile>{tile, x, squared_eps}.magnitude();
                });
            compute_signal_moments();
            finalize_signals(unit);
            load_amplitudes(unit);
            for_each_frequency<false, true>(unit, {}, recombine);
        } else {
            read_weights(unit);
            load_amplitudes(unit);
            for_each_frequency<true, true>(unit, deferred_prefetcher,
                                           [=](const SignalTile& tile, ComplexVector& x) PROMEA_LAMBDA {
                                               tile.save_spectrum(x);
                                               recombine(tile, x);
                                           });
        }
        transform.transform_line_inverse(index, 0);
        for (int i = 0; params.operation == Operation::align && i < unit.count; ++i)
            if (unchanged()[i] != 0) transform.copy_rows({unit.first + i, 0, 1});
    }

    // Adds the unit's term of the bank gradient to `bank_sum`, unless that is null.
    void run_backward(int64_t index, float* bank_sum) const {
        const SignalUnit unit = get_unit(index);
        const float squared_eps = get_squared_eps(params);
        const bool is_align = params.operation == Operation::align_backward;
        Vector* const weighted_magnitudes = is_align && bank_sum ? secondary_values : nullptr;
        const Prefetcher deferred_prefetcher = start_unit(index, unit);
        for_each_frequency<true, false>(
            unit, deferred_prefetcher, [=, destination = values](const SignalTile& tile, ComplexVector& g) PROMEA_LAMBDA {
                const SpectralFormulas<SignalTile> formulas{tile, tile.load_spectrum(), squared_eps};
                destination[tile.index] = formulas.compute_amplitude_grad(g);
                if (weighted_magnitudes) weighted_magnitudes[tile.index] = formulas.magnitude() * tile.squared_radius();
            });
        if (params.amplitude_grad)
            unit.store_transposed(values, column_count, params.amplitude_grad + unit.first * column_count);
        if (params.needs_reduction()) compute_style_dots();
        if (is_align) finalize_signals(unit);
        else if (params.needs_reduction())
            unit.store_transposed(moments, params.style_count, params.weights_grad + unit.first * params.style_count);
        if (!is_align) read_weights(unit);
        if (bank_sum) accumulate_bank_grad(values, weights(), bank_sum);
        if (weighted_magnitudes) accumulate_bank_grad(weighted_magnitudes, bank_grad_coefficients(), bank_sum);
        if (params.output) recombine_backward(index, unit);
    }

  private:
    static constexpr int style_chunk_size = 8;

    const Layout& layout;
    const KernelParams& params;
    const int column_count = params.column_count();
    const Transform transform;
    Vector *const values, *const secondary_values;  // indexed by frequency
    Vector* const moments;                          // layout of core/moments.h
    float* const signal_moments;                    // `moments` transposed: one row per signal

    // Padded to a full tile and a full chunk of styles.
    static int get_moment_capacity(const KernelParams& params) { return params.moment_count() + max_lane_count; }

    const Vector* weights() const { return moments; }
    const Vector* bank_grad_coefficients() const { return moments + params.style_count; }
    Vector magnitude_grad_coefficient() const { return moments[2 * params.style_count]; }
    Vector unchanged() const { return moments[2 * params.style_count + 1]; }
    Vector* style_energies() const { return moments + 2 * get_moment_capacity(params); }

    // `k` is clamped to the last style.
    const float* get_style(int k) const {
        return params.amplitude + int64_t{minimum(k, params.style_count - 1)} * column_count;
    }

    SignalUnit get_unit(int64_t unit) const {
        const int64_t first = unit * lane_count;
        const int count = minimum<int64_t>(lane_count, params.plane_count() - first);
        return {first, count, params.spectrum ? params.spectrum + 2 * first * column_count : nullptr};
    }

    // Runs the forward FFT and returns the remaining prefetches. Memory traffic must be spread over the stages to stay
    // below the bandwidth limit.
    Prefetcher start_unit(int64_t index, const SignalUnit& unit) const {
        const int64_t bytes = lane_count * column_count * sizeof(float);
        Prefetcher prefetcher, deferred_prefetcher;
        prefetcher.add_stream(unit.spectrum, 0, 2 * bytes);
        if (!params.style_count && params.output)
            prefetcher.add_stream(PlaneParams(params, unit.first).amplitude, 0, bytes);
        deferred_prefetcher.add_stream(params.amplitude_grad, index * bytes, bytes);
        transform.prefetch_next_input(unit.spectrum ? deferred_prefetcher : prefetcher, index, 0);
        transform.transform_line_forward(index, 0, prefetcher);
        return deferred_prefetcher;
    }

    // Calls function(tile, spectrum values) for each frequency. Unpacks the line first if `Unpack`, and packs it
    // afterwards if `Pack`.
    template <bool Unpack, bool Pack, class Function>
    __attribute__((noinline)) void for_each_frequency(const SignalUnit unit, Prefetcher prefetcher,
                                                      const Function function) const {
        const FftTables& tables = layout.tables;
        const RealFft real_fft = tables.real_fft;
        const int length = real_fft.length(), *position = tables.row.position.data();
        const Complex<float>* roots = tables.row_roots.data();
        const float *frequencies = tables.squared_frequencies.data(), *multiplicities = tables.multiplicities.data();
        ComplexVector* const line = transform.get_line();
        const bool writes_output = params.output;
        const auto visit = [&](int k, int count) PROMEA_LAMBDA {
            // Copy each part separately; otherwise GCC copies the points through the stack.
            ComplexVector &first = line[position[k]], &second = line[position[length - k]];
            ComplexVector low{first.re, first.im}, high{second.re, second.im};
            if (Unpack) real_fft.unpack_spectrum(low, high, k, roots[k]);
            function(SignalTile{k, frequencies, multiplicities, unit.spectrum, count}, low);
            if (!real_fft.is_packed()) high = {Vector{}, Vector{}};
            else if (2 * k == length) high = {low.re, low.im};
            else function(SignalTile{length - k, frequencies, multiplicities, unit.spectrum, count}, high);
            if (Pack) real_fft.pack_spectrum(low, high, k, roots[k]);
            prefetcher.advance<ceil_div(lane_count, 4)>();
            if (!writes_output) return;
            first = {low.re, low.im};
            second = {high.re, high.im};
        };
        for (int k = 0; k < real_fft.pair_count(); ++k) {
            // The common case has a separate loop, from which the compiler removes the other branches.
            if (k > 0 && real_fft.is_packed() && unit.count == lane_count)
                for (; 2 * k < length; ++k) visit(k, lane_count);
            if (k < real_fft.pair_count()) visit(k, unit.count);
        }
    }

    // Calls add(frequency, N sums) for each frequency. Blocked summation keeps the total of a long signal accurate.
    template <int N, class Add>
    PROMEA_INLINE void sum_over_frequencies(Vector* totals, Add add) const {
        constexpr int block_size = 32;
        static_for<N>([&]<int i>() PROMEA_LAMBDA { totals[i] = Vector{}; });
        for (int start = 0; start < column_count; start += block_size) {
            Vector sums[N] = {};
            for (int k = start, end = minimum(start + block_size, column_count); k < end; ++k) add(k, sums);
            static_for<N>([&]<int i>() PROMEA_LAMBDA { totals[i] += sums[i]; });
        }
    }

    // Writes the dot products of `values` with the styles to the first moments. Clobbers up to style_chunk_size - 1
    // further moments.
    __attribute__((noinline)) void compute_style_dots() const {
        for (int first = 0; first < params.style_count; first += style_chunk_size) {
            const float* style_amplitudes[style_chunk_size];
            static_for<style_chunk_size>([&]<int i>() PROMEA_LAMBDA { style_amplitudes[i] = get_style(first + i); });
            sum_over_frequencies<style_chunk_size>(moments + first, [&](int k, Vector* sums) PROMEA_LAMBDA {
                static_for<style_chunk_size>([&]<int i>()
                                                 PROMEA_LAMBDA { sums[i] += values[k] * style_amplitudes[i][k]; });
            });
        }
    }

    void compute_style_energies() const {
        for (int k = 0; k < params.style_count; ++k) {
            Vector sum{};
            layout.for_each_row_tile(0, [&, bank_row = get_style(k)](const FrequencyTile& tile) PROMEA_LAMBDA {
                sum += tile.load(bank_row) * tile.squared_radius() * tile.load(bank_row);
            });
            style_energies()[k] = Vector{} + reduce_lanes(sum);
        }
    }

    // Computes the moments of `CosineSums` from the magnitudes in `values`.
    void compute_signal_moments() const {
        const float* frequencies = layout.tables.squared_frequencies.data();
        Vector energies[2];
        sum_over_frequencies<2>(energies, [&](int k, Vector* sums) PROMEA_LAMBDA {
            const Vector magnitude = values[k], weighted = values[k] = magnitude * frequencies[k];
            sums[0] += weighted * magnitude;
            sums[1] += magnitude * magnitude;
        });
        compute_style_dots();
        memcpy(moments + params.style_count, style_energies(), params.style_count * sizeof(Vector));
        memcpy(moments + 2 * params.style_count, energies, sizeof energies);
    }

    void finalize_signals(const SignalUnit& unit) const {
        const int count = params.moment_count();
        const auto get_row = [&](int64_t signal) { return signal_moments + (signal - unit.first) * count; };
        unit.store_transposed(moments, count, signal_moments);
        for (int64_t signal = unit.first; signal < unit.first + unit.count; ++signal)
            finalize_moments(params, signal, get_row(signal), true);
        unit.load_transposed(moments, count, get_row);
    }

    void read_weights(const SignalUnit& unit) const {
        unit.load_transposed(moments, params.style_count,
                             [&](int64_t signal) { return params.weights + signal * params.style_count; });
    }

    // destination = mixing_weights @ bank
    __attribute__((noinline)) void mix_amplitudes(const Vector* mixing_weights, Vector* destination) const {
        for (int first = 0; first < params.style_count; first += style_chunk_size) {
            const float* style_amplitudes[style_chunk_size];
            Vector chunk_weights[style_chunk_size];
            static_for<style_chunk_size>([&]<int i>() PROMEA_LAMBDA {
                style_amplitudes[i] = get_style(first + i);
                chunk_weights[i] = first + i < params.style_count ? mixing_weights[first + i] : Vector{};
            });
            for (int k = 0; k < column_count; ++k) {
                Vector sum = first ? destination[k] : Vector{};
                static_for<style_chunk_size>(
                    [&]<int i>() PROMEA_LAMBDA { sum += chunk_weights[i] * style_amplitudes[i][k]; });
                destination[k] = sum;
            }
        }
    }

    void load_amplitudes(const SignalUnit& unit) const {
        if (params.style_count) mix_amplitudes(weights(), values);
        else
            unit.load_transposed(values, column_count,
                                 [&](int64_t signal) { return PlaneParams(params, signal).amplitude; });
    }

    // bank_sum += transposed coefficients @ rows. The inactive lanes of `rows` must be zero.
    void accumulate_bank_grad(const Vector* rows, const Vector* coefficients, float* bank_sum) const {
        const int style_count = params.style_count, length = column_count;
        SignalUnit::for_each_transposed_tile(
            rows, length, [&](const FrequencyTile& tile, const Vector* vectors) PROMEA_LAMBDA {
                float* bank_row = bank_sum;
                for (int k = 0; k < style_count; ++k, bank_row += length) {
                    const auto* lane_coefficients = reinterpret_cast<const float*>(coefficients + k);
                    Vector sums[2] = {tile.load(bank_row), Vector{}};
                    static_for<lane_count>([&]<int i>()
                                               PROMEA_LAMBDA { sums[i % 2] += vectors[i] * lane_coefficients[i]; });
                    tile.store(bank_row, sums[0] + sums[1]);
                }
            });
    }

    // Computes the gradient of x from the unpacked spectrum of the output's gradient.
    void recombine_backward(int64_t index, const SignalUnit& unit) const {
        const float squared_eps = get_squared_eps(params);
        const bool is_align = params.operation == Operation::align_backward;
        load_amplitudes(unit);
        if (is_align) mix_amplitudes(bank_grad_coefficients(), secondary_values);
        for_each_frequency<false, true>(unit, {}, [=, this](const SignalTile& tile, ComplexVector& g) PROMEA_LAMBDA {
            const SpectralFormulas<SignalTile> formulas{tile, tile.load_spectrum(), squared_eps};
            const ComplexVector phase_path_grad = formulas.compute_phase_path_grad(g, values[tile.index]);
            if (!is_align) return void(g = phase_path_grad);
            const Indices gate_mask = unchanged() != 0;
            g = ComplexVector{gate_mask ? g.re : phase_path_grad.re, gate_mask ? g.im : phase_path_grad.im} +
                formulas.compute_cosine_path_grad(secondary_values[tile.index], magnitude_grad_coefficient());
        });
        transform.transform_line_inverse(index, 0);
    }
};

}  // namespace promea::cpu::PROMEA_ISA
