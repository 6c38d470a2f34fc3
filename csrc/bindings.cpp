// promea._C. Tensors are passed as addresses, which has no overhead and needs no torch headers.
// promea/ops/spectral/fused_backend.py owns the tensors and guarantees their shapes.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/fft.h"
#include "cpu/dispatch.h"
#include "cuda/launch.h"

namespace nb = nanobind;
using namespace promea;

void bind_augment(nb::module_& module);
void bind_backbone(nb::module_& module);

namespace {

template <class T>
void bind_address(nb::class_<KernelParams>& params, const char* name, T* KernelParams::* member) {
    params.def_prop_rw(
        name, [member](const KernelParams& self) { return reinterpret_cast<uintptr_t>(self.*member); },
        [member](KernelParams& self, uintptr_t address) { self.*member = reinterpret_cast<T*>(address); });
}

void initialize_params(KernelParams* params, int operation, int dtype, std::array<int, 4> shape,
                       std::array<int64_t, 4> strides, uintptr_t input, float eps) {
    new (params) KernelParams{
        static_cast<Operation>(operation), static_cast<ScalarType>(dtype), shape[0], shape[1], shape[2], shape[3]};
    std::copy(strides.begin(), strides.end(), params->strides);
    params->input = reinterpret_cast<const void*>(input);
    params->eps = eps;
}

void bind_kernel_params(nb::module_& module) {
    module.attr("RECOMBINE") = static_cast<int>(Operation::recombine);
    module.attr("ALIGN") = static_cast<int>(Operation::align);
    module.attr("RECOMBINE_BACKWARD") = static_cast<int>(Operation::recombine_backward);
    module.attr("ALIGN_BACKWARD") = static_cast<int>(Operation::align_backward);
    module.attr("FLOAT32") = static_cast<int>(ScalarType::float32);
    module.attr("FLOAT16") = static_cast<int>(ScalarType::float16);
    module.attr("BFLOAT16") = static_cast<int>(ScalarType::bfloat16);
    module.attr("SPECTRUM") = static_cast<int>(ScalarType::spectrum);

    nb::class_<KernelParams> params(module, "KernelParams");
    params.def("__init__", initialize_params)
        .def_prop_ro("address", [](const KernelParams& self) { return reinterpret_cast<uintptr_t>(&self); })
        .def_rw("amplitude_batch_stride", &KernelParams::amplitude_batch_stride)
        .def_rw("amplitude_channel_stride", &KernelParams::amplitude_channel_stride)
        .def_rw("style_count", &KernelParams::style_count)
        .def_rw("eps", &KernelParams::eps)
        .def_rw("temperature", &KernelParams::temperature)
        .def_rw("threshold", &KernelParams::threshold)
        .def_rw("softmax", &KernelParams::softmax);
    bind_address(params, "output", &KernelParams::output);
    bind_address(params, "spectrum", &KernelParams::spectrum);
    bind_address(params, "amplitude", &KernelParams::amplitude);
    bind_address(params, "weights", &KernelParams::weights);
    bind_address(params, "similarity", &KernelParams::similarity);
    bind_address(params, "cosines", &KernelParams::cosines);
    bind_address(params, "image_scale", &KernelParams::image_scale);
    bind_address(params, "bank_scale", &KernelParams::bank_scale);
    bind_address(params, "moments", &KernelParams::moments);
    bind_address(params, "amplitude_grad", &KernelParams::amplitude_grad);
    bind_address(params, "weighted_magnitudes", &KernelParams::weighted_magnitudes);
    bind_address(params, "bank_grad_coefficients", &KernelParams::bank_grad_coefficients);
    bind_address(params, "magnitude_grad_coefficients", &KernelParams::magnitude_grad_coefficients);
    bind_address(params, "weights_grad", &KernelParams::weights_grad);
    bind_address(params, "similarity_grad", &KernelParams::similarity_grad);
    bind_address(params, "coefficients", &KernelParams::coefficients);
    bind_address(params, "squared_radii", &KernelParams::squared_radii);
    bind_address(params, "bank_grad", &KernelParams::bank_grad);
}

}  // namespace

NB_MODULE(_C, module) {
    const nb::call_guard<nb::gil_scoped_release> release_gil;
    bind_kernel_params(module);
    module.attr("MAX_FFT_LENGTH") = max_fft_length;
    module.def("list_instruction_sets", cpu::list_instruction_sets);
    module.def("launch_cpu", cpu::launch, release_gil);

    module.attr("CUDA_UNAVAILABLE_REASON") = PROMEA_CUDA_UNAVAILABLE_REASON;
#ifdef PROMEA_WITH_CUDA
    module.def("initialize_cuda", cuda::initialize_device);
    module.def("cuda_supports_input", cuda::supports_input);
    module.def("launch_cuda", cuda::launch, release_gil);
#endif
    bind_augment(module);
    bind_backbone(module);
}
