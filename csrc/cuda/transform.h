// Real FFTs of the planes in a block's shared memory.
//
// Adjacent threads process adjacent lines, like the lanes of a CPU vector. All threads of the block must call each
// method.
#pragma once

#include "frequency_tile.h"
#include "geometry.h"

namespace promea::cuda {

// `Thread` abstracts the device: index(), block_index(), block_count(), get_shared_memory(), sync_block(), sync_grid(),
// reduce_warp() and compute_root_of_unity(). The tests supply a host implementation.
template <class Thread>
struct Transform {
    const KernelParams& params;
    const LaunchGeometry& geometry;
    Thread thread;

    template <class T>
    PROMEA_INLINE T* get_shared_memory(int offset) const {
        return reinterpret_cast<T*>(thread.get_shared_memory() + offset);
    }

    PROMEA_INLINE int group_index() const { return thread.index() / geometry.group_size; }
    PROMEA_INLINE int group_rank() const { return thread.index() % geometry.group_size; }
    PROMEA_INLINE Complex<float>* group_points() const {
        return get_shared_memory<Complex<float>>(0) + group_index() * params.height * geometry.pitch;
    }

    // The barrier at the end of `load_plane` makes the tables visible to the block.
    PROMEA_INLINE void build_tables() const {
        const int length = geometry.real_fft.length();
        for (int i = thread.index(); i < params.width; i += geometry.thread_count())
            get_shared_memory<Complex<float>>(geometry.row_roots)[i] = thread.compute_root_of_unity(i, params.width);
        for (int i = thread.index(); i <= length; i += geometry.thread_count())
            get_shared_memory<int>(geometry.row_positions)[i] = i < length ? geometry.row_plan.get_position(i) : length;
        for (int i = thread.index(); i < params.height; i += geometry.thread_count()) {
            get_shared_memory<Complex<float>>(geometry.column_roots)[i] =
                thread.compute_root_of_unity(i, params.height);
            get_shared_memory<int>(geometry.column_positions)[i] = geometry.column_plan.get_position(i);
        }
    }

    // Each thread group loads one plane. An out-of-bounds plane is filled with zeros.
    PROMEA_INLINE void load_plane(int64_t plane) const {
        const bool is_valid_plane = plane < params.plane_count(), is_packed = geometry.real_fft.is_packed();
        dispatch_dtype(params.dtype, [&]<class Scalar>() PROMEA_LAMBDA {
            const Scalar* source =
                static_cast<const Scalar*>(params.input) + (is_valid_plane ? params.get_input_offset(plane) : 0);
            for_each_point<8>(
                [&](int row, int column, Complex<float>&) PROMEA_LAMBDA {
                    const Scalar* element = source + row * params.strides[2] + column * params.strides[3];
                    return Complex<float>{is_valid_plane ? to_float(element[0]) : 0,
                                          is_valid_plane && is_packed ? to_float(element[params.strides[3]]) : 0};
                },
                [&](int, int, Complex<float>& point, Complex<float> value) PROMEA_LAMBDA { point = value; });
        });
        thread.sync_block();
    }

    // Each thread group stores one plane, copied from the input if `unchanged`. A thread accesses the same points as in
    // `load_plane`, so the next plane needs no barrier.
    PROMEA_INLINE void store_plane(int64_t plane, bool unchanged) const {
        const bool is_packed = geometry.real_fft.is_packed();
        dispatch_dtype(params.dtype, [&]<class Scalar>() PROMEA_LAMBDA {
            const Scalar* source = static_cast<const Scalar*>(params.input) + params.get_input_offset(plane);
            Scalar* destination = static_cast<Scalar*>(params.output) + plane * params.height * params.width;
            for_each_point<4>(
                [&](int row, int column, Complex<float>& point) PROMEA_LAMBDA {
                    if (!unchanged) return point;
                    const Scalar* element = source + row * params.strides[2] + column * params.strides[3];
                    return Complex<float>{to_float(element[0]), is_packed ? to_float(element[params.strides[3]]) : 0};
                },
                [&](int row, int column, Complex<float>&, Complex<float> value)
                    PROMEA_LAMBDA {
                    store_scalars(destination + row * params.width + column, value, is_packed);
                });
        });
    }

    template <bool Inverse>
    PROMEA_INLINE void transform_plane() const {
        // One loop for both axes, so that the butterflies are compiled once.
        PROMEA_NO_UNROLL
        for (int step = 0; step < 2; ++step) {
            if (step == 1) convert_rows<Inverse>();
            run_passes<Inverse>((step == 0) == Inverse);
        }
    }

    // Calls function(tile, points) on the group's plane, and stores the points if `WriteBack`. Has no barrier.
    template <bool WriteBack, class Function>
    PROMEA_INLINE void for_each_frequency_tile(Function function) const {
        const FastDivisor column_count(params.column_count());
        const int end = params.height * column_count.value;
        const float inverse_height = 1.0f / params.height, inverse_width = 1.0f / params.width;
        const int *row_positions = get_shared_memory<int>(geometry.row_positions),
                  *column_positions = get_shared_memory<int>(geometry.column_positions);
        Complex<float>* const points = group_points();
        for (int first = group_rank(); first < end; first += pack_size * geometry.group_size) {
            FrequencyTile tile{first, geometry.group_size, end};
            int offsets[pack_size];
            static_for<pack_size>([&]<int i>() PROMEA_LAMBDA {
                const int index = minimum(tile.get_index(i), end - 1);
                const int row = column_count.divide(index), column = index - row * column_count.value;
                offsets[i] = column_positions[row] * geometry.pitch + row_positions[column];
                tile.squared_radii.lane[i] = get_squared_frequency(row, params.height, inverse_height) +
                                             get_squared_frequency(column, params.width, inverse_width);
                tile.multiplicities.lane[i] = get_column_multiplicity(column, params.width);
            });
            const auto get_offset = [&](int i) PROMEA_LAMBDA { return offsets[i]; };
            Complex<Pack> value = tile.gather(points, get_offset);
            function(tile, value);
            if (WriteBack) tile.scatter(points, get_offset, value);
        }
    }

  private:
    template <class Scalar>
    static PROMEA_INLINE void store_scalars(Scalar* destination, Complex<float> value, bool store_pair) {
        struct alignas(2 * sizeof(Scalar)) Pair {
            Scalar first, second;
        } pair;
        from_float(value.re, pair.first);
        from_float(value.im, pair.second);
        if (store_pair) *reinterpret_cast<Pair*>(destination) = pair;
        else *destination = pair.first;
    }

    // Iterates over the group's plane with the row and column of each point's first sample: `UnrollCount` calls of
    // load(row, column, point), so that their loads overlap, then store(row, column, point, value) for each.
    template <int UnrollCount, class Load, class Store>
    PROMEA_INLINE void for_each_point(Load load, Store store) const {
        const FastDivisor length(geometry.real_fft.length());
        const int end = params.height * length.value, samples_per_point = geometry.real_fft.is_packed() ? 2 : 1;
        Complex<float>* const points = group_points();
        for (int first = group_rank(); first < end; first += UnrollCount * geometry.group_size) {
            const auto visit = [&](int i, auto action) PROMEA_LAMBDA {
                const int index = first + i * geometry.group_size;
                const int row = length.divide(index), n = index - row * length.value;
                if (index < end) action(row, samples_per_point * n, points[row * geometry.pitch + n]);
            };
            Complex<float> values[UnrollCount] = {};
            static_for<UnrollCount>([&]<int i>() PROMEA_LAMBDA {
                visit(i, [&](int row, int column, Complex<float>& point) { values[i] = load(row, column, point); });
            });
            static_for<UnrollCount>([&]<int i>() PROMEA_LAMBDA {
                visit(i, [&](int row, int column, Complex<float>& point) { store(row, column, point, values[i]); });
            });
        }
    }

    template <bool Inverse>
    PROMEA_INLINE void convert_rows() const {
        const FastDivisor row_count(geometry.planes_per_block * params.height);
        const int* positions = get_shared_memory<int>(geometry.row_positions);
        const Complex<float>* roots = get_shared_memory<Complex<float>>(geometry.row_roots);
        for (int task = thread.index(); task < row_count.value * geometry.real_fft.pair_count();
             task += geometry.thread_count()) {
            const int k = row_count.divide(task);
            Complex<float>* line = get_shared_memory<Complex<float>>(0) + (task - k * row_count.value) * geometry.pitch;
            if constexpr (Inverse) geometry.real_fft.pack_spectrum(line, k, positions, roots);
            else geometry.real_fft.unpack_spectrum(line, k, positions, roots);
        }
        thread.sync_block();
    }

    template <bool Inverse>
    PROMEA_INLINE void run_passes(bool along_columns) const {
        const FftPlan& plan = along_columns ? geometry.column_plan : geometry.row_plan;
        const FastDivisor line_count(along_columns ? params.column_count() : geometry.planes_per_block * params.height);
        const int point_step = along_columns ? geometry.pitch : 1, order = along_columns ? params.height : params.width;
        const Complex<float>* roots =
            get_shared_memory<Complex<float>>(along_columns ? geometry.column_roots : geometry.row_roots);
        // An odd-width row occupies a full line, and its half spectrum is scattered over that line.
        const int* column_offsets =
            along_columns && !geometry.real_fft.is_packed() ? get_shared_memory<int>(geometry.row_positions) : nullptr;
        for_each_pass<Inverse>(plan, [&]<int R>(int span) PROMEA_LAMBDA {
            const FastDivisor stride(span / R);
            const int task_count = line_count.value * (plan.length / R), root_stride = order / span;
            for (int task = thread.index(); task < task_count; task += geometry.thread_count()) {
                const int index = line_count.divide(task), line = task - index * line_count.value;
                const int block = stride.divide(index), j = index - block * stride.value;
                const int start = column_offsets ? column_offsets[line] : along_columns ? line : line * geometry.pitch;
                Complex<float>* points = get_shared_memory<Complex<float>>(0) + start + (block * span + j) * point_step;
                apply_butterfly<R, Inverse>(points, stride.value * point_step, roots, j * root_stride, j != 0);
            }
            thread.sync_block();
        });
    }
};

}  // namespace promea::cuda
