// The 36 matrix products of a Winograd convolution, in 16-bit integers.
//
// The transforms amplify rounding errors too much for bfloat16, and int16 keeps three or four more bits.
#pragma once

#include "int16.h"
#include "winograd.h"

namespace promea::backbone::PROMEA_ISA {

// One matrix per position.
struct Operand {
    int32_t* words;
    float* scales;  // (position_count, block_size): dequantization scale per row or column
    int64_t position_stride;

    // The padding maps the positions to different cache sets.
    static int64_t get_stride(int64_t depth) { return depth / 2 * block_size + lane_count; }
    static int64_t get_bytes(int64_t depth) { return 4 * position_count * (get_stride(depth) + block_size); }

    // Entry `index` of an array of operands.
    Operand(std::byte* array, int64_t index, int64_t depth)
        : words(reinterpret_cast<int32_t*>(array + index * get_bytes(depth))),
          scales(reinterpret_cast<float*>(words + position_count * get_stride(depth))),
          position_stride(get_stride(depth)) {}
};

struct Products {
    Vector values[position_count][2 * block_size + 1];  // two vectors per row, plus padding
};

// Transforms N x N patches, added one at a time, and quantizes them to int16.
template <int N>
class OperandPacker {
  public:
    // `patch_count` is the reduction length, in patches or in vectors of patches.
    OperandPacker(std::byte* scratch, int64_t patch_count)
        : patch_count(patch_count),
          partial_transforms(reinterpret_cast<Line<N>*>(scratch)),
          transforms(reinterpret_cast<Line<point_count>*>(partial_transforms + point_count * (patch_count + 1))) {}

    static int64_t get_bytes(int64_t patch_count) { return (patch_count + 1) * point_count * (N + 1) * sizeof(Vector); }

    template <class Read>
    PROMEA_INLINE void add_patch(int64_t patch, Read read) const {
        static_for<N>([&]<int x>() PROMEA_LAMBDA {
            const auto column = apply_input_transform<N>(make_line<N>([&](int y) PROMEA_LAMBDA { return read(y, x); }));
            static_for<point_count>(
                [&]<int i>() PROMEA_LAMBDA { partial_transforms[i * (patch_count + 1) + patch][x] = column[i]; });
        });
    }

    // Writes each lane as one column, starting at column `first`, with the patches as rows.
    void write_columns(const Operand& destination, int first) const {
        for (int i = 0; i < point_count; ++i) {
            Line<point_count> factors = complete_transforms(i);
            for (int j = 0; j < point_count; ++j) {
                factors[j] = compute_quantization_factor(factors[j]);
                const float weight = N == point_count ? 1 : point_weights[i] * point_weights[j];
                store(destination.scales + (i * point_count + j) * block_size + first, weight / factors[j]);
            }
            quantize_pairs(factors, destination.words + i * point_count * destination.position_stride + first,
                           destination.position_stride, block_size);
        }
    }

    // Writes all lanes of all patches as one row.
    void write_row(const Operand& destination, int row) const {
        for (int i = 0; i < point_count; ++i) {
            const Line<point_count> squares = complete_transforms(i);
            const Vector last = add_adjacent_lanes(squares[4], squares[5]);
            const Vector partial_sums =
                add_adjacent_lanes(add_adjacent_lanes(add_adjacent_lanes(squares[0], squares[1]),
                                                      add_adjacent_lanes(squares[2], squares[3])),
                                   add_adjacent_lanes(last, last));
            const Vector totals = lane_count == 16 ? add_adjacent_lanes(partial_sums, partial_sums) : partial_sums;
            const Vector factors = compute_quantization_factor(totals), scales = 1 / factors;
            static_for<point_count>(
                [&]<int j>()
                    PROMEA_LAMBDA { destination.scales[(i * point_count + j) * block_size + row] = scales[j]; });
            quantize_pairs(
                make_line<point_count>([&](int j) PROMEA_LAMBDA { return factors[j] - Vector{}; }),
                destination.words + i * point_count * destination.position_stride + row * patch_count / 2 * lane_count,
                destination.position_stride, lane_count);
        }
    }

  private:
    // Transforms row i of every patch along its other axis, and returns the sums of squares.
    PROMEA_INLINE Line<point_count> complete_transforms(int i) const {
        Line<point_count> squares{};
        const Line<N>* source = partial_transforms + i * (patch_count + 1);
        for (int64_t patch = 0; patch < patch_count; ++patch) {
            const auto line = apply_input_transform<N>(source[patch]);
            static_for<point_count>([&]<int j>() PROMEA_LAMBDA {
                transforms[patch][j] = line[j];
                squares[j] += line[j] * line[j];
            });
        }
        return squares;
    }

    PROMEA_INLINE void quantize_pairs(const Line<point_count>& factors, int32_t* destination, int64_t position_stride,
                                      int step) const {
        const Line<point_count>* const end = transforms + patch_count;
        for (const Line<point_count>* pair = transforms; pair < end; pair += 2, destination += step)
            static_for<point_count>([&]<int j>() PROMEA_LAMBDA {
                store_quantized_pair(destination + j * position_stride, pair[0][j], pair[1][j], factors[j]);
            });
    }

    static PROMEA_INLINE Vector add_adjacent_lanes(Vector first, Vector second) {
        return shuffle<get_unzip_index<1, 0>>(first, second) + shuffle<get_unzip_index<1, 1>>(first, second);
    }

    const int64_t patch_count;
    Line<N>* const partial_transforms;
    Line<point_count>* const transforms;
};

// left @ right at every position. Unless `LeftByRows`, `left` was written by columns and is read transposed.
template <bool LeftByRows>
void multiply_operands(const Operand& left, const Operand& right, int row_count, int64_t depth, Products& products) {
    const int64_t pair_count = depth / 2, row_stride = LeftByRows ? pair_count : 1,
                  pair_stride = LeftByRows ? 1 : block_size;
    for (int position = 0; position < position_count; ++position) {
        const float* row_scales = left.scales + position * block_size;
        const float* column_scales = right.scales + position * block_size;
        for (int first = 0; first < row_count; first += rows_per_microkernel) {
            Sums sums{};
            accumulate_products(sums, left.words + position * left.position_stride + first * row_stride, row_stride,
                                pair_stride, right.words + position * right.position_stride, pair_count);
            static_for<2 * rows_per_microkernel>([&]<int i>() PROMEA_LAMBDA {
                products.values[position][2 * first + i] = __builtin_convertvector(sums[i], Vector) *
                                                           row_scales[first + i / 2] *
                                                           load(column_scales + i % 2 * lane_count);
            });
        }
    }
}

}  // namespace promea::backbone::PROMEA_ISA
