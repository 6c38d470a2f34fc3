// Complex numbers over a lane type: a SIMD vector on a CPU, a float on a GPU.
#pragma once

#include <cstdint>
#include <utility>

#ifdef __CUDACC__
#define PROMEA_INLINE __host__ __device__ __forceinline__
#define PROMEA_LAMBDA
#define PROMEA_NO_UNROLL _Pragma("unroll 1")
#else
#define PROMEA_INLINE inline __attribute__((always_inline))
#define PROMEA_LAMBDA __attribute__((always_inline))
#define PROMEA_NO_UNROLL
#endif

namespace promea {

template <class T>
struct alignas(sizeof(T) == 4 ? 8 : alignof(T)) Complex {
    T re, im;
};

template <class T>
PROMEA_INLINE Complex<T> operator+(const Complex<T>& a, const Complex<T>& b) {
    return {a.re + b.re, a.im + b.im};
}

template <class T>
PROMEA_INLINE Complex<T> operator-(const Complex<T>& a, const Complex<T>& b) {
    return {a.re - b.re, a.im - b.im};
}

template <class T>
PROMEA_INLINE Complex<T> operator*(const Complex<T>& a, const Complex<float>& b) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}

template <class T, class Real>
PROMEA_INLINE Complex<T> scale_by(const Complex<T>& a, const Real& factor) {
    return {a.re * factor, a.im * factor};
}

template <class T>
PROMEA_INLINE Complex<T> conjugate(const Complex<T>& a) {
    return {a.re, -a.im};
}

template <class T>
PROMEA_INLINE Complex<T> multiply_by_minus_i(const Complex<T>& a) {
    return {a.im, -a.re};
}

// Swapping the real and imaginary parts before and after a forward FFT yields the inverse FFT.
template <bool Swap, class T>
PROMEA_INLINE Complex<T> swap_parts_if(const Complex<T>& a) {
    if constexpr (Swap) return {a.im, a.re};
    else return a;
}

template <class T>
PROMEA_INLINE T dot(const Complex<T>& a, const Complex<T>& b) {
    return a.re * b.re + a.im * b.im;
}

template <class Function, int... I>
PROMEA_INLINE void static_for(Function& function, std::integer_sequence<int, I...>) {
    (function.template operator()<I>(), ...);
}

// A loop whose index is a compile-time constant, so that small arrays stay in registers.
template <int N, class Function>
PROMEA_INLINE void static_for(Function function) {
    static_for(function, std::make_integer_sequence<int, N>{});
}

template <class T>
PROMEA_INLINE constexpr T minimum(T a, T b) {
    return a < b ? a : b;
}

template <class T>
PROMEA_INLINE constexpr T ceil_div(T a, int b) {
    return (a + b - 1) / b;
}

}  // namespace promea
