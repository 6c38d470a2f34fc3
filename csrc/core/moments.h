// Reductions over an image (its moments), and the cosines, weights and gradients that are computed from them.
#pragma once

#include "spectral.h"

namespace promea {

// Equal to FLAT_ENERGY_FRACTION in promea/ops/spectral/reference.py.
constexpr float flat_energy_fraction = 1e-11f;

// The forward moments of an image: its dot product with each style, each style's energy, its radius-weighted energy and
// its unweighted energy. They are accumulated for ChunkSize styles at a time.
template <class Tile, int ChunkSize>
struct CosineSums {
    typename Tile::Sum dots[ChunkSize] = {}, style_energies[ChunkSize] = {}, weighted_energy = {}, energy = {};

    PROMEA_INLINE void add(const PlaneParams& plane, int first_style, const Tile& tile, const ComplexLanes<Tile>& x) {
        const auto power = dot(x, x), squared_radius = tile.squared_radius();
        const auto magnitude = power * Tile::inverse_sqrt(power + min_power);
        Tile::accumulate(weighted_energy, power, squared_radius);
        Tile::accumulate(energy, magnitude, magnitude);
        static_for<ChunkSize>([&]<int i>() PROMEA_LAMBDA {
            const auto style = plane.load_style(tile, first_style + i), weighted = style * squared_radius;
            Tile::accumulate(dots[i], weighted, magnitude);
            Tile::accumulate(style_energies[i], weighted, style);
        });
    }

    // Calls emit(moment index, sum).
    template <class Emit>
    PROMEA_INLINE void emit_moments(int first_style, int style_count, Emit emit) const {
        static_for<ChunkSize>([&]<int i>() PROMEA_LAMBDA {
            if (first_style + i >= style_count) return;
            emit(first_style + i, dots[i]);
            emit(style_count + first_style + i, style_energies[i]);
        });
        emit(2 * style_count, weighted_energy);
        emit(2 * style_count + 1, energy);
    }
};

// In the backward pass, the first style_count moments are the gradient of the weights through the output.
template <class Tile, int ChunkSize>
struct WeightGradSums {
    typename Tile::Sum dots[ChunkSize] = {};

    PROMEA_INLINE void add(const PlaneParams& plane, int first_style, const Tile& tile, const ComplexLanes<Tile>& g) {
        const auto amplitude_grad = plane.compute_amplitude_grad(tile, g);
        static_for<ChunkSize>([&]<int i>() PROMEA_LAMBDA {
            Tile::accumulate(dots[i], plane.load_style(tile, first_style + i), amplitude_grad);
        });
    }

    template <class Emit>
    PROMEA_INLINE void emit_moments(int first_style, int style_count, Emit emit) const {
        static_for<ChunkSize>([&]<int i>() PROMEA_LAMBDA {
            if (first_style + i < style_count) emit(first_style + i, dots[i]);
        });
    }
};

// Overwrites the first style_count moments with the weights, and returns the similarity.
PROMEA_INLINE float compute_weights(const KernelParams& params, int64_t image, float* moments, bool write_outputs) {
    const int style_count = params.style_count;
    const float weighted_energy = moments[2 * style_count];
    const float image_scale =
        weighted_energy <= flat_energy_fraction * moments[2 * style_count + 1] ? 0 : 1 / sqrtf(weighted_energy);
    float sum = 0, max_cosine = -2;
    for (int k = 0; k < style_count; ++k) {
        const float bank_scale = moments[style_count + k] <= 0 ? 0 : 1 / sqrtf(moments[style_count + k]);
        const float cosine = moments[k] = moments[k] * image_scale * bank_scale;
        sum += cosine;
        max_cosine = cosine > max_cosine ? cosine : max_cosine;
        if (write_outputs) params.cosines[image * style_count + k] = cosine;
        if (write_outputs && image == 0) params.bank_scale[k] = bank_scale;
    }
    const float inverse_temperature = 1 / params.temperature;
    float total = params.softmax ? 0 : style_count;
    if (params.softmax)
        for (int k = 0; k < style_count; ++k)
            total += moments[k] = expf((moments[k] - max_cosine) * inverse_temperature);
    const float normalizer = 1 / total;
    for (int k = 0; k < style_count; ++k) {
        moments[k] *= normalizer;
        if (write_outputs) params.weights[image * style_count + k] = moments[k];
    }
    const float similarity = sum / style_count;
    if (write_outputs) {
        params.similarity[image] = similarity;
        params.image_scale[image] = image_scale;
    }
    return similarity;
}

// The backward pass of `compute_weights`. Overwrites the moments with the weights, the bank_grad_coefficients and the
// magnitude_grad_coefficient.
PROMEA_INLINE void compute_weights_backward(const KernelParams& params, int64_t image, float* moments, bool unchanged,
                                            bool write_outputs) {
    const int style_count = params.style_count;
    const int64_t row_offset = image * style_count, matrix_size = params.batch_size * style_count;
    const float *weights = params.weights + row_offset, image_scale = params.image_scale[image];
    const float inverse_temperature = 1 / params.temperature, normalizer = 1.0f / style_count;
    float mean = 0, cosine_product_sum = 0;
    for (int k = 0; k < style_count; ++k) {
        moments[k] = (unchanged ? 0 : moments[k]) + params.weights_grad[row_offset + k];
        mean += moments[k] * weights[k];
    }
    for (int k = 0; k < style_count; ++k) {
        const float weights_path_grad =
            params.softmax ? weights[k] * (moments[k] - mean) * inverse_temperature : moments[k] * normalizer;
        const float cosine_grad = weights_path_grad + params.similarity_grad[image] * normalizer;
        const float cosine_product = cosine_grad * params.cosines[row_offset + k], bank_scale = params.bank_scale[k];
        moments[k] = unchanged ? 0 : weights[k];
        moments[style_count + k] = cosine_grad * image_scale * bank_scale;
        cosine_product_sum += cosine_product;
        if (!write_outputs || !params.coefficients) continue;
        params.coefficients[row_offset + k] = moments[k];
        params.coefficients[matrix_size + row_offset + k] = moments[style_count + k];
        params.coefficients[2 * matrix_size + row_offset + k] = cosine_product * bank_scale * bank_scale;
    }
    moments[2 * style_count] = cosine_product_sum * image_scale * image_scale;
}

// Converts an image's reduced moments to the layout that `PlaneParams::bind_moments` reads. The last entry is whether
// the gate passes the image unchanged. If `write_outputs`, also writes the per-image outputs of `params`.
PROMEA_INLINE void finalize_moments(const KernelParams& params, int64_t image, float* moments, bool write_outputs) {
    bool unchanged = false;
    if (params.operation == Operation::align) {
        unchanged = compute_weights(params, image, moments, write_outputs) >= params.threshold;
    } else if (params.operation == Operation::align_backward) {
        unchanged = params.similarity[image] >= params.threshold;
        compute_weights_backward(params, image, moments, unchanged, write_outputs);
    } else if (write_outputs) {
        for (int k = 0; k < params.style_count; ++k) params.weights_grad[image * params.style_count + k] = moments[k];
    }
    moments[2 * params.style_count + 1] = unchanged;
}

}  // namespace promea
