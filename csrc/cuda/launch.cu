// The kernel and its launch. The per-thread code is in block.h, which the tests also run on the host.
#include <cooperative_groups.h>
#include <cuda_runtime.h>

#include <stdexcept>

#include "block.h"
#include "launch.h"

namespace promea::cuda {
namespace {

struct DeviceThread {
    __device__ int index() const { return threadIdx.x; }
    __device__ int block_index() const { return blockIdx.x; }
    __device__ int block_count() const { return gridDim.x; }
    __device__ void sync_block() const { __syncthreads(); }
    __device__ void sync_grid() const { cooperative_groups::this_grid().sync(); }

    __device__ char* get_shared_memory() const {
        extern __shared__ __align__(16) char memory[];
        return memory;
    }

    __device__ float reduce_warp(float value) const {
        for (int distance = warp_size / 2; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
        return value;
    }

    __device__ Complex<float> compute_root_of_unity(int power, int order) const {
        Complex<float> root;
        sincospif(get_angle_over_pi(power, order), &root.im, &root.re);
        return root;
    }
};

__global__ void __launch_bounds__(max_threads, 1)
    fused_spectral_kernel(const __grid_constant__ KernelParams params,
                          const __grid_constant__ LaunchGeometry geometry) {
    Block<DeviceThread>{{params, geometry, {}}}.run();
}

void check_status(cudaError_t status) {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // clear the error, so that the next call does not report it
    throw std::runtime_error(cudaGetErrorString(status));
}

// This library links its own copy of the CUDA runtime. The caller restores torch's current device.
void select_device(int device) {
    int current;
    check_status(cudaGetDevice(&current));
    if (current != device) check_status(cudaSetDevice(device));
}

int get_attribute(cudaDeviceAttr name, int device) {
    int value;
    check_status(cudaDeviceGetAttribute(&value, name, device));
    return value;
}

int get_max_shared_bytes(int device) { return get_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device); }

}  // namespace

int initialize_device(int device) {
    select_device(device);
    if (!get_attribute(cudaDevAttrCooperativeLaunch, device))
        throw std::runtime_error("the device does not support cooperative launches");
    const int max_shared_bytes = get_max_shared_bytes(device);
    check_status(
        cudaFuncSetAttribute(fused_spectral_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, max_shared_bytes));
    return max_shared_bytes;
}

bool supports_input(int device, int channels, int height, int width, int style_count) {
    KernelParams params{.channels = channels, .height = height, .width = width, .style_count = style_count};
    LaunchGeometry geometry;
    // Each multiprocessor holds at least one block, and a reduction over an image needs one resident block per channel.
    return make_geometry(params, get_max_shared_bytes(device), geometry) &&
           (!style_count || channels <= get_attribute(cudaDevAttrMultiProcessorCount, device));
}

void launch(const KernelParams& params, int device, uintptr_t stream) {
    select_device(device);
    LaunchGeometry geometry;
    if (!make_geometry(params, get_max_shared_bytes(device), geometry))
        throw std::invalid_argument("the CUDA kernel does not support this height, width and style_count");

    cudaLaunchAttribute cooperative{cudaLaunchAttributeCooperative};
    cooperative.val.cooperative = 1;
    cudaLaunchConfig_t config{};
    int resident_block_count = 0;
    if (params.needs_reduction()) {
        check_status(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident_block_count, fused_spectral_kernel,
                                                                   geometry.thread_count(), geometry.shared_bytes));
        resident_block_count *= get_attribute(cudaDevAttrMultiProcessorCount, device);
        config.attrs = &cooperative;
        config.numAttrs = 1;
    }
    config.gridDim = compute_block_count(params, geometry, resident_block_count);
    config.blockDim = geometry.thread_count();
    config.dynamicSmemBytes = geometry.shared_bytes;
    config.stream = reinterpret_cast<cudaStream_t>(stream);
    check_status(cudaLaunchKernelEx(&config, fused_spectral_kernel, params, geometry));
}

}  // namespace promea::cuda
