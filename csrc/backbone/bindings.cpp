// Compiled without vector flags, so that the CPU feature check runs on any processor.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>

#include "kernels.h"

namespace nb = nanobind;

#ifdef PROMEA_X86
namespace promea::backbone {
// clang-format off
namespace avx2 { extern const Kernels kernels; }
namespace vnni { extern const Kernels kernels; }
// clang-format on
namespace {

// Batch size, input channels, height and width.
using Shape = std::array<int64_t, 4>;

// Converts an address to any pointer type.
struct Pointer {
    uintptr_t address;

    template <class T>
    operator T*() const {
        return reinterpret_cast<T*>(address);
    }
};

FeatureMapShape to_feature_map_shape(Shape shape) { return {shape[0], shape[2], shape[3]}; }

void bind_kernels(nb::module_ module, const Kernels& kernels) {
    const auto define = [&](const char* name, auto function) {
        module.def(name, function, nb::call_guard<nb::gil_scoped_release>());
    };
    define(
        "winograd_conv2d", [&kernels](Shape shape, int64_t out_channels, uintptr_t x, uintptr_t weight, bool transposed,
                                      uintptr_t bias, uintptr_t residual, bool relu, uintptr_t y, int thread_count) {
            kernels.winograd_conv2d({to_feature_map_shape(shape), shape[1], out_channels, Pointer{x}, Pointer{weight},
                                     transposed, Pointer{bias}, Pointer{residual}, relu, Pointer{y}},
                                    thread_count);
        });
    define("winograd_conv2d_backward_weight", [&kernels](Shape shape, int64_t out_channels, uintptr_t x,
                                                         uintptr_t grad_y, uintptr_t grad_weight, int thread_count) {
        kernels.winograd_conv2d_backward_weight(
            {to_feature_map_shape(shape), shape[1], out_channels, Pointer{x}, Pointer{grad_y}, Pointer{grad_weight}},
            thread_count);
    });
    define("batch_norm_max_pool", [&kernels](Shape shape, uintptr_t x, uintptr_t taps, uintptr_t scales,
                                             uintptr_t pooled, uintptr_t sums, int thread_count) {
        kernels.batch_norm_max_pool({to_feature_map_shape(shape), shape[1], Pointer{x}, Pointer{taps}}, Pointer{scales},
                                    Pointer{pooled}, Pointer{sums}, thread_count);
    });
    define("batch_norm_max_pool_backward",
           [&kernels](Shape shape, uintptr_t x, uintptr_t taps, uintptr_t grad, uintptr_t affine_coefficients,
                      uintptr_t output, int thread_count) {
               kernels.batch_norm_max_pool_backward({to_feature_map_shape(shape), shape[1], Pointer{x}, Pointer{taps}},
                                                    Pointer{grad}, Pointer{affine_coefficients}, Pointer{output},
                                                    thread_count);
           });
    define("get_packed_bytes", kernels.get_packed_bytes);
    define("pack_matrix", [&kernels](uintptr_t values, int64_t count, int64_t depth, bool transposed,
                                     uintptr_t destination, int thread_count) {
        kernels.pack_matrix({Pointer{values}, count, depth, transposed}, Pointer{destination}, thread_count);
    });
    define("linear",
           [&kernels](uintptr_t x, int64_t count, int64_t depth, bool transposed, std::array<int64_t, 7> windows,
                      float norm_epsilon, uintptr_t weight, int64_t out_features, uintptr_t bias, uintptr_t residual,
                      bool relu, std::array<float, 3> gelu_coefficients, uintptr_t y, int thread_count) {
               const auto [size, stride, padding, height, width, out_height, out_width] = windows;
               kernels.linear({{Pointer{x}, count, depth, transposed},
                               {size, stride, padding, height, width, out_height, out_width},
                               norm_epsilon,
                               Pointer{weight},
                               out_features,
                               Pointer{bias},
                               Pointer{residual},
                               relu,
                               gelu_coefficients,
                               Pointer{y}},
                              thread_count);
           });
    define("attention",
           [&kernels](int64_t batch_size, int64_t token_count, int64_t query_count, int64_t head_count,
                      int64_t head_size, uintptr_t queries, uintptr_t keys_values, uintptr_t y, int thread_count) {
               kernels.attention({batch_size, token_count, query_count, head_count, head_size, Pointer{queries},
                                  Pointer{keys_values}, Pointer{y}},
                                 thread_count);
           });
}

}  // namespace
}  // namespace promea::backbone
#endif

// Defines one submodule for each instruction set that this processor supports.
void bind_backbone([[maybe_unused]] nb::module_& module) {
#ifdef PROMEA_X86
    using namespace promea::backbone;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        bind_kernels(module.def_submodule("avx2"), avx2::kernels);
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bf16"))
        bind_kernels(module.def_submodule("vnni"), vnni::kernels);
#endif
}
