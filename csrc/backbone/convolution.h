// 3 x 3 convolutions in tiles of 4 x 4 outputs. Each tile's result is independent of the other tiles.
#pragma once

#include <algorithm>

#include "../cpu/parallel.h"
#include "../cpu/tables.h"
#include "feature_map.h"
#include "kernels.h"
#include "winograd_gemm.h"

namespace promea::backbone::PROMEA_ISA {
namespace {

using cpu::parallel_for;
using cpu::parallel_region;

constexpr int tile_size = 4, tap_count = 9;
// The weight gradient sums this many tiles at a time, so that their transforms stay in cache.
constexpr int tiles_per_chunk = 64;

struct Tile {
    int64_t corner_offset;  // in pixels from the start of the batch
    int64_t top, left;
};

struct Tiling {
    FeatureMapShape shape;
    int64_t tiles_x = ceil_div(shape.width, tile_size), tiles_y = ceil_div(shape.height, tile_size);
    int64_t count = shape.batch_size * tiles_y * tiles_x;

    // A tile with index >= count has no in-bounds pixel.
    Tile operator[](int64_t index) const {
        if (index >= count) return {0, shape.height + 1, 0};
        const int64_t top = index / tiles_x % tiles_y * tile_size, left = index % tiles_x * tile_size;
        return {(index / tiles_x / tiles_y * shape.height + top) * shape.width + left, top, left};
    }

    PROMEA_INLINE bool is_in_bounds(const Tile& tile, int y, int x) const {
        return uint64_t(tile.top + y) < uint64_t(shape.height) && uint64_t(tile.left + x) < uint64_t(shape.width);
    }

    PROMEA_INLINE int64_t get_pixel_index(const Tile& tile, int y, int x) const {
        return tile.corner_offset + y * shape.width + x;
    }
};

// Pointers to the N x N pixels around a tile. Out-of-bounds pixels point to `zeros`.
template <int N>
struct Patch {
    const Element* pixels[N][N];

    PROMEA_INLINE Patch(const Tiling& tiling, int64_t index, const Element* feature_map, int64_t channels,
                        const Element* zeros) {
        constexpr int border = (N - tile_size) / 2;
        const Tile tile = tiling[index];
        for (int y = -border; y < tile_size + border; ++y)
            for (int x = -border; x < tile_size + border; ++x)
                pixels[y + border][x + border] = tiling.is_in_bounds(tile, y, x)
                                                     ? feature_map + tiling.get_pixel_index(tile, y, x) * channels
                                                     : zeros;
    }
};

// The scratch memory of one thread.
struct Scratch {
    Products& products;
    const Element* zeros;
    std::byte* packing;

    static int64_t get_bytes(int64_t channels, int64_t packing_bytes) {
        return sizeof(Products) + sizeof(Element) * channels + packing_bytes;
    }

    Scratch(std::byte* memory, int64_t channels)
        : products(*reinterpret_cast<Products*>(memory)),
          zeros(static_cast<Element*>(memset(memory + sizeof(Products), 0, sizeof(Element) * channels))),
          packing(memory + get_bytes(channels, 0)) {}
};

class Conv2dKernel {
  public:
    explicit Conv2dKernel(const Conv2dParams& params) : params(params), tiling{params.shape} {}

    // The smaller operand is packed completely. The other is packed one block at a time and used while it is in cache.
    void run(int thread_count) const {
        const int64_t tile_block_count = ceil_div(tiling.count, block_size),
                      filter_block_count = params.out_channels / block_size;
        const bool share_filters = filter_block_count < tile_block_count;
        const int64_t shared_block_count = std::min(tile_block_count, filter_block_count),
                      streamed_block_count = std::max(tile_block_count, filter_block_count);
        const int64_t operands_bytes = (shared_block_count + thread_count) * Operand::get_bytes(params.in_channels);
        const int64_t scratch_bytes =
            Scratch::get_bytes(params.in_channels, OperandPacker<3>::get_bytes(params.in_channels));
        std::byte* memory = cpu::get_workspace(operands_bytes + thread_count * scratch_bytes);

        parallel_region(thread_count, [&](int thread) {
            const Scratch scratch(memory + operands_bytes + thread * scratch_bytes, params.in_channels);
            const auto pack = [&](bool is_filter, int64_t index, const Operand& destination) {
                is_filter ? pack_filters(index * block_size, destination, scratch)
                          : pack_tiles(index * block_size, destination, scratch);
            };
            parallel_for(shared_block_count, [&](int64_t index) {
                pack(share_filters, index, Operand(memory, index, params.in_channels));
            });
            parallel_for(streamed_block_count, [&](int64_t index) {
                const Operand local_operand(memory, shared_block_count + thread, params.in_channels);
                pack(!share_filters, index, local_operand);
                for (int64_t shared_index = 0; shared_index < shared_block_count; ++shared_index) {
                    const Operand shared_operand(memory, shared_index, params.in_channels);
                    if (share_filters)
                        compute_output_block(local_operand, index * block_size, shared_operand,
                                             shared_index * block_size, scratch.products);
                    else
                        compute_output_block(shared_operand, shared_index * block_size, local_operand,
                                             index * block_size, scratch.products);
                }
            });
        });
        cpu::trim_workspace();
    }

  private:
    int get_row_count(int64_t first_tile) const { return minimum<int64_t>(block_size, tiling.count - first_tile); }

    void pack_tiles(int64_t first, const Operand& destination, const Scratch& scratch) const {
        const OperandPacker<point_count> packer(scratch.packing, params.in_channels / lane_count);
        for (int row = 0; row < ceil_div(get_row_count(first), rows_per_microkernel) * rows_per_microkernel; ++row) {
            const Patch<point_count> patch(tiling, first + row, static_cast<const Element*>(params.x),
                                           params.in_channels, scratch.zeros);
            for (int64_t channel = 0; channel < params.in_channels; channel += block_size)
                static_for<2>([&]<int member>() PROMEA_LAMBDA {
                    packer.add_patch(channel / lane_count + member, [&](int y, int x) PROMEA_LAMBDA {
                        return load_pair_member<member>(patch.pixels[y][x] + channel);
                    });
                });
            packer.write_row(destination, row);
        }
    }

    void pack_filters(int64_t first, const Operand& destination, const Scratch& scratch) const {
        const OperandPacker<3> packer(scratch.packing, params.in_channels);
        for (int column = 0; column < block_size; column += lane_count) {
            params.transposed ? add_flipped_filters(first + column, packer) : add_filters(first + column, packer);
            packer.write_columns(destination, column);
        }
    }

    void add_filters(int64_t output, const OperandPacker<3>& packer) const {
        Vector filter_values[tap_count][lane_count];
        for (int64_t input = 0; input < params.in_channels; input += lane_count) {
            for (int tap = 0; tap < tap_count; ++tap) {
                const float* source = params.weight + (output * tap_count + tap) * params.in_channels + input;
                static_for<lane_count>([&]<int lane>() PROMEA_LAMBDA {
                    filter_values[tap][lane] = load(source + lane * tap_count * params.in_channels);
                    __builtin_prefetch(source + lane * tap_count * params.in_channels + lane_count, 0, 2);
                });
                transpose(filter_values[tap]);
            }
            for (int lane = 0; lane < lane_count; ++lane)
                packer.add_patch(get_pair_order(input + lane),
                                 [&](int y, int x) PROMEA_LAMBDA { return filter_values[3 * y + x][lane]; });
        }
    }

    void add_flipped_filters(int64_t output, const OperandPacker<3>& packer) const {
        for (int64_t input = 0; input < params.in_channels; ++input)
            packer.add_patch(get_pair_order(input), [&](int y, int x) PROMEA_LAMBDA {
                const float* source =
                    params.weight + (input * tap_count + tap_count - 1 - 3 * y - x) * params.out_channels + output;
                __builtin_prefetch(source + 4 * tap_count * params.out_channels, 0, 2);
                return load(source);
            });
    }

    void compute_output_block(const Operand& tiles, int64_t first_tile, const Operand& filters, int64_t first_output,
                              Products& products) const {
        const int row_count = get_row_count(first_tile);
        multiply_operands<true>(tiles, filters, row_count, params.in_channels, products);
        for (int row = 0; row < row_count; ++row) {
            const Tile tile = tiling[first_tile + row];
            for (int half = 0; half < 2; ++half) {
                const int64_t channel = first_output + half * lane_count;
                const Vector bias = params.bias ? load(params.bias + channel) : Vector{};
                apply_output_transform_2d<tile_size>(
                    [&](int position) PROMEA_LAMBDA { return products.values[position][2 * row + half]; },
                    [&](int y, int x, Vector value) PROMEA_LAMBDA {
                        if (!tiling.is_in_bounds(tile, y, x)) return;
                        const int64_t offset = tiling.get_pixel_index(tile, y, x) * params.out_channels + channel;
                        value += bias;
                        if (params.residual)
                            value += load_elements(static_cast<const Element*>(params.residual) + offset);
                        store_elements(static_cast<Element*>(params.y) + offset,
                                       params.relu ? apply_relu(value) : value);
                    });
            }
        }
    }

    const Conv2dParams params;
    const Tiling tiling;
};

// Packs one block of channels of `count` tiles, with the tiles along the reduction axis.
template <int N>
void pack_channels(const Tiling& tiling, int64_t first_tile, int64_t count, const Element* feature_map,
                   int64_t channels, const Operand& destination, const Scratch& scratch) {
    const OperandPacker<N> halves[] = {{scratch.packing, count},
                                       {scratch.packing + OperandPacker<N>::get_bytes(count), count}};
    for (int64_t tile = 0; tile < count; ++tile) {
        const Patch<N> patch(tiling, first_tile + tile, feature_map, channels, scratch.zeros);
        for (int half = 0; half < 2; ++half)
            halves[half].add_patch(
                tile, [&](int y, int x)
                          PROMEA_LAMBDA { return load_elements(patch.pixels[y][x] + half * lane_count); });
    }
    for (int half = 0; half < 2; ++half) halves[half].write_columns(destination, half * lane_count);
}

void accumulate_weight_grad(const Products& products, float* corner_offset, int64_t in_channels, bool is_first_chunk) {
    for (int vector = 0; vector < 2 * block_size; ++vector)
        apply_output_transform_2d<3>([&](int position) PROMEA_LAMBDA { return products.values[position][vector]; },
                                     [&](int y, int x, Vector value) PROMEA_LAMBDA {
                                         float* destination = corner_offset +
                                                              (vector / 2 * tap_count + 3 * y + x) * in_channels +
                                                              vector % 2 * lane_count;
                                         store(destination, is_first_chunk ? value : value + load(destination));
                                     });
}

void winograd_conv2d(const Conv2dParams& params, int thread_count) { Conv2dKernel(params).run(thread_count); }

void winograd_conv2d_backward_weight(const WeightGradParams& params, int thread_count) {
    const int64_t in_channels = params.in_channels, out_channels = params.out_channels;
    const auto *x = static_cast<const Element*>(params.x), *grad_y = static_cast<const Element*>(params.grad_y);
    const Tiling tiling{params.shape};
    const int64_t input_block_count = in_channels / block_size, output_block_count = out_channels / block_size;
    const int64_t operands_bytes = (input_block_count + output_block_count) * Operand::get_bytes(tiles_per_chunk);
    const int64_t scratch_bytes =
        Scratch::get_bytes(block_size, 2 * OperandPacker<point_count>::get_bytes(tiles_per_chunk));
    std::byte* memory = cpu::get_workspace(operands_bytes + thread_count * scratch_bytes);

    parallel_region(thread_count, [&](int thread) {
        const Scratch scratch(memory + operands_bytes + thread * scratch_bytes, block_size);
        for (int64_t first = 0; first < tiling.count; first += tiles_per_chunk) {
            const int64_t count = 2 * ceil_div(minimum<int64_t>(tiles_per_chunk, tiling.count - first), 2);
            const auto get_operand = [&](int64_t index) { return Operand(memory, index, count); };
            parallel_for(input_block_count + output_block_count, [&](int64_t index) {
                if (index < input_block_count)
                    return pack_channels<point_count>(tiling, first, count, x + index * block_size, in_channels,
                                                      get_operand(index), scratch);
                const Element* grad = grad_y + (index - input_block_count) * block_size;
                pack_channels<tile_size>(tiling, first, count, grad, out_channels, get_operand(index), scratch);
            });
            parallel_for(output_block_count * input_block_count, [&](int64_t index) {
                const int64_t output = index / input_block_count, input = index % input_block_count;
                multiply_operands<false>(get_operand(input_block_count + output), get_operand(input), block_size, count,
                                         scratch.products);
                accumulate_weight_grad(scratch.products,
                                       params.grad_weight + (output * tap_count * in_channels + input) * block_size,
                                       in_channels, first == 0);
            });
        }
    });
    cpu::trim_workspace();
}

}  // namespace
}  // namespace promea::backbone::PROMEA_ISA
