// The spectral operators on a CPU. Compiled once per instruction set, in the namespace PROMEA_ISA.
//
// Every sum is accumulated block by block in a fixed order, so no result depends on the thread count.
#include <array>

#include "bank_grad.h"
#include "signal_kernel.h"

namespace promea::cpu::PROMEA_ISA {
namespace {

// The largest style counts whose sums fit in registers.
constexpr int cosine_chunk_size = lane_count == 16 ? 8 : 4, grad_chunk_size = 8;
constexpr int min_samples_to_split = 100000;
// Padding between the buffers of two threads. With 16 KiB, two cores of an EPYC were no faster than one, probably
// because each prefetched the other's cache lines.
constexpr size_t buffer_padding = 262144 / sizeof(ComplexVector);

// Consecutive units and the buffer for their spectra.
struct UnitRange {
    int64_t first, count;
    ComplexVector* spectra;
};

struct PlaneKernel {
    const Layout& layout;
    const Transform transform;
    float* const moments;  // (plane_count, block_count, moment_count)
    const int thread_count;
    const KernelParams& params = layout.params;

    // If params.needs_reduction(), `units` must consist of complete images.
    void process_units(const TaskScheduler& scheduler, const UnitRange& units) const {
        for_each_unit(scheduler, units, [&](const TaskScheduler& unit_scheduler, const UnitRange& unit_range) {
            transform_forward(unit_scheduler, unit_range);
            if (!params.needs_reduction()) return recombine_and_invert(unit_scheduler, unit_range);
            for_each_segment(unit_scheduler, unit_range, [&](const Segment& segment) {
                if (params.is_backward()) return accumulate_moments<WeightGradSums, grad_chunk_size>(segment);
                save_spectrum(segment);
                accumulate_moments<CosineSums, cosine_chunk_size>(segment);
            });
        });
        if (!params.needs_reduction()) return;
        const int64_t first = units.first * layout.planes_per_unit / params.channels;
        const int64_t count = ceil_div(units.count * layout.planes_per_unit, params.channels);
        scheduler.run_tasks(minimum(count, params.batch_size - first),
                            [&](int64_t image) { finalize_image(first + image); });
        if (params.output)
            for_each_unit(scheduler, units, [&](const TaskScheduler& unit_scheduler, const UnitRange& unit_range) {
                recombine_and_invert(unit_scheduler, unit_range);
            });
    }

  private:
    // One thread runs all stages of a unit while the unit is in its cache. Splitting a plane moves it between caches at
    // every stage, which is faster only if many threads would be idle or the plane is large.
    template <class Function>
    void for_each_unit(const TaskScheduler& scheduler, const UnitRange& units, Function function) const {
        const int64_t idle_thread_count = scheduler.is_parallel ? thread_count - units.count : 0;
        if (layout.block_count > 1 &&
            idle_thread_count * params.height * params.width >= units.count * min_samples_to_split)
            return function(scheduler, units);
        const int64_t step = params.output || scheduler.is_parallel ? layout.unit_size : 0;
        scheduler.run_tasks(units.count, [&](int64_t i) {
            function(TaskScheduler{false}, UnitRange{units.first + i, 1, units.spectra + i * step});
        });
    }

    // Calls function(unit, part index, the unit's spectrum) for each of the `part_count` parts of each unit.
    template <class Function>
    void for_each_part(const TaskScheduler& scheduler, const UnitRange& units, int part_count,
                       Function function) const {
        scheduler.run_tasks(units.count * part_count, [&](int64_t task) {
            const int64_t unit = task / part_count;
            function(units.first + unit, static_cast<int>(task % part_count), units.spectra + unit * layout.unit_size);
        });
    }

    template <class Function>
    void for_each_segment(const TaskScheduler& scheduler, const UnitRange& units, Function function) const {
        for_each_part(scheduler, units, layout.block_count, [&](int64_t unit, int block, ComplexVector* spectrum) {
            layout.for_each_segment(unit, block, spectrum, function);
        });
    }

    void transform_forward(const TaskScheduler& scheduler, const UnitRange& units) const {
        for_each_part(scheduler, units, layout.block_count, [&](int64_t unit, int block, ComplexVector* spectrum) {
            transform.transform_rows_forward(unit, block, spectrum);
        });
        transform_columns<false>(scheduler, units);
    }

    template <bool Inverse>
    void transform_columns(const TaskScheduler& scheduler, const UnitRange& units) const {
        if (layout.tables.column.length == 1) return;
        for_each_part(scheduler, units, layout.strip_count, [&](int64_t unit, int strip, ComplexVector* spectrum) {
            if (!Inverse || !skips_inverse(unit)) transform.transform_columns<Inverse>(unit, strip, spectrum);
        });
    }

    void recombine_and_invert(const TaskScheduler& scheduler, const UnitRange& units) const {
        for_each_segment(scheduler, units, [&](const Segment& segment) {
            if (params.is_backward()) recombine_backward(segment);
            else recombine(segment);
        });
        if (!params.output) return;
        transform_columns<true>(scheduler, units);
        for_each_part(scheduler, units, layout.block_count, [&](int64_t unit, int block, ComplexVector* spectrum) {
            if (!skips_inverse(unit)) transform.transform_rows_inverse(unit, block, spectrum);
            if (params.operation != Operation::align) return;
            layout.for_each_segment(unit, block, spectrum, [&](const Segment& segment) {
                if (passes_gate(segment.plane)) transform.copy_rows(segment);
            });
        });
    }

    bool passes_gate(int64_t plane) const {
        return params.operation == Operation::align &&
               get_image_moments(plane / params.channels)[params.moment_count() - 1] != 0;
    }

    bool skips_inverse(int64_t unit) const { return layout.planes_per_unit == 1 && passes_gate(unit); }

    // The moments of an image's first segment, which `finalize_image` overwrites with the image's totals.
    float* get_image_moments(int64_t image) const {
        return moments + image * params.channels * layout.block_count * params.moment_count();
    }

    PlaneParams get_plane_params(const Segment& segment) const {
        PlaneParams plane(params, segment.plane);
        if (params.needs_reduction()) plane.bind_moments(params, get_image_moments(segment.plane / params.channels));
        return plane;
    }

    void save_spectrum(const Segment& segment) const {
        if (!params.spectrum) return;
        const PlaneParams plane(params, segment.plane);
        layout.for_each_frequency_tile(
            segment, [&](const FrequencyTile& tile, ComplexVector& x) PROMEA_LAMBDA { plane.save_spectrum(tile, x); });
    }

    void recombine(const Segment& segment) const {
        const PlaneParams plane = get_plane_params(segment);
        if (!params.needs_reduction()) save_spectrum(segment);
        if (plane.unchanged) return;
        const auto apply = [&](const FrequencyTile& tile, ComplexVector& x)
                               PROMEA_LAMBDA { x = plane.recombine(tile, x); };
        // The call is duplicated so that the compiler removes the mixing loop from the first branch.
        if (!plane.weights) layout.for_each_frequency_tile(segment, apply);
        else layout.for_each_frequency_tile(segment, apply);
    }

    void recombine_backward(const Segment& segment) const {
        const PlaneParams plane = get_plane_params(segment);
        if (plane.amplitude_grad && !params.needs_reduction())
            layout.for_each_frequency_tile(segment, [&](const FrequencyTile& tile, ComplexVector& g)
                                                        PROMEA_LAMBDA {
                plane.compute_amplitude_grad(tile, g);
            });
        if (params.output)
            layout.for_each_frequency_tile(segment, [&](const FrequencyTile& tile, ComplexVector& g)
                                                        PROMEA_LAMBDA {
                g = plane.compute_spectrum_grad(tile, g);
            });
    }

    template <template <class, int> class Sums, int ChunkSize>
    void accumulate_moments(const Segment& segment) const {
        const PlaneParams plane(params, segment.plane);
        float* const destination =
            moments +
            (segment.plane * layout.block_count + segment.first / layout.rows_per_block) * params.moment_count();
        for (int first = 0; first < params.style_count; first += ChunkSize) {
            Sums<FrequencyTile, ChunkSize> sums;
            layout.for_each_frequency_tile(
                segment, [&](const FrequencyTile& tile, ComplexVector& x)
                             PROMEA_LAMBDA { sums.add(plane, first, tile, x); });
            sums.emit_moments(first, params.style_count,
                              [&](int index, Vector sum) PROMEA_LAMBDA { destination[index] = reduce_lanes(sum); });
        }
    }

    void finalize_image(int64_t image) const {
        const int64_t count = params.moment_count(), segment_count = int64_t{params.channels} * layout.block_count;
        float* const image_moments = get_image_moments(image);
        for (int index = 0; segment_count > 1 && index < params.reduced_moment_count(); ++index) {
            double total = 0;
            for (int64_t segment = 0; segment < segment_count; ++segment)
                total += image_moments[segment * count + index];
            image_moments[index] = static_cast<float>(total);
        }
        finalize_moments(params, image, image_moments, true);
    }
};

// Partitions the workspace into vector-aligned arrays with the given numbers of floats.
template <class... Size>
std::array<float*, sizeof...(Size)> allocate_arrays(Size... sizes) {
    const auto pad_size = [](size_t size) { return ceil_div(size, max_lane_count) * max_lane_count; };
    auto* next = reinterpret_cast<float*>(get_workspace((pad_size(sizes) + ...) * sizeof(float)));
    return {std::exchange(next, next + pad_size(sizes))...};
}

size_t get_coefficient_count(const KernelParams& params) {
    return params.bank_grad && params.operation == Operation::align_backward
               ? 3 * params.batch_size * params.style_count
               : 0;
}

void run_planes(KernelParams& params, const Layout& layout, int thread_count) {
    // A group is the data that must be resident at once: one unit, or the units of complete images.
    const int64_t unit_count = ceil_div(params.plane_count(), layout.planes_per_unit);
    const int64_t units_per_group = params.needs_reduction() ? params.channels : 1,
                  group_count = ceil_div(unit_count, units_per_group);
    const size_t scratch_size = Transform::get_scratch_size(layout) + buffer_padding;
    const size_t group_size = units_per_group * layout.unit_size + buffer_padding;
    const size_t point_count = thread_count * scratch_size + minimum<int64_t>(thread_count, group_count) * group_size;
    const size_t moment_count =
        params.needs_reduction() ? params.plane_count() * layout.block_count * params.moment_count() : 0;
    // The bank gradient is a weighted sum of each image's amplitude gradient, and in align also of its magnitudes.
    const int64_t length = params.channels * params.frequency_count();
    const int64_t row_count = !params.bank_grad               ? 0
                              : get_coefficient_count(params) ? 2 * params.batch_size
                                                              : params.batch_size;
    const auto arrays =
        allocate_arrays(point_count * 2 * lane_count, moment_count, row_count * length, get_coefficient_count(params));
    ComplexVector* const scratch = reinterpret_cast<ComplexVector*>(arrays[0]);
    ComplexVector* const spectra = scratch + thread_count * scratch_size;
    float *const moments = arrays[1], *const rows = arrays[2];
    if (row_count) params.amplitude_grad = rows;
    if (get_coefficient_count(params)) {
        params.weighted_magnitudes = rows + params.batch_size * length;
        params.coefficients = arrays[3];
    }

    // Each thread processes an equal number of groups alone; all threads share the remainder.
    const int64_t private_group_count = group_count - group_count % thread_count,
                  first_shared_unit = private_group_count * units_per_group;
    parallel_region(thread_count, [&](int thread) {
        const PlaneKernel kernel{layout, Transform(layout, scratch + thread * scratch_size), moments, thread_count};
        parallel_for(private_group_count, [&](int64_t group) {
            const int64_t first = group * units_per_group;
            kernel.process_units(TaskScheduler{false},
                                 {first, minimum(units_per_group, unit_count - first), spectra + thread * group_size});
        });
        if (first_shared_unit < unit_count)
            kernel.process_units(TaskScheduler{true}, {first_shared_unit, unit_count - first_shared_unit, spectra});
    });
    if (!row_count) return;
    const float* coefficients = params.coefficients ? params.coefficients : params.weights;
    reduce_rows({coefficients, rows, params.bank_grad, row_count, length, params.style_count}, thread_count);
}

void run_signals(KernelParams& params, const Layout& layout, int thread_count) {
    // Each chunk of units has its own partial sum of the bank gradient. Chunk size and chunk count both grow as the
    // square root of the batch size, which keeps the sums few and accurate and still gives every thread work.
    const int64_t unit_count = ceil_div(params.plane_count(), lane_count),
                  bank_size = params.style_count * params.frequency_count();
    const int units_per_chunk = params.bank_grad ? static_cast<int>(ceil(sqrt(unit_count / 4.0))) : 1;
    const int64_t chunk_count = ceil_div(unit_count, units_per_chunk), sum_count = params.bank_grad ? chunk_count : 0;
    const size_t scratch_size = SignalKernel::get_scratch_size(layout) + buffer_padding;
    const auto arrays = allocate_arrays(thread_count * scratch_size * 2 * lane_count, sum_count * bank_size, sum_count,
                                        get_coefficient_count(params));
    float *const sums = arrays[1], *const ones = arrays[2];
    if (get_coefficient_count(params)) params.coefficients = arrays[3];

    parallel_region(thread_count, [&](int thread) {
        const SignalKernel kernel(layout, reinterpret_cast<ComplexVector*>(arrays[0]) + thread * scratch_size);
        parallel_for(chunk_count, [&](int64_t chunk) {
            float* const sum = sum_count ? sums + chunk * bank_size : nullptr;
            if (sum) memset(sum, 0, bank_size * sizeof(float));
            for (int64_t unit = chunk * units_per_chunk; unit < minimum(unit_count, (chunk + 1) * units_per_chunk);
                 ++unit)
                if (params.is_backward()) kernel.run_backward(unit, sum);
                else kernel.run_forward(unit);
        });
    });
    for (int64_t chunk = 0; chunk < sum_count; ++chunk) ones[chunk] = 1;
    if (sum_count) reduce_rows({ones, sums, params.bank_grad, sum_count, bank_size, 1}, thread_count);
}

}  // namespace

void launch(const KernelParams& launch_params, int thread_count) {
    KernelParams params = launch_params;
    const Layout layout{params, get_tables(params)};
    thread_count = select_thread_count(thread_count, params.plane_count() * params.height * params.width);
    if (SignalKernel::supports_input(params)) run_signals(params, layout, thread_count);
    else run_planes(params, layout, thread_count);
    if (get_coefficient_count(params)) add_bank_norm_grad(layout, thread_count);
}

}  // namespace promea::cpu::PROMEA_ISA
