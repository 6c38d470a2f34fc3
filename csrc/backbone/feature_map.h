// Loads and stores of the elements of a feature map as float vectors.
#pragma once

#include "../cpu/simd.h"

namespace promea::backbone::PROMEA_ISA {

using namespace cpu::PROMEA_ISA;

// `load_pair_member<0>` and `<1>` divide 2 * lane_count channels between them. Equal lanes form a pair, and
// `get_pair_order` is a channel's index once the members of each pair are adjacent.
#ifdef __AVX512BF16__
using Element = uint16_t;  // bfloat16

PROMEA_INLINE Vector load_elements(const Element* source) {
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source));
    return Vector(Indices(_mm512_maskz_cvtepu16_epi32(0xffff, halves)) << 16);
}

PROMEA_INLINE void store_elements(Element* destination, Vector value) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(destination), __m256i(_mm512_cvtneps_pbh(value)));
}

template <int Member>
PROMEA_INLINE Vector load_pair_member(const Element* source) {
    const auto words = Indices(_mm512_loadu_si512(source));
    return Vector(Member ? words & -0x10000 : words << 16);
}

PROMEA_INLINE int64_t get_pair_order(int64_t channel) { return channel; }

PROMEA_INLINE Indices load_bytes(const uint8_t* source) {
    return Indices(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128(reinterpret_cast<const __m128i*>(source))));
}

PROMEA_INLINE void store_bytes(uint8_t* destination, Indices value) {
    _mm512_mask_cvtepi32_storeu_epi8(destination, 0xffff, __m512i(value));
}
#else
using Element = float;

PROMEA_INLINE Vector load_elements(const Element* source) { return load(source); }

PROMEA_INLINE void store_elements(Element* destination, Vector value) { store(destination, value); }

template <int Member>
PROMEA_INLINE Vector load_pair_member(const Element* source) {
    return load(source + Member * lane_count);
}

PROMEA_INLINE int64_t get_pair_order(int64_t channel) {
    return (channel & -2 * lane_count) + 2 * (channel & (lane_count - 1)) + bool(channel & lane_count);
}

PROMEA_INLINE Indices load_bytes(const uint8_t* source) {
    return Indices(_mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
}

PROMEA_INLINE void store_bytes(uint8_t* destination, Indices value) {
    const __m128i halves =
        _mm_packs_epi32(_mm256_castsi256_si128(__m256i(value)), _mm256_extracti128_si256(__m256i(value), 1));
    _mm_storeu_si64(destination, _mm_packus_epi16(halves, halves));
}
#endif

// NaN propagates.
PROMEA_INLINE Vector apply_relu(Vector value) { return value < 0 ? 0 : value; }

}  // namespace promea::backbone::PROMEA_ISA
