// Scalar types and their conversions, implemented on bits so that host and device run the same code.
#pragma once

#include <cstring>

#include "complex.h"

namespace promea {

// `spectrum` denotes an input that torch.fft has already transformed: (B, C, H, V, 2) floats.
enum class ScalarType { float32, float16, bfloat16, spectrum };

struct Half {
    uint16_t bits;
};

struct BFloat16 {
    uint16_t bits;
};

template <class To, class From>
PROMEA_INLINE To bit_cast(From source) {
    To destination;
    memcpy(&destination, &source, sizeof destination);
    return destination;
}

PROMEA_INLINE float to_float(float value) { return value; }

PROMEA_INLINE float to_float(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

PROMEA_INLINE float to_float(Half value) {
    const uint32_t magnitude = value.bits & 0x7fffu, sign = (value.bits & 0x8000u) << 16;
    const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00u ? 224u << 23 : 112u << 23);
    const uint32_t subnormal = bit_cast<uint32_t>(static_cast<int>(magnitude) * 0x1p-24f);
    return bit_cast<float>(sign | (magnitude < 0x400u ? subnormal : normal));
}

// All overloads round to nearest, ties to even.
PROMEA_INLINE void from_float(float value, float& destination) { destination = value; }

PROMEA_INLINE void from_float(float value, BFloat16& destination) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    destination.bits = value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

PROMEA_INLINE void from_float(float value, Half& destination) {
    const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffffu;
    const uint32_t normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - (126u << 23);
    const uint32_t nan_or_infinity = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
    destination.bits = (bits >> 16 & 0x8000u) | (magnitude >= 143u << 23  ? nan_or_infinity
                                                 : magnitude < 113u << 23 ? subnormal
                                                                          : normal);
}

PROMEA_INLINE int get_element_size(ScalarType dtype) {
    return dtype == ScalarType::float16 || dtype == ScalarType::bfloat16 ? 2 : 4;
}

// Calls function<Scalar>() with the C++ type of `dtype`.
template <class Function>
PROMEA_INLINE void dispatch_dtype(ScalarType dtype, Function function) {
    if (dtype == ScalarType::float16) function.template operator()<Half>();
    else if (dtype == ScalarType::bfloat16) function.template operator()<BFloat16>();
    else function.template operator()<float>();
}

}  // namespace promea
