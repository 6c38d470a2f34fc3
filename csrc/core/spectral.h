// The arithmetic between the forward and the inverse FFT, on a frequency tile: several frequencies of one plane, one
// per lane.
//
// A Tile type provides the lane type Real; load, store, load_complex and store_complex on arrays with the layout of the
// half spectrum; squared_radius() and multiplicity(); inverse_sqrt(); and, for reductions over lanes, the type Sum with
// accumulate(). Out-of-bounds lanes load zero and are not stored.
#pragma once

#include <cmath>

#include "kernel_params.h"

namespace promea {

// Keeps 1 / |X| finite at zero, where X cancels it.
constexpr float min_power = 1e-36f;

// Always positive, because out-of-bounds lanes would otherwise add NaN to the sums.
PROMEA_INLINE float get_squared_eps(const KernelParams& params) { return params.eps * params.eps + min_power; }

template <class Tile>
using ComplexLanes = Complex<typename Tile::Real>;

// The formulas on a tile where the input's spectrum is X. G is the spectrum of the output's gradient, and
// s = inverse_norm() = 1 / sqrt(|X|^2 + eps^2).
template <class Tile>
struct SpectralFormulas {
    using Real = typename Tile::Real;

    const Tile& tile;
    const ComplexLanes<Tile> x;
    const float squared_eps;

    PROMEA_INLINE Real inverse_norm() const { return Tile::inverse_sqrt(dot(x, x) + squared_eps); }
    PROMEA_INLINE Real inverse_magnitude() const { return Tile::inverse_sqrt(dot(x, x) + min_power); }
    PROMEA_INLINE Real magnitude() const { return dot(x, x) * inverse_magnitude(); }

    // A s X
    PROMEA_INLINE ComplexLanes<Tile> recombine(const Real& amplitude) const {
        return scale_by(x, amplitude * inverse_norm());
    }

    // The gradient of A: s G.X for each column of the full spectrum.
    PROMEA_INLINE Real compute_amplitude_grad(const ComplexLanes<Tile>& g) const {
        return dot(x, g) * inverse_norm() * tile.multiplicity();
    }

    // The spectrum of the gradient of x: A s (G - s^2 (G.X) X).
    PROMEA_INLINE ComplexLanes<Tile> compute_phase_path_grad(const ComplexLanes<Tile>& g, const Real& amplitude) const {
        return scale_by(g - scale_by(x, dot(x, g) * inverse_norm() * inverse_norm()), amplitude * inverse_norm());
    }

    // The term that the cosines add to that spectrum. `mixed_bank` is bank_grad_coefficients @ bank.
    template <class Coefficient>
    PROMEA_INLINE ComplexLanes<Tile> compute_cosine_path_grad(const Real& mixed_bank,
                                                              const Coefficient& magnitude_grad_coefficient) const {
        // The last factor is 1 / multiplicity, for a multiplicity of 1 or 2.
        return scale_by(x, (mixed_bank * inverse_magnitude() + -magnitude_grad_coefficient) * tile.squared_radius() *
                               (tile.multiplicity() * -0.5f + 1.5f));
    }
};

// The KernelParams of one plane.
struct PlaneParams {
    const float *amplitude, *weights, *bank_grad_coefficients;
    float *spectrum, *amplitude_grad, *weighted_magnitudes, *squared_radii;
    int64_t bank_stride;
    int style_count;
    float squared_eps, magnitude_grad_coefficient;
    bool unchanged = false;

    PROMEA_INLINE PlaneParams(const KernelParams& params, int64_t plane) {
        const int64_t image = plane / params.channels, start = plane * params.frequency_count();
        amplitude = params.amplitude + image * params.amplitude_batch_stride +
                    plane % params.channels * params.amplitude_channel_stride;
        weights = params.style_count ? params.weights + image * params.style_count : nullptr;
        bank_grad_coefficients =
            params.bank_grad_coefficients ? params.bank_grad_coefficients + image * params.style_count : nullptr;
        spectrum = params.spectrum ? params.spectrum + 2 * start : nullptr;
        amplitude_grad = params.amplitude_grad ? params.amplitude_grad + start : nullptr;
        weighted_magnitudes = params.weighted_magnitudes ? params.weighted_magnitudes + start : nullptr;
        bank_stride = params.channels * params.frequency_count();
        style_count = params.style_count;
        squared_eps = get_squared_eps(params);
        magnitude_grad_coefficient = params.bank_grad_coefficients ? params.magnitude_grad_coefficients[image] : 0;
        squared_radii = plane == 0 ? params.squared_radii : nullptr;
    }

    // Reads the image's weights and coefficients from the output of `finalize_moments`.
    PROMEA_INLINE void bind_moments(const KernelParams& params, const float* moments) {
        if (params.operation == Operation::recombine_backward) return;
        weights = moments;
        unchanged = moments[2 * style_count + 1] != 0;
        if (!params.is_backward()) return;
        bank_grad_coefficients = moments + style_count;
        magnitude_grad_coefficient = moments[2 * style_count];
    }

    // mixing_weights @ bank, or the amplitude if `mixing_weights` is null.
    template <class Tile>
    PROMEA_INLINE typename Tile::Real mix_amplitudes(const Tile& tile, const float* mixing_weights) const {
        if (!mixing_weights) return tile.load(amplitude);
        typename Tile::Real sum{};
        int k = 0;
        for (; k + 4 <= style_count; k += 4) {
            const float* style_amplitude = amplitude + k * bank_stride;
            static_for<4>([&]<int i>() PROMEA_LAMBDA {
                sum = sum + tile.load(style_amplitude + i * bank_stride) * mixing_weights[k + i];
            });
        }
        for (; k < style_count; ++k) sum = sum + tile.load(amplitude + k * bank_stride) * mixing_weights[k];
        return sum;
    }

    template <class Tile>
    PROMEA_INLINE void save_spectrum(const Tile& tile, const ComplexLanes<Tile>& x) const {
        if (spectrum) tile.store_complex(spectrum, x);
    }

    template <class Tile>
    PROMEA_INLINE ComplexLanes<Tile> recombine(const Tile& tile, const ComplexLanes<Tile>& x) const {
        return SpectralFormulas<Tile>{tile, x, squared_eps}.recombine(mix_amplitudes(tile, weights));
    }

    // Stores and returns the gradient of the amplitude.
    template <class Tile>
    PROMEA_INLINE typename Tile::Real compute_amplitude_grad(const Tile& tile, const ComplexLanes<Tile>& g) const {
        const SpectralFormulas<Tile> formulas{tile, tile.load_complex(spectrum), squared_eps};
        const auto grad = formulas.compute_amplitude_grad(g);
        if (amplitude_grad) tile.store(amplitude_grad, grad);
        if (weighted_magnitudes) tile.store(weighted_magnitudes, formulas.magnitude() * tile.squared_radius());
        if (squared_radii) tile.store(squared_radii, tile.squared_radius());
        return grad;
    }

    // The spectrum of the gradient of x.
    template <class Tile>
    PROMEA_INLINE ComplexLanes<Tile> compute_spectrum_grad(const Tile& tile, const ComplexLanes<Tile>& g) const {
        const SpectralFormulas<Tile> formulas{tile, tile.load_complex(spectrum), squared_eps};
        ComplexLanes<Tile> result = g;
        if (!unchanged) result = formulas.compute_phase_path_grad(g, mix_amplitudes(tile, weights));
        if (bank_grad_coefficients)
            result = result + formulas.compute_cosine_path_grad(mix_amplitudes(tile, bank_grad_coefficients),
                                                                magnitude_grad_coefficient);
        return result;
    }

    template <class Tile>
    PROMEA_INLINE typename Tile::Real load_style(const Tile& tile, int k) const {
        return tile.load(amplitude + minimum(k, style_count - 1) * bank_stride);
    }
};

// The square of fftfreq(length)[index].
PROMEA_INLINE float get_squared_frequency(int index, int length, float inverse_length) {
    const float frequency = minimum(index, length - index) * inverse_length;
    return frequency * frequency;
}

// The number of full-spectrum columns that a half-spectrum column represents.
PROMEA_INLINE float get_column_multiplicity(int column, int width) {
    return column == 0 || 2 * column == width ? 1 : 2;
}

}  // namespace promea
