#include "dispatch.h"

#include <algorithm>

#include "tables.h"

namespace promea::cpu {

using LaunchFunction = void(const KernelParams&, int);
// clang-format off
namespace avx512 { LaunchFunction launch; }
namespace avx2 { LaunchFunction launch; }
namespace portable { LaunchFunction launch; }
// clang-format on

namespace {

struct InstructionSet {
    const char* name;
    int lane_count;
    LaunchFunction* launch;
};

const std::vector<InstructionSet>& get_supported_sets() {
    static const std::vector<InstructionSet> supported_sets = [] {
        std::vector<InstructionSet> sets;
#ifdef PROMEA_X86
        if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
            __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
            sets.push_back({"avx512", 16, avx512::launch});
        if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back({"avx2", 8, avx2::launch});
#endif
        sets.push_back({"portable", 4, portable::launch});
        return sets;
    }();
    return supported_sets;
}

// Inactive lanes cost as much as active ones, so a small batch of signals or a small plane uses the narrowest vector
// that holds it. The choice depends only on the shape, because the backward pass must read the spectrum in the layout
// that the forward pass saved.
const InstructionSet& select_instruction_set(const KernelParams& params, size_t widest_index) {
    const bool is_1d = params.height == 1 && params.dtype != ScalarType::spectrum;
    const int64_t active_lane_count = is_1d ? params.plane_count() : std::max(params.height, params.column_count());
    size_t index = widest_index;
    while (index + 1 < get_supported_sets().size() && get_supported_sets()[index + 1].lane_count >= active_lane_count)
        ++index;
    return get_supported_sets().at(index);
}

}  // namespace

std::vector<std::string> list_instruction_sets() {
    std::vector<std::string> names;
    for (const InstructionSet& set : get_supported_sets()) names.push_back(set.name);
    return names;
}

void launch(const KernelParams& params, size_t instruction_set, int thread_count) {
    const size_t half_spectrum_bytes = params.plane_count() * params.frequency_count() * sizeof(float);
    prefer_huge_pages(params.output,
                      params.plane_count() * params.height * params.width * get_element_size(params.dtype));
    prefer_huge_pages(params.is_backward() ? nullptr : params.spectrum, 2 * half_spectrum_bytes);
    prefer_huge_pages(params.amplitude_grad, half_spectrum_bytes);
    prefer_huge_pages(params.weighted_magnitudes, half_spectrum_bytes);
    select_instruction_set(params, instruction_set).launch(params, thread_count);
    trim_workspace();
}

}  // namespace promea::cpu
