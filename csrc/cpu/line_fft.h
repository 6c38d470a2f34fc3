// The FFT of one contiguous line of any length.
#pragma once

#include <vector>

#include "../core/fft.h"
#include "prefetch.h"

namespace promea::cpu {

// The maximum number of frequencies that `run_rough_pass` computes per iteration.
constexpr int rough_radix_unroll = 4;

struct FftAxis {
    int length;
    FftPlan plan;  // longer than `length` for Bluestein's method
    // The twiddle factors of the pass with span s start at index s, ordered by butterfly.
    std::vector<Complex<float>> twiddles;
    std::vector<int> position;                  // index of each frequency, then `length`
    std::vector<Complex<float>> chirp, filter;  // for Bluestein's method, otherwise empty
    int rough_radix = 1;                        // the plan's last radix, if it exceeds max_radix
    // The roots of unity of `rough_radix`: entry [j - 1][k - 1] is the power j k, for j, k <= rough_radix / 2. Rows are
    // padded.
    std::vector<Complex<float>> rough_roots;

    explicit FftAxis(int length);
};

template <int R, bool Inverse, class T>
__attribute__((noinline)) void run_pass(Complex<T>* __restrict line, const FftAxis& axis, int span,
                                        Prefetcher& prefetcher) {
    constexpr int cache_line_count = ceil_div<int>(R * sizeof(T), 64);
    const Complex<float>* __restrict roots = axis.twiddles.data() + span;
    const int length = axis.plan.length, stride = span / R;
    if (stride == 1) {
        for (int block = 0; block < length; block += R) {
            apply_butterfly<R, Inverse>(line + block, 1, roots, 0, false);
            prefetcher.advance<cache_line_count>();
        }
        return;
    }
    for (int block = 0; block < length; block += span)
        for (int j = 0; j < stride; ++j) {
            apply_butterfly<R, Inverse>(line + block + j, stride, roots + j * R, 1, true);
            prefetcher.advance<cache_line_count>();
        }
}

template <bool Inverse, class T>
__attribute__((noinline)) void run_plan(Complex<T>* line, const FftAxis& axis, Prefetcher& prefetcher) {
    for_each_pass<Inverse>(axis.plan, [&]<int R>(int span) { run_pass<R, Inverse>(line, axis, span, prefetcher); });
}

// `compute_odd_prime_dft` for an odd radix that is known only at run time. The cost is O(radix^2).
template <bool Inverse, class T>
__attribute__((noinline)) void run_rough_pass(Complex<T>* line, const FftAxis& axis, Complex<T>* scratch,
                                              Prefetcher& prefetcher) {
    constexpr int unroll_count =
        sizeof(T) == 64 ? rough_radix_unroll : rough_radix_unroll / 2;  // limited by the register count
    const int radix = axis.rough_radix, half = radix / 2, pitch = half + rough_radix_unroll;
    for (Complex<T>* v = line; v < line + axis.length; v += radix) {
        const Complex<T> first = swap_parts_if<Inverse>(v[0]);
        Complex<T> total = v[0];
        for (int j = 0; j < half; ++j) {
            const Complex<T> sum = v[j + 1] + v[radix - 1 - j];
            total = total + sum;
            scratch[2 * j] = swap_parts_if<Inverse>(sum) - scale_by(first, 2.0f);
            scratch[2 * j + 1] = swap_parts_if<Inverse>(v[j + 1] - v[radix - 1 - j]);
        }
        v[0] = total;
        for (int k = 0; k < half; k += unroll_count) {
            Complex<T> even[unroll_count] = {}, odd[unroll_count] = {};
            const Complex<float>* roots = axis.rough_roots.data() + k;
            for (int j = 0; j < half; ++j, roots += pitch)
                static_for<unroll_count>([&]<int i>() PROMEA_LAMBDA {
                    even[i] = even[i] + scale_by(scratch[2 * j], roots[i].re);
                    odd[i] = odd[i] + scale_by(scratch[2 * j + 1], roots[i].im);
                });
            static_for<unroll_count>([&]<int i>() PROMEA_LAMBDA {
                if (k + i >= half) return;
                v[k + i + 1] = swap_parts_if<Inverse>(even[i] - multiply_by_minus_i(odd[i]));
                v[radix - 1 - k - i] = swap_parts_if<Inverse>(even[i] + multiply_by_minus_i(odd[i]));
            });
            prefetcher.advance<2 * unroll_count>();
        }
    }
}

// Unnormalized. A length with a very large prime factor is computed as a convolution in `padded` (Bluestein).
template <bool Inverse, class T>
void transform_line(Complex<T>* line, const FftAxis& axis, Complex<T>* padded, Prefetcher prefetcher) {
    const int length = axis.length, padded_length = axis.plan.length;
    if (padded_length == length) {
        if (Inverse && axis.rough_radix > 1) run_rough_pass<true>(line, axis, padded, prefetcher);
        run_plan<Inverse>(line, axis, prefetcher);
        if (!Inverse && axis.rough_radix > 1) run_rough_pass<false>(line, axis, padded, prefetcher);
        return;
    }
    const Complex<float>*chirp = axis.chirp.data(), *filter = axis.filter.data();
    // The convolution would spread the rounding error of an image's large mean over every frequency.
    Complex<T> sum = line[0];
    for (int i = 1; i < length; ++i) sum = sum + line[i];
    const Complex<T> mean = scale_by(sum, 1.0f / length);
    for (int i = 0; i < length; ++i) padded[i] = swap_parts_if<Inverse>(line[i] - mean) * chirp[i];
    for (int i = length; i < padded_length; ++i) padded[i] = Complex<T>{T{}, T{}};
    run_plan<false>(padded, axis, prefetcher);
    for (int i = 0; i < padded_length; ++i) padded[i] = padded[i] * filter[i];
    run_plan<true>(padded, axis, prefetcher);
    for (int i = 0; i < length; ++i) line[i] = swap_parts_if<Inverse>(padded[i] * chirp[i]);
    line[0] = line[0] + scale_by(mean, static_cast<float>(length));
}

}  // namespace promea::cpu
