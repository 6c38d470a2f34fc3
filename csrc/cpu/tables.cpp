#include "tables.h"

#include <sys/mman.h>

#include <map>
#include <memory>
#include <numbers>
#include <tuple>

#include "../core/spectral.h"

namespace promea::cpu {
namespace {

// Bluestein's method is faster for larger rough factors.
constexpr int max_rough_radix = 150;
constexpr size_t max_cached_tables = 64;
constexpr size_t max_retained_workspace_bytes = size_t{128} << 20;

constexpr size_t huge_page_bytes = size_t{2} << 20;

struct alignas(huge_page_bytes) Page {
    std::byte bytes[huge_page_bytes];
};

thread_local std::unique_ptr<Page[]> workspace;
thread_local size_t workspace_bytes = 0;

Complex<float> compute_root_of_unity(int64_t power, int order) {
    const double angle = -2 * std::numbers::pi * (power % order) / order;
    return {static_cast<float>(std::cos(angle)), static_cast<float>(std::sin(angle))};
}

std::vector<Complex<float>> compute_roots_of_unity(int order) {
    std::vector<Complex<float>> roots(order);
    for (int power = 0; power < order; ++power) roots[power] = compute_root_of_unity(power, order);
    return roots;
}

// The cheapest plan that is long enough for Bluestein's convolution.
FftPlan make_bluestein_plan(int length) {
    const auto estimate_cost = [](const FftPlan& plan) { return plan.length * (plan.pass_count + 3); };
    FftPlan best;
    for (int padded_length = 2 * length - 2; !best.pass_count || 2 * padded_length < 5 * length; ++padded_length) {
        if (get_rough_factor(padded_length) > 1) continue;
        const FftPlan plan = make_plan(padded_length);
        if (!best.pass_count || estimate_cost(plan) < estimate_cost(best)) best = plan;
    }
    return best;
}

}  // namespace

FftAxis::FftAxis(int length)
    : length(length),
      plan(get_rough_factor(length) <= max_rough_radix ? make_plan(length) : make_bluestein_plan(length)),
      twiddles(2 * plan.length) {
    for_each_pass<false>(plan, [&]<int R>(int span) {
        for (int i = 0; i < span; ++i) twiddles[span + i] = compute_root_of_unity(i / R * (i % R), span);
    });
    const bool is_direct = plan.length == length;
    for (int k = 0; k <= length; ++k) position.push_back(is_direct && k < length ? plan.get_position(k) : k);
    if (is_direct) {
        rough_radix = get_rough_factor(length);
        for (int j = 1; j <= rough_radix / 2; ++j)
            for (int k = 1; k <= rough_radix / 2 + rough_radix_unroll; ++k)
                rough_roots.push_back(compute_root_of_unity(j * k, rough_radix));
        return;
    }
    filter.resize(plan.length);
    for (int n = 0; n < length; ++n) {
        chirp.push_back(compute_root_of_unity(int64_t{n} * n, 2 * length));
        filter[n] = filter[(plan.length - n) % plan.length] = scale_by(conjugate(chirp[n]), 1.0f / plan.length);
    }
    Prefetcher empty_prefetcher;
    run_plan<false>(filter.data(), *this, empty_prefetcher);
}

FftTables::FftTables(const KernelParams& params)
    : real_fft{params.dtype == ScalarType::spectrum ? 1 : params.width,
               static_cast<float>(1 / std::sqrt(double{1} * params.height * params.width))},
      row(real_fft.length()),
      column(params.dtype == ScalarType::spectrum ? 1 : params.height),
      row_roots(compute_roots_of_unity(real_fft.width)) {
    for (int k = 0; k < real_fft.pair_count(); ++k) second_positions.push_back(row.position[row.length - k]);
    for (int k = 0; k < params.column_count() + max_lane_count; ++k) {
        squared_frequencies.push_back(get_squared_frequency(k, params.width, 1.0f / params.width));
        multiplicities.push_back(get_column_multiplicity(k, params.width));
    }
}

const FftTables& get_tables(const KernelParams& params) {
    thread_local std::map<std::tuple<int, int, bool>, FftTables> cache;
    if (cache.size() > max_cached_tables) cache.clear();
    return cache.try_emplace({params.height, params.width, params.dtype == ScalarType::spectrum}, params).first->second;
}

void prefer_huge_pages([[maybe_unused]] void* array, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
    const auto address = reinterpret_cast<uintptr_t>(array);
    const uintptr_t start = ceil_div(address, huge_page_bytes) * huge_page_bytes,
                    end = (address + bytes) / huge_page_bytes * huge_page_bytes;
    if (array && start < end) madvise(reinterpret_cast<void*>(start), end - start, MADV_HUGEPAGE);
#endif
}

std::byte* get_workspace(size_t bytes) {
    if (bytes > workspace_bytes) {
        const size_t page_count = ceil_div(bytes, huge_page_bytes);
        workspace.reset(new Page[page_count]);
        workspace_bytes = page_count * huge_page_bytes;
        prefer_huge_pages(workspace.get(), workspace_bytes);
    }
    return workspace[0].bytes;
}

void trim_workspace() {
    if (workspace_bytes <= max_retained_workspace_bytes) return;
    workspace.reset();
    workspace_bytes = 0;
}

}  // namespace promea::cpu
