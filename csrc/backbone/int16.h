// Dot products in 16-bit integers, which multiply as fast as bfloat16 and twice as fast as float.
//
// Both vectors of a dot product are scaled to `quantized_norm`, so by Cauchy-Schwarz no sum can overflow. Two elements
// of the reduction axis share one 32-bit word.
#pragma once

#include "../cpu/simd.h"

namespace promea::backbone::PROMEA_ISA {

using namespace cpu::PROMEA_ISA;

constexpr int block_size = 2 * lane_count;  // column count and maximum row count of a product
constexpr int rows_per_microkernel = lane_count / 2;
constexpr float quantized_norm = 32000;
// Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits.
constexpr float rounding_offset = 12582912;

using Sums = Indices[2 * rows_per_microkernel];  // two vectors per row

PROMEA_INLINE Vector compute_quantization_factor(Vector squares) {
    return quantized_norm * approximate_inverse_sqrt(squares + 1e-36f);
}

PROMEA_INLINE void store_quantized_pair(int32_t* destination, Vector first, Vector second, Vector factor) {
    const auto low = Indices(first * factor + rounding_offset), high = Indices(second * factor + rounding_offset) << 16;
#ifdef __AVX512VNNI__
    _mm512_store_si512(destination, _mm512_mask_blend_epi16(0xaaaaaaaa, __m512i(low), __m512i(high)));
#else
    *reinterpret_cast<__m256i*>(destination) = _mm256_blend_epi16(__m256i(low), __m256i(high), 0xaa);
#endif
}

// With intrinsics, GCC copies every sum to another register and back. Zen 3 is a tenth faster if both products precede
// both sums.
PROMEA_INLINE void add_pair_products(Indices& low_sum, Indices& high_sum, Indices left, Indices low, Indices high) {
#ifdef __AVX512VNNI__
    asm("vpdpwssd %2, %1, %0" : "+v"(low_sum) : "v"(left), "v"(low));
    asm("vpdpwssd %2, %1, %0" : "+v"(high_sum) : "v"(left), "v"(high));
#else
    Indices products;
    asm("vpmaddwd %4, %2, %3\n\tvpmaddwd %5, %2, %2\n\tvpaddd %3, %0, %0\n\tvpaddd %2, %1, %1"
        : "+x"(low_sum), "+x"(high_sum), "+&x"(left), "=&x"(products)
        : "x"(low), "x"(high));
#endif
}

// Adds the products of `rows_per_microkernel` rows of `left` and the `block_size` columns of `right`.
PROMEA_INLINE void accumulate_products(Sums& sums, const int32_t* left, int64_t row_stride, int64_t pair_stride,
                                       const int32_t* right, int64_t pair_count) {
    for (int64_t pair = 0; pair < pair_count; ++pair, left += pair_stride, right += block_size) {
        const Indices low = reinterpret_cast<const Indices*>(right)[0],
                      high = reinterpret_cast<const Indices*>(right)[1];
        static_for<rows_per_microkernel>([&]<int row>() PROMEA_LAMBDA {
            add_pair_products(sums[2 * row], sums[2 * row + 1], Indices{} + left[row * row_stride], low, high);
        });
    }
}

}  // namespace promea::backbone::PROMEA_ISA
