// CPU kernels for backbone layers, compiled for two instruction sets. Feature maps are channels-last: bfloat16 under
// `vnni` (AVX-512 with VNNI and BF16), and float under `avx2`. Matrices are always float.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace promea::backbone {

struct FeatureMapShape {
    int64_t batch_size, height, width;
};

// A 3 x 3 convolution with stride 1 and padding 1. Both channel counts are multiples of 32.
struct Conv2dParams {
    FeatureMapShape shape;
    int64_t in_channels, out_channels;
    const void* x;
    const float* weight;   // (out_channels, 3, 3, in_channels)
    bool transposed;       // for the input gradient: `weight` is then (in_channels, 3, 3, out_channels)
    const float* bias;     // optional
    const void* residual;  // optional
    bool relu;
    void* y;
};

struct WeightGradParams {
    FeatureMapShape shape;
    int64_t in_channels, out_channels;
    const void *x, *grad_y;
    float* grad_weight;  // (out_channels, 3, 3, in_channels); does not depend on the thread count
};

// 3 x 3 windows with stride 2 and padding 1. Height and width are even, and `channels` is a multiple of 32.
struct PoolParams {
    FeatureMapShape shape;
    int64_t channels;
    const void* x;
    uint8_t* taps;  // index of the selected pixel in each window
};

// `count` vectors of `depth` elements: the rows of a contiguous matrix, or its columns if `transposed`.
struct Matrix {
    const float* values;
    int64_t count, depth;
    bool transposed;
};

// Square windows of a channels-last float image, each of which is one vector. A size of 0 means no windows.
struct Windows {
    int64_t size, stride, padding, height, width, out_height, out_width;
};

// y = activation(x @ weight^T + bias + residual)
struct LinearParams {
    Matrix x;
    Windows windows;
    float norm_epsilon;       // if positive, each vector of x is first standardized, as by an affine-free LayerNorm
    const std::byte* weight;  // from `pack_matrix`
    int64_t out_features;
    const float *bias, *residual;  // optional
    bool relu;
    // Unless c[0] is 0, the activation is y * sigmoid(c[0] y + c[1] y^3 + c[2] y^5).
    std::array<float, 3> gelu_coefficients;
    float* y;
};

// Self-attention of the first `query_count` tokens of each image.
struct AttentionParams {
    int64_t batch_size, token_count, query_count, head_count, head_size;
    const float* queries;      // (batch_size, query_count, head_count, head_size)
    const float* keys_values;  // (batch_size, token_count, 2, head_count, head_size)
    float* y;                  // like `queries`
};

// The last argument of each kernel is the thread count.
struct Kernels {
    void (*winograd_conv2d)(const Conv2dParams&, int);
    void (*winograd_conv2d_backward_weight)(const WeightGradParams&, int);
    // Writes each window's maximum to `pooled`, or its minimum where the channel's scale is negative. `sums`
    // (batch_size, 2, channels) receives the sums of x and of x^2 for BatchNorm.
    void (*batch_norm_max_pool)(const PoolParams&, const float* scales, void* pooled, float* sums, int);
    // The gradient through the pooling, plus affine_coefficients[0] * x + affine_coefficients[1].
    void (*batch_norm_max_pool_backward)(const PoolParams&, const void* grad, const float* affine_coefficients,
                                         void* output, int);
    int64_t (*get_packed_bytes)(int64_t count, int64_t depth);
    // `destination` is aligned to 64 bytes.
    void (*pack_matrix)(const Matrix&, std::byte* destination, int);
    void (*linear)(const LinearParams&, int);
    void (*attention)(const AttentionParams&, int);
};

}  // namespace promea::backbone
