// Small discrete Fourier transforms in registers, generated at compile time for any radix.
#pragma once

#include "complex.h"

namespace promea {

// cos(2 pi numerator / denominator) from its Taylor series, because std::cos is not constexpr.
PROMEA_INLINE constexpr float compute_cosine(int numerator, int denominator) {
    const double angle = 6.283185307179586 * (numerator % denominator) / denominator;
    double sum = 1, term = 1;
    for (int n = 2; n < 60; n += 2) {
        term *= -angle * angle / (n * (n - 1));
        sum += term;
    }
    return static_cast<float>(sum);
}

PROMEA_INLINE constexpr float compute_sine(int numerator, int denominator) {
    return compute_cosine(4 * numerator + 3 * denominator, 4 * denominator);
}

// z * exp(-2 pi i K / N)
template <int K, int N, class T>
PROMEA_INLINE Complex<T> apply_twiddle(const Complex<T>& z) {
    constexpr float cosine = compute_cosine(K, N), sine = compute_sine(K, N);
    if constexpr (K == 0) return z;
    else if constexpr (4 * K >= N && N % 4 == 0) return multiply_by_minus_i(apply_twiddle<K - N / 4, N>(z));
    else if constexpr (8 * K == N) return scale_by(z + multiply_by_minus_i(z), cosine);
    else return z * Complex<float>{cosine, -sine};
}

// The highest power of the smallest prime factor if `radix` has another prime factor. For a prime power: the prime, or
// 4 for 8 and 16.
PROMEA_INLINE constexpr int get_first_factor(int radix) {
    int prime = 2;
    while (radix % prime) ++prime;
    int power = prime;
    while (radix % (power * prime) == 0) power *= prime;
    return power < radix ? power : radix > 4 && prime == 2 ? 4 : prime;
}

template <int R, class T>
PROMEA_INLINE void compute_odd_prime_dft(Complex<T> (&v)[R]) {
    constexpr int half = R / 2;
    Complex<T> sums[half], differences[half];
    const Complex<T> first = v[0];
    static_for<half>([&]<int j>() PROMEA_LAMBDA {
        const Complex<T> sum = v[j + 1] + v[R - 1 - j];
        v[0] = v[0] + sum;
        // The cosines sum to -1/2, so this adds the `first` term, and a constant input gives exact zeros.
        sums[j] = sum - scale_by(first, 2.0f);
        differences[j] = v[j + 1] - v[R - 1 - j];
    });
    static_for<half>([&]<int k>() PROMEA_LAMBDA {
        Complex<T> even, odd;
        static_for<half>([&]<int j>() PROMEA_LAMBDA {
            constexpr float cosine = compute_cosine((j + 1) * (k + 1), R);
            constexpr float sine = compute_sine((j + 1) * (k + 1), R);
            even = j ? even + scale_by(sums[j], cosine) : scale_by(sums[j], cosine);
            odd = j ? odd + scale_by(differences[j], sine) : scale_by(differences[j], sine);
        });
        v[k + 1] = even + multiply_by_minus_i(odd);
        v[R - 1 - k] = even - multiply_by_minus_i(odd);
    });
}

template <int R, class T>
PROMEA_INLINE void compute_dft(Complex<T> (&v)[R]) {
    constexpr int A = get_first_factor(R), B = R / A;
    if constexpr (R == 2) {
        const Complex<T> sum = v[0] + v[1];
        v[1] = v[0] - v[1];
        v[0] = sum;
    } else if constexpr (B == 1) {
        compute_odd_prime_dft(v);
    } else {
        // Coprime factors need no twiddle factors (Good-Thomas); other factors do (Cooley-Tukey).
        constexpr bool coprime = A % get_first_factor(B) != 0;
        Complex<T> rows[A][B];
        static_for<B>([&]<int b>() PROMEA_LAMBDA {
            Complex<T> column[A];
            static_for<A>([&]<int a>() PROMEA_LAMBDA { column[a] = v[(B * a + (coprime ? A : 1) * b) % R]; });
            compute_dft(column);
            static_for<A>([&]<int a>()
                              PROMEA_LAMBDA { rows[a][b] = apply_twiddle<coprime ? 0 : a * b, R>(column[a]); });
        });
        static_for<A>([&]<int a>() PROMEA_LAMBDA { compute_dft(rows[a]); });
        static_for<R>([&]<int k>() PROMEA_LAMBDA { v[k] = rows[k % A][coprime ? k % B : k / A]; });
    }
}

}  // namespace promea
