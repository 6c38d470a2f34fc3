// The per-thread code of the CUDA kernel.
#pragma once

#include "../core/moments.h"
#include "transform.h"

namespace promea::cuda {

constexpr int style_chunk_size = 8;

template <class Thread>
struct Block : Transform<Thread> {
    using Base = Transform<Thread>;
    using Base::geometry, Base::params, Base::group_rank, Base::group_index, Base::thread;

    PROMEA_INLINE void run() const {
        this->build_tables();
        // Every block runs every wave, even without a plane, because the grid barrier waits for all blocks.
        const int64_t planes_per_wave = int64_t{thread.block_count()} * geometry.planes_per_block;
        for (int64_t wave = 0; wave < params.plane_count(); wave += planes_per_wave) {
            const int64_t first = wave + int64_t{thread.block_index()} * geometry.planes_per_block,
                          plane = first + group_index();
            const bool is_active_block = first < params.plane_count(), is_valid_plane = plane < params.plane_count();
            if (is_active_block) {
                this->load_plane(plane);
                this->template transform_plane<false>();
            }
            if (params.needs_reduction()) {
                if (is_valid_plane && params.is_backward())
                    accumulate_moments<WeightGradSums<FrequencyTile, style_chunk_size>>(plane);
                else if (is_valid_plane) accumulate_moments<CosineSums<FrequencyTile, style_chunk_size>>(plane);
                reduce_moments(plane, is_valid_plane);
            }
            if (!is_active_block) continue;
            const bool unchanged = is_valid_plane && apply_spectral_operator(plane);
            thread.sync_block();  // the spectrum is complete
            if (!params.output) continue;
            // With one plane per block, this condition is uniform across the block.
            if (!unchanged || geometry.planes_per_block > 1) this->template transform_plane<true>();
            if (is_valid_plane) this->store_plane(plane, unchanged);
        }
    }

  private:
    PROMEA_INLINE float* group_moments() const {
        return this->template get_shared_memory<float>(geometry.moments) + group_index() * params.moment_count();
    }

    PROMEA_INLINE int warps_per_group() const { return geometry.group_size / warp_size; }

    PROMEA_INLINE float* warp_moments() const {
        return this->template get_shared_memory<float>(geometry.warp_moments) +
               group_index() * warps_per_group() * params.moment_count();
    }

    template <class Sums>
    PROMEA_INLINE void accumulate_moments(int64_t index) const {
        const PlaneParams plane(params, index);
        float* const destination = warp_moments() + group_rank() / warp_size * params.moment_count();
        for (int first = 0; first < params.style_count; first += style_chunk_size) {
            Sums sums;
            this->template for_each_frequency_tile<false>(
                [&](const FrequencyTile& tile, Complex<Pack>& value)
                    PROMEA_LAMBDA { sums.add(plane, first, tile, value); });
            sums.emit_moments(first, params.style_count, [&](int moment, float sum) PROMEA_LAMBDA {
                sum = thread.reduce_warp(sum);
                if (group_rank() % warp_size == 0) destination[moment] = sum;
            });
        }
    }

    // Reduces the per-warp moments to the image's. Its other channels are in other blocks, so the sums are exchanged in
    // global memory and every block computes the same weights.
    PROMEA_INLINE void reduce_moments(int64_t index, bool is_valid_plane) const {
        const int64_t image = index / params.channels;
        thread.sync_block();  // every warp has written its moments
        if (is_valid_plane) sum_rows(warp_moments(), warps_per_group(), params.moments + index * params.moment_count());
        thread.sync_grid();
        if (is_valid_plane)
            sum_rows(params.moments + image * params.channels * params.moment_count(), params.channels,
                     group_moments());
        thread.sync_block();  // the image's moments are complete
        if (is_valid_plane && group_rank() == 0)
            finalize_moments(params, image, group_moments(), index % params.channels == 0);
        thread.sync_block();  // the weights are ready
    }

    // The thread group sums `row_count` rows of moments in a fixed order.
    PROMEA_INLINE void sum_rows(const float* source, int row_count, float* destination) const {
        for (int moment = group_rank(); moment < params.reduced_moment_count(); moment += geometry.group_size) {
            float total = 0;
            for (int row = 0; row < row_count; ++row) total += source[row * params.moment_count() + moment];
            destination[moment] = total;
        }
    }

    // The arithmetic between the FFTs. Returns whether the output is a copy of the input.
    PROMEA_INLINE bool apply_spectral_operator(int64_t index) const {
        PlaneParams plane(params, index);
        if (params.needs_reduction()) plane.bind_moments(params, group_moments());
        if (params.is_backward()) {
            if (params.needs_reduction() && !params.output) return false;
            this->template for_each_frequency_tile<true>([&](const FrequencyTile& tile, Complex<Pack>& g)
                                                             PROMEA_LAMBDA {
                if (!params.needs_reduction() && plane.amplitude_grad) plane.compute_amplitude_grad(tile, g);
                if (params.output) g = plane.compute_spectrum_grad(tile, g);
            });
            return false;
        }
        if (plane.unchanged && !plane.spectrum) return true;
        this->template for_each_frequency_tile<true>([&](const FrequencyTile& tile, Complex<Pack>& x) PROMEA_LAMBDA {
            plane.save_spectrum(tile, x);
            if (!plane.unchanged) x = plane.recombine(tile, x);
        });
        return plane.unchanged;
    }
};

}  // namespace promea::cuda
