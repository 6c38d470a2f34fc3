// Runs csrc/cuda/block.h on the host. Each GPU thread is a fiber that runs until a barrier blocks it, so a missing
// barrier gives a wrong result in at least one scheduling order.
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "cuda/block.h"

using namespace promea;
using namespace promea::cuda;

namespace {

enum Status { ok, deadlock, divergent_barriers, out_of_bounds, invalid_launch };
enum Order { ascending, descending, shuffled };

constexpr size_t stack_bytes = 1 << 16, guard_bytes = 1 << 18;
constexpr char poison = -1;  // a NaN as a float

struct Barrier {
    int size = 0, arrived_count = 0, generation = 0, line = 0;
};

struct Warp {
    Barrier barrier{warp_size};
    float values[warp_size];
};

struct BlockState {
    Barrier barrier;
    std::vector<Warp> warps;
    std::vector<char> memory;
};

struct Fiber {
    int block, index;
    BlockState* state;
    ucontext_t context;
    const Barrier* awaited_barrier = nullptr;
    int generation = 0;
    bool is_finished = false;
};

struct LaunchState {
    const KernelParams& params;
    const LaunchGeometry& geometry;
    int block_count;
    Barrier grid;
    ucontext_t scheduler;
    Fiber* current;
    Status status = ok;
}* launch;

void wait_at_barrier(Barrier& barrier, int line) {
    Fiber& fiber = *launch->current;
    if (barrier.arrived_count && barrier.line != line) launch->status = divergent_barriers;
    barrier.line = line;
    fiber.awaited_barrier = &barrier;
    fiber.generation = barrier.generation;
    if (++barrier.arrived_count == barrier.size) barrier = {barrier.size, 0, barrier.generation + 1};
    swapcontext(&fiber.context, &launch->scheduler);
}

struct HostThread {
    Fiber* fiber;

    int index() const { return fiber->index; }
    int block_index() const { return fiber->block; }
    int block_count() const { return launch->block_count; }
    char* get_shared_memory() const { return fiber->state->memory.data() + guard_bytes; }
    void sync_block(int line = __builtin_LINE()) const { wait_at_barrier(fiber->state->barrier, line); }
    void sync_grid() const { wait_at_barrier(launch->grid, 0); }

    float reduce_warp(float value) const {
        Warp& warp = fiber->state->warps[index() / warp_size];
        warp.values[index() % warp_size] = value;
        wait_at_barrier(warp.barrier, 0);
        value = std::accumulate(warp.values, warp.values + warp_size, 0.0f);
        wait_at_barrier(warp.barrier, 1);
        return value;
    }

    Complex<float> compute_root_of_unity(int power, int order) const {
        const double angle = M_PI * get_angle_over_pi(power, order);
        return {static_cast<float>(std::cos(angle)), static_cast<float>(std::sin(angle))};
    }
};

void run_fiber() {
    Fiber* const fiber = launch->current;
    Block<HostThread>{{launch->params, launch->geometry, {fiber}}}.run();
    fiber->is_finished = true;
}

bool are_guards_intact(const std::vector<char>& memory) {
    static const std::vector<char> expected_guard(guard_bytes, poison);
    return std::equal(expected_guard.begin(), expected_guard.end(), memory.begin()) &&
           std::equal(expected_guard.begin(), expected_guard.end(), memory.end() - guard_bytes);
}

void run_concurrent_blocks(int first_block, int concurrent_block_count, Order order) {
    const int thread_count = launch->geometry.thread_count();
    std::vector<BlockState> states(concurrent_block_count,
                                   {{thread_count},
                                    std::vector<Warp>(thread_count / warp_size),
                                    std::vector<char>(launch->geometry.shared_bytes + 2 * guard_bytes, poison)});
    std::vector<Fiber> fibers(concurrent_block_count * thread_count);
    std::vector<int> schedule(fibers.size());
    std::iota(schedule.begin(), schedule.end(), 0);
    if (order == descending) std::reverse(schedule.begin(), schedule.end());
    if (order == shuffled) std::shuffle(schedule.begin(), schedule.end(), std::mt19937(0));

    static std::vector<std::unique_ptr<char[]>> stacks;
    while (stacks.size() < fibers.size()) stacks.emplace_back(new char[stack_bytes]);
    for (const int i : schedule) {
        Fiber& fiber = fibers[i] = {first_block + i / thread_count, i % thread_count, &states[i / thread_count]};
        getcontext(&fiber.context);
        fiber.context.uc_stack = {.ss_sp = stacks[i].get(), .ss_size = stack_bytes};
        fiber.context.uc_link = &launch->scheduler;
        makecontext(&fiber.context, run_fiber, 0);
    }

    // After a barrier releases, the first runnable fiber is resumed, so some fibers run far ahead of the others.
    for (size_t schedule_index = 0; schedule_index < schedule.size();) {
        Fiber& fiber = fibers[schedule[schedule_index++]];
        if (fiber.is_finished || (fiber.awaited_barrier && fiber.awaited_barrier->generation == fiber.generation))
            continue;
        launch->current = &fiber;
        swapcontext(&launch->scheduler, &fiber.context);
        if (!fiber.is_finished && fiber.awaited_barrier->generation != fiber.generation) schedule_index = 0;
    }
    if (!std::all_of(fibers.begin(), fibers.end(), [](const Fiber& fiber) { return fiber.is_finished; }))
        launch->status = deadlock;
    for (const BlockState& state : states)
        if (!are_guards_intact(state.memory)) launch->status = out_of_bounds;
}

}  // namespace

// Returns the shared memory and thread count of a block, or false if the shape is not supported.
extern "C" bool get_block_resources(const KernelParams* params, int max_shared_bytes, int* shared_bytes,
                                    int* thread_count) {
    LaunchGeometry geometry;
    if (!make_geometry(*params, max_shared_bytes, geometry)) return false;
    *shared_bytes = geometry.shared_bytes;
    *thread_count = geometry.thread_count();
    return true;
}

extern "C" int emulate_launch(const KernelParams* params, int max_shared_bytes, int resident_block_count, int order) {
    LaunchGeometry geometry;
    if (!make_geometry(*params, max_shared_bytes, geometry)) return invalid_launch;
    const int block_count = compute_block_count(*params, geometry, resident_block_count);
    if (!block_count || geometry.thread_count() > max_threads || geometry.group_size % warp_size) return invalid_launch;
    // Only a cooperative launch has all blocks resident; in any other launch, a grid barrier deadlocks.
    const int concurrent_block_count = params->needs_reduction() ? block_count : 1;
    LaunchState state{*params, geometry, block_count, {block_count * geometry.thread_count()}};
    launch = &state;
    for (int block = 0; block < block_count; block += concurrent_block_count)
        run_concurrent_blocks(block, concurrent_block_count, static_cast<Order>(order));
    return state.status;
}
