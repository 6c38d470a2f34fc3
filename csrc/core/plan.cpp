#include <algorithm>
#include <bit>

#include "fft.h"

namespace promea {
namespace {

int sum_radices(const FftPlan& plan) {
    int sum = 0;
    for (int pass = 0; pass < plan.pass_count; ++pass) sum += plan.radix[pass];
    return sum;
}

// Enumerates the completions of `partial` with non-increasing radices whose product is `remaining_length`.
void search_plans(FftPlan partial, int remaining_length, int radix_limit, FftPlan& best) {
    if (remaining_length == 1) {
        if (!best.pass_count || partial.pass_count < best.pass_count || sum_radices(partial) < sum_radices(best))
            best = partial;
        return;
    }
    if (best.pass_count && partial.pass_count >= best.pass_count) return;
    const int pass = partial.pass_count++;
    for (int radix = std::min(radix_limit, remaining_length); radix > 1; --radix) {
        partial.radix[pass] = radix;
        if (remaining_length % radix == 0) search_plans(partial, remaining_length / radix, radix, best);
    }
}

}  // namespace

int get_rough_factor(int length) {
    for (int factor = 2; factor <= max_radix; ++factor)
        while (length % factor == 0) length /= factor;
    return length;
}

FftPlan make_plan(int length) {
    FftPlan best{length};
    const int rough_factor = get_rough_factor(length);
    search_plans(best, length / rough_factor, max_radix, best);
    // Adjacent frequencies are stored a multiple of the last radix apart. A last radix with few factors of two causes
    // few cache-set and shared-memory bank conflicts.
    std::stable_sort(best.radix, best.radix + best.pass_count,
                     [](unsigned a, unsigned b) { return std::countr_zero(a) > std::countr_zero(b); });
    if (rough_factor > 1) best.radix[best.pass_count++] = rough_factor;
    return best;
}

}  // namespace promea
