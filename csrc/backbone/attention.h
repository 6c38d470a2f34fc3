// Self-attention with int16 products. The scores have one query per lane, so the softmax needs no sum across lanes.
#pragma once

#include <numbers>

#include "../cpu/parallel.h"
#include "../cpu/tables.h"
#include "kernels.h"
#include "panel.h"

namespace promea::backbone::PROMEA_ISA {
namespace {

// Replaces each score by exp(scale * (score - maximum)), and returns their sum.
PROMEA_INLINE Vector exponentiate_scores(Slice* scores, int half, int64_t count, float scale) {
    Vector maximum = scores[0][half], total{};
    for (int64_t key = 1; key < count; ++key) maximum = scores[key][half] > maximum ? scores[key][half] : maximum;
    for (int64_t key = 0; key < count; ++key) {
        // The bound keeps the squares of the results normal, which are otherwise slow.
        const Vector exponent = std::numbers::log2e_v<float> * scale * (scores[key][half] - maximum);
        total += scores[key][half] = approximate_exp2(exponent < -40 ? -40 : exponent);
    }
    return total;
}

void attend_head(const AttentionParams& params, int64_t image, int64_t head, std::byte* scratch) {
    const int64_t tokens = params.token_count, size = params.head_size, width = params.head_count * size;
    const float* keys = params.keys_values + image * tokens * 2 * width + head * size;
    // Each array of panels has one more entry, for the other operand of its product.
    const int64_t key_panel_count = ceil_div(tokens, block_size), value_panel_count = ceil_div(size, block_size);
    std::byte *key_panels = scratch, *value_panels = key_panels + (key_panel_count + 1) * Panel::get_bytes(size);
    auto* slices = reinterpret_cast<Slice*>(value_panels + (value_panel_count + 1) * Panel::get_bytes(tokens));
    const Panel query_panel(key_panels, key_panel_count, size), weight_panel(value_panels, value_panel_count, tokens);

    for (int64_t key = 0; key < tokens; key += block_size) {
        gather_rows(keys + key * 2 * width, 2 * width, tokens - key, size, slices);
        quantize_panel(slices, size, Panel(key_panels, key / block_size, size));
    }
    for (int64_t channel = 0; channel < size; channel += block_size) {
        gather_columns(keys + width + channel, 2 * width, size - channel, tokens, slices);
        quantize_panel(slices, tokens, Panel(value_panels, channel / block_size, tokens));
    }
    for (int64_t query = 0; query < params.query_count; query += block_size) {
        const int64_t offset = (image * params.query_count + query) * width + head * size;
        const int row_count = minimum<int64_t>(block_size, params.query_count - query);
        gather_rows(params.queries + offset, width, row_count, size, slices);
        quantize_panel(slices, size, query_panel);
        for (int64_t key = 0; key < tokens; key += block_size)
            multiply_panels(Panel(key_panels, key / block_size, size), minimum<int64_t>(block_size, tokens - key),
                            query_panel, slices + key);
        Slice totals;
        for (int half = 0; half < 2; ++half) totals[half] = exponentiate_scores(slices, half, tokens, 1 / sqrtf(size));
        quantize_panel(slices, tokens, weight_panel);
        for (int half = 0; half < 2; ++half)
            store(weight_panel.scales + half * lane_count,
                  load(weight_panel.scales + half * lane_count) / totals[half]);
        for (int64_t channel = 0; channel < size; channel += block_size) {
            multiply_panels(weight_panel, row_count, Panel(value_panels, channel / block_size, tokens), slices);
            for (int row = 0; row < row_count; ++row)
                for (int half = 0; half < 2; ++half)
                    store_first(params.y + offset + row * width + channel + half * lane_count, slices[row][half],
                                size - channel - half * lane_count);
        }
    }
}

void attention(const AttentionParams& params, int thread_count) {
    const int64_t tokens = params.token_count, size = params.head_size;
    const int64_t scratch_bytes = (ceil_div(tokens, block_size) + 1) * Panel::get_bytes(size) +
                                  (ceil_div(size, block_size) + 1) * Panel::get_bytes(tokens) +
                                  get_slices_bytes(tokens + size + block_size);
    std::byte* memory = cpu::get_workspace(thread_count * scratch_bytes);
    cpu::parallel_region(thread_count, [&](int thread) {
        cpu::parallel_for(params.batch_size * params.head_count, [&](int64_t task) {
            attend_head(params, task / params.head_count, task % params.head_count, memory + thread * scratch_bytes);
        });
    });
    cpu::trim_workspace();
}

}  // namespace
}  // namespace promea::backbone::PROMEA_ISA
