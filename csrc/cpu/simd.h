// The widest float vector that the compiler flags allow, and the operations that need intrinsics.
#pragma once

#include <cmath>
#include <cstring>

#include "../core/complex.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace promea::cpu::PROMEA_ISA {

#if defined(__AVX512F__)
constexpr int lane_count = 16;
#elif defined(__AVX2__)
constexpr int lane_count = 8;
#else
constexpr int lane_count = 4;
#endif

using Vector = float __attribute__((vector_size(4 * lane_count)));
using Indices = int __attribute__((vector_size(4 * lane_count)));

PROMEA_INLINE Vector load(const float* source) {
    Vector value;
    memcpy(&value, source, sizeof value);
    return value;
}

PROMEA_INLINE void store(float* destination, Vector value) { memcpy(destination, &value, sizeof value); }

// The overloads with a `count` in [0, lane_count] access only that many floats; the other lanes load zero.
#if defined(__AVX512F__)
PROMEA_INLINE Vector load(const float* source, int count) { return _mm512_maskz_loadu_ps((1u << count) - 1, source); }
PROMEA_INLINE void store(float* destination, Vector value, int count) {
    _mm512_mask_storeu_ps(destination, (1u << count) - 1, value);
}
PROMEA_INLINE Vector approximate_inverse_sqrt(Vector value) { return _mm512_maskz_rsqrt14_ps(0xffff, value); }
#elif defined(__AVX2__)
PROMEA_INLINE __m256i make_lane_mask(int count) { return __m256i(Indices{0, 1, 2, 3, 4, 5, 6, 7} < count); }
PROMEA_INLINE Vector load(const float* source, int count) { return _mm256_maskload_ps(source, make_lane_mask(count)); }
// A masked store is microcoded on AMD processors, and the last vector of a half-spectrum row often has one element.
PROMEA_INLINE void store(float* destination, Vector value, int count) {
    if (count == 1) *destination = value[0];
    else _mm256_maskstore_ps(destination, make_lane_mask(count), value);
}
PROMEA_INLINE Vector approximate_inverse_sqrt(Vector value) { return _mm256_rsqrt_ps(value); }
#else
PROMEA_INLINE Vector load(const float* source, int count) {
    return Vector{count > 0 ? source[0] : 0, count > 1 ? source[1] : 0, count > 2 ? source[2] : 0,
                  count > 3 ? source[3] : 0};
}
PROMEA_INLINE void store(float* destination, Vector value, int count) {
    static_for<lane_count>([&]<int i>() PROMEA_LAMBDA {
        if (i < count) destination[i] = value[i];
    });
}
#endif

PROMEA_INLINE Vector inverse_sqrt(Vector value) {
#ifdef __AVX2__
    const Vector estimate = approximate_inverse_sqrt(value);
    return estimate + estimate * 0.5f * (1.0f - value * estimate * estimate);  // one Newton step
#else
    return 1.0f / Vector{sqrtf(value[0]), sqrtf(value[1]), sqrtf(value[2]), sqrtf(value[3])};
#endif
}

template <auto SourceIndex, int... I>
PROMEA_INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, SourceIndex(I)...);
#else
    return __builtin_shuffle(a, b, Indices{SourceIndex(I)...});
#endif
}

// Lane i of the result is lane SourceIndex(i) of the concatenation of a and b.
template <auto SourceIndex>
PROMEA_INLINE Vector shuffle(Vector a, Vector b) {
    return shuffle<SourceIndex>(a, b, std::make_integer_sequence<int, lane_count>{});
}

// Alternates between a and b, taking one half of each group of Group lanes.
template <int Group, int Half>
constexpr int get_zip_index(int i) {
    return i / Group * Group + Half * Group / 2 + i % Group / 2 + i % 2 * lane_count;
}

// Takes every other group of Group lanes.
template <int Group, int Parity>
constexpr int get_unzip_index(int i) {
    return (i / Group * 2 + Parity) * Group + i % Group;
}

template <int Distance>
constexpr int get_xor_index(int i) {
    return i ^ Distance;
}

template <int Distance = lane_count / 2>
PROMEA_INLINE float reduce_lanes(Vector value) {
    if constexpr (Distance == 0) return value[0];
    else return reduce_lanes<Distance / 2>(value + shuffle<get_xor_index<Distance>>(value, value));
}

// Transposes 4 x 4 tiles, then the grid of tiles: every step is a shuffle that needs no index register.
PROMEA_INLINE void transpose(Vector (&rows)[lane_count]) {
    Vector next[lane_count];
    const auto copy_back = [&]<int i>() PROMEA_LAMBDA { rows[i] = next[i]; };
    static_for<2>([&]<int>() PROMEA_LAMBDA {
        static_for<lane_count>([&]<int i>() PROMEA_LAMBDA {
            constexpr int source = i / 4 * 4 + i % 4 / 2;
            next[i] = shuffle<get_zip_index<4, i % 2>>(rows[source], rows[source + 2]);
        });
        static_for<lane_count>(copy_back);
    });
    static_for<lane_count / 8>([&]<int>() PROMEA_LAMBDA {
        static_for<lane_count>([&]<int i>() PROMEA_LAMBDA {
            constexpr int source = i % (lane_count / 2) / 4 * 8 + i % 4;
            next[i] = shuffle<get_unzip_index<4, i / (lane_count / 2)>>(rows[source], rows[source + 4]);
        });
        static_for<lane_count>(copy_back);
    });
}

}  // namespace promea::cpu::PROMEA_ISA
