// Adjacent frequencies of one row: the CPU's Tile type for core/spectral.h.
#pragma once

#include "simd.h"
#include "tables.h"

namespace promea::cpu::PROMEA_ISA {

struct FrequencyTile {
    using Real = Vector;
    using Sum = Vector;

    int64_t offset;
    int count;
    float squared_row_frequency;
    const float *squared_frequencies, *multiplicities;
    // True for a spectrum from torch.fft. In a spectrum that the kernel saves, the real parts of a tile precede its
    // imaginary parts.
    bool interleaved;

    PROMEA_INLINE Vector load(const float* array) const {
        return count == lane_count ? PROMEA_ISA::load(array + offset) : PROMEA_ISA::load(array + offset, count);
    }

    PROMEA_INLINE void store(float* array, Vector value) const {
        if (count == lane_count) PROMEA_ISA::store(array + offset, value);
        else PROMEA_ISA::store(array + offset, value, count);
    }

    PROMEA_INLINE Complex<Vector> load_complex(const float* array) const {
        if (!interleaved) return {get_planar_part(0).load(array), get_planar_part(1).load(array)};
        const Vector low = get_interleaved_half(0).load(array), high = get_interleaved_half(1).load(array);
        return {shuffle<get_unzip_index<1, 0>>(low, high), shuffle<get_unzip_index<1, 1>>(low, high)};
    }

    PROMEA_INLINE void store_complex(float* array, const Complex<Vector>& value) const {
        if (interleaved) {
            get_interleaved_half(0).store(array, shuffle<get_zip_index<lane_count, 0>>(value.re, value.im));
            get_interleaved_half(1).store(array, shuffle<get_zip_index<lane_count, 1>>(value.re, value.im));
        } else {
            get_planar_part(0).store(array, value.re);
            get_planar_part(1).store(array, value.im);
        }
    }

    PROMEA_INLINE Vector squared_radius() const {
        return PROMEA_ISA::load(squared_frequencies) + squared_row_frequency;
    }
    PROMEA_INLINE Vector multiplicity() const { return PROMEA_ISA::load(multiplicities); }
    static PROMEA_INLINE Vector inverse_sqrt(Vector value) { return PROMEA_ISA::inverse_sqrt(value); }
    static PROMEA_INLINE void accumulate(Vector& sum, Vector a, Vector b) { sum += a * b; }

  private:
    PROMEA_INLINE FrequencyTile get_planar_part(int index) const { return {2 * offset + index * count, count}; }

    // One of the two vectors that hold these frequencies in an interleaved array.
    PROMEA_INLINE FrequencyTile get_interleaved_half(int index) const {
        const int low = minimum(2 * count, lane_count);
        return {2 * offset + index * low, index ? 2 * count - low : low, 0, nullptr, nullptr};
    }
};

}  // namespace promea::cpu::PROMEA_ISA
