// Winograd's F(4, 3) at the points 0, +-a, +-b and infinity: four outputs of a three-tap filter from six products. With
// T = apply_input_transform and C = apply_output_transform:
//
//   output        = C<4>(T<6>(input) * T<3>(taps)     * weight)
//   tap gradients = C<3>(T<6>(input) * T<4>(gradient) * weight)
//
// In two dimensions each step runs along both axes, so 36 products replace 144.
#pragma once

#include <array>

#include "../cpu/simd.h"

namespace promea::backbone::PROMEA_ISA {

using namespace cpu::PROMEA_ISA;

template <int N>
using Line = std::array<Vector, N>;

constexpr int point_count = 6, position_count = point_count * point_count;
// These points amplify rounding errors about half as much as the customary 1 and 2.
constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
constexpr float weight_a = 1 / (2 * aa * (aa - bb)), weight_b = 1 / (2 * bb * (bb - aa));
constexpr float point_weights[point_count] = {1 / (aa * bb), weight_a, weight_a, weight_b, weight_b, 1};

// For N = 3 or 4, evaluates the polynomial with coefficients `x` at the points.
template <int N>
PROMEA_INLINE Line<point_count> apply_input_transform(const Line<N>& x) {
    if constexpr (N == point_count) {
        const Vector even_a = x[4] - bb * x[2], odd_a = x[3] - bb * x[1];
        const Vector even_b = x[4] - aa * x[2], odd_b = x[3] - aa * x[1];
        return {even_a - aa * (x[2] - bb * x[0]),
                even_a + a * odd_a,
                even_a - a * odd_a,
                even_b + b * odd_b,
                even_b - b * odd_b,
                x[5] - bb * x[3] - aa * odd_a};
    } else {
        const Vector even_a = x[0] + aa * x[2], even_b = x[0] + bb * x[2];
        const Vector odd_a = N == 4 ? x[1] + aa * x[N - 1] : x[1], odd_b = N == 4 ? x[1] + bb * x[N - 1] : x[1];
        return {x[0], even_a + a * odd_a, even_a - a * odd_a, even_b + b * odd_b, even_b - b * odd_b, x[N - 1]};
    }
}

// The transpose of apply_input_transform<N>.
template <int N>
PROMEA_INLINE Line<N> apply_output_transform(const Line<point_count>& m) {
    const Vector even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    const Vector first = m[0] + even_a + even_b, second = a * odd_a + b * odd_b;
    if constexpr (N == 3) return {first, second, m[5] + aa * even_a + bb * even_b};
    else return {first, second, aa * even_a + bb * even_b, m[5] + aa * a * odd_a + bb * b * odd_b};
}

template <int N, class Read>
PROMEA_INLINE Line<N> make_line(Read read) {
    Line<N> line;
    static_for<N>([&]<int i>() PROMEA_LAMBDA { line[i] = read(i); });
    return line;
}

// Calls write(y, x, value) with the N x N results of the 36 products read(position).
template <int N, class Read, class Write>
PROMEA_INLINE void apply_output_transform_2d(Read read, Write write) {
    Line<N> rows[point_count];
    static_for<point_count>([&]<int i>()
                                PROMEA_LAMBDA {
        rows[i] =
            apply_output_transform<N>(make_line<point_count>([&](int j) PROMEA_LAMBDA { return read(i * point_count + j); }));
    });
    static_for<N>([&]<int x>() PROMEA_LAMBDA {
        const Line<N> column =
            apply_output_transform<N>(make_line<point_count>([&](int i) PROMEA_LAMBDA { return rows[i][x]; }));
        static_for<N>([&]<int y>() PROMEA_LAMBDA { write(y, x, column[y]); });
    });
}

}  // namespace promea::backbone::PROMEA_ISA
