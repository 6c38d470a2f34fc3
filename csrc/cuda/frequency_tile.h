// Several frequencies per thread: the GPU's Tile type for core/spectral.h. With one block per multiprocessor, only
// independent loads from the same thread can hide memory latency.
#pragma once

#include "../core/spectral.h"

namespace promea::cuda {

constexpr int pack_size = 4;

struct Pack {
    float lane[pack_size];
};

template <class Lane>
PROMEA_INLINE Pack make_pack(Lane lane) {
    Pack pack;
    static_for<pack_size>([&]<int i>() PROMEA_LAMBDA { pack.lane[i] = lane(i); });
    return pack;
}

PROMEA_INLINE Pack operator+(const Pack& a, const Pack& b) {
    return make_pack([&](int i) { return a.lane[i] + b.lane[i]; });
}
PROMEA_INLINE Pack operator-(const Pack& a, const Pack& b) {
    return make_pack([&](int i) { return a.lane[i] - b.lane[i]; });
}
PROMEA_INLINE Pack operator*(const Pack& a, const Pack& b) {
    return make_pack([&](int i) { return a.lane[i] * b.lane[i]; });
}
PROMEA_INLINE Pack operator+(const Pack& a, float b) {
    return make_pack([&](int i) { return a.lane[i] + b; });
}
PROMEA_INLINE Pack operator*(const Pack& a, float b) {
    return make_pack([&](int i) { return a.lane[i] * b; });
}

// Division by a multiplication, exact while dividend * divisor < 2^32.
struct FastDivisor {
    int value;
    uint32_t magic;

    PROMEA_INLINE explicit FastDivisor(int value) : value(value), magic(0xffffffffu / value + 1) {}

    PROMEA_INLINE int divide(int dividend) const {
        return value == 1 ? dividend : static_cast<int>(uint64_t{magic} * static_cast<uint32_t>(dividend) >> 32);
    }
};

struct FrequencyTile {
    using Real = Pack;
    using Sum = float;

    int first, step, end;  // lane i is frequency first + i * step of the plane, if that is less than `end`
    Pack squared_radii, multiplicities;

    PROMEA_INLINE int get_index(int lane) const { return first + lane * step; }
    PROMEA_INLINE bool is_in_bounds(int lane) const { return get_index(lane) < end; }

    PROMEA_INLINE Pack load(const float* array) const {
        return make_pack([&](int i) { return is_in_bounds(i) ? array[get_index(i)] : 0.0f; });
    }

    PROMEA_INLINE void store(float* array, const Pack& value) const {
        static_for<pack_size>([&]<int i>() PROMEA_LAMBDA {
            if (is_in_bounds(i)) array[get_index(i)] = value.lane[i];
        });
    }

    template <class GetOffset>
    PROMEA_INLINE Complex<Pack> gather(const Complex<float>* points, GetOffset get_offset) const {
        Complex<Pack> value;
        static_for<pack_size>([&]<int i>() PROMEA_LAMBDA {
            const Complex<float> point = is_in_bounds(i) ? points[get_offset(i)] : Complex<float>{0, 0};
            value.re.lane[i] = point.re;
            value.im.lane[i] = point.im;
        });
        return value;
    }

    template <class GetOffset>
    PROMEA_INLINE void scatter(Complex<float>* points, GetOffset get_offset, const Complex<Pack>& value) const {
        static_for<pack_size>([&]<int i>() PROMEA_LAMBDA {
            if (is_in_bounds(i)) points[get_offset(i)] = {value.re.lane[i], value.im.lane[i]};
        });
    }

    PROMEA_INLINE Complex<Pack> load_complex(const float* array) const {
        return gather(reinterpret_cast<const Complex<float>*>(array), [&](int i) { return get_index(i); });
    }

    PROMEA_INLINE void store_complex(float* array, const Complex<Pack>& value) const {
        scatter(reinterpret_cast<Complex<float>*>(array), [&](int i) { return get_index(i); }, value);
    }

    PROMEA_INLINE Pack squared_radius() const { return squared_radii; }
    PROMEA_INLINE Pack multiplicity() const { return multiplicities; }

    static PROMEA_INLINE Pack inverse_sqrt(const Pack& value) {
#ifdef __CUDA_ARCH__
        return make_pack([&](int i) { return rsqrtf(value.lane[i]); });
#else
        return make_pack([&](int i) { return 1 / sqrtf(value.lane[i]); });
#endif
    }

    static PROMEA_INLINE void accumulate(float& sum, const Pack& a, const Pack& b) {
        float products = 0;
        static_for<pack_size>([&]<int i>() PROMEA_LAMBDA { products += a.lane[i] * b.lane[i]; });
        sum += products;
    }
};

}  // namespace promea::cuda
