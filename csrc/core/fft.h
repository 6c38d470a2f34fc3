// In-place mixed-radix FFTs. The forward FFT produces frequencies in digit-reversed order and the inverse FFT consumes
// that order, so no permutation pass is needed.
#pragma once

#include "butterfly.h"

namespace promea {

constexpr int max_radix = 16;
constexpr int max_fft_length = 1 << 15;

struct FftPlan {
    int length = 1;
    int pass_count = 0;
    int radix[12] = {};

    // The index of `frequency` in the output of the forward FFT.
    PROMEA_INLINE int get_position(int frequency) const {
        int index = 0, span = length;
        for (int pass = 0; pass < pass_count; ++pass) {
            span /= radix[pass];
            index += frequency % radix[pass] * span;
            frequency /= radix[pass];
        }
        return index;
    }
};

// `length` divided by all of its prime factors up to max_radix: 1 for a smooth length.
int get_rough_factor(int length);

// Minimizes the pass count, then the sum of the radices. A rough factor is the last pass, which the caller runs.
FftPlan make_plan(int length);

// Calls pass<radix>(span) for each smooth pass. A pass transforms length / span blocks of span points each.
template <bool Inverse, class Pass>
PROMEA_INLINE void for_each_pass(const FftPlan& plan, Pass pass) {
    int span = Inverse ? 1 : plan.length;
    for (int step = 0; step < plan.pass_count; ++step) {
        const int radix = plan.radix[Inverse ? plan.pass_count - 1 - step : step];
        if (Inverse) span *= radix;
        static_for<max_radix - 1>([&]<int i>() PROMEA_LAMBDA {
            if (radix == i + 2) pass.template operator()<i + 2>(span);
        });
        if (!Inverse) span /= radix;
    }
}

// One butterfly on R points `stride` apart. If `has_twiddles`, point i is multiplied by roots[i * root_stride].
template <int R, bool Inverse, class T>
PROMEA_INLINE void apply_butterfly(Complex<T>* points, int stride, const Complex<float>* roots, int root_stride,
                                   bool has_twiddles) {
    Complex<T> v[R];
    const auto twiddle = [&]<int i>() PROMEA_LAMBDA { v[i + 1] = v[i + 1] * roots[(i + 1) * root_stride]; };
    static_for<R>([&]<int i>() PROMEA_LAMBDA { v[i] = swap_parts_if<Inverse>(points[i * stride]); });
    if (Inverse && has_twiddles) static_for<R - 1>(twiddle);
    compute_dft(v);
    if (!Inverse && has_twiddles) static_for<R - 1>(twiddle);
    static_for<R>([&]<int i>() PROMEA_LAMBDA { points[i * stride] = swap_parts_if<Inverse>(v[i]); });
}

// The FFT of a real row as a complex line. An even-width row is packed two samples per point, and its Nyquist frequency
// takes one extra point at the end. Odd-width rows are packed two per line, as its real and imaginary parts: frequency
// k of the second row is stored at frequency width - k.
struct RealFft {
    int width;
    float scale;

    PROMEA_INLINE bool is_packed() const { return width % 2 == 0; }
    PROMEA_INLINE int length() const { return is_packed() ? width / 2 : width; }
    // `unpack_spectrum` and `pack_spectrum` take each k in [0, pair_count()), in any order.
    PROMEA_INLINE int pair_count() const { return length() / 2 + 1; }

    // Converts points k and length() - k of the line's FFT to the row's half spectrum. `root` is exp(-2 pi i k /
    // width).
    template <class T>
    PROMEA_INLINE void unpack_spectrum(Complex<T>& low, Complex<T>& high, int k, const Complex<float>& root) const {
        const Complex<T> a{low.re, low.im}, b = k ? conjugate(high) : conjugate(low);
        const Complex<T> even = a + b, odd = multiply_by_minus_i(a - b);
        low = scale_by(is_packed() ? even + odd * root : even, scale / 2);
        high = scale_by(is_packed() ? conjugate(even - odd * root) : odd, scale / 2);
    }

    // The inverse of `unpack_spectrum`. Like irfft, it ignores the imaginary parts of the DC and Nyquist frequencies.
    template <class T>
    PROMEA_INLINE void pack_spectrum(Complex<T>& low, Complex<T>& high, int k, const Complex<float>& root) const {
        Complex<T> a = scale_by(low, scale), b = scale_by(high, scale);
        if (k == 0) a.im = b.im = T{};
        const Complex<T> even = is_packed() ? a + conjugate(b) : a;
        const Complex<T> odd = multiply_by_minus_i(is_packed() ? (a - conjugate(b)) * conjugate(root) : b);
        low = even - odd;
        high = conjugate(even + odd);
    }

    // In-place overloads on a line. position[length()] must equal length().
    template <class T>
    PROMEA_INLINE void unpack_spectrum(Complex<T>* line, int k, const int* position,
                                       const Complex<float>* roots) const {
        unpack_spectrum(line[position[k]], line[position[length() - k]], k, roots[k]);
    }

    template <class T>
    PROMEA_INLINE void pack_spectrum(Complex<T>* line, int k, const int* position, const Complex<float>* roots) const {
        pack_spectrum(line[position[k]], line[position[length() - k]], k, roots[k]);
    }
};

}  // namespace promea
