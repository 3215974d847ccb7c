// Runs a kernel on the host, one block at a time. Where a block has barriers, its threads are
// coroutines, and each runs to the barrier in turn.
#pragma once

#include <ucontext.h>

#include "../include/mock_kernel.h"
#include "streams.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace grid {

constexpr unsigned MOST_THREADS = 1024, MOST_ARGUMENT_BYTES = 4096;

// Jumps switch between threads, since every swapcontext costs a system call.
using Jump = void* [5];
inline Jump scheduler, threads[MOST_THREADS];
// An odd number of cache lines each, or their tops would all compete for the same ones.
alignas(64) inline char stacks[MOST_THREADS][517 * 64];
inline bool has_met_barrier, is_direct, exists[MOST_THREADS], is_finished[MOST_THREADS];
inline unsigned running;
inline const KernelEntry* kernel;
inline void** arguments;

inline uint64_t volume(uint3 sides) { return uint64_t(sides.x) * sides.y * sides.z; }

inline uint3 place(unsigned index, uint3 sides) {
    if (index < sides.x) return {index, 0, 0};
    return {index % sides.x, index / sides.x % sides.y, index / sides.x / sides.y};
}

[[noreturn]] inline void diverged() {
    fprintf(stderr, "not all threads of %s met its barrier\n", kernel->name);
    abort();
}

[[gnu::noinline]] inline void jump(Jump to) { __builtin_longjmp(to, 1); }

inline void pause() {
    if (!__builtin_setjmp(threads[running])) jump(scheduler);
}

inline void coroutine() {
    for (;;) {
        kernel->run_thread(arguments);
        is_finished[running] = true;
        pause();
    }
}

inline void resume(unsigned thread) {
    threadIdx = place(running = thread, blockDim);
    is_finished[thread] = false;
    if (__builtin_setjmp(scheduler)) return;
    if (exists[thread]) jump(threads[thread]);
    exists[thread] = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[thread];
    context.uc_stack.ss_size = sizeof stacks[thread];
    makecontext(&context, coroutine, 0);
    setcontext(&context);
}

inline void run_block(unsigned count) {
    has_met_barrier = is_direct = false;
    resume(0);
    is_direct = !has_met_barrier;
    for (unsigned thread = 1; thread < count; ++thread) {
        threadIdx = place(thread, blockDim);
        is_direct ? kernel->run_thread(arguments) : resume(thread);
    }
    while (!is_finished[0])
        for (unsigned thread = 0; thread < count; ++thread)
            is_finished[thread] ? diverged() : resume(thread);
}

// The arguments are copied now, as a launch does.
inline int launch(const KernelEntry* entry, uint3 blocks, uint3 block, Stream* stream,
                  void** given) {
    struct alignas(16) Slot {
        char bytes[16];
    };
    if (!volume(blocks) || volume(blocks) >> 31) return INVALID_VALUE;
    if (!volume(block) || volume(block) > MOST_THREADS) return INVALID_VALUE;
    std::vector<std::vector<Slot>> values;
    unsigned bytes = 0;
    bool is_legal = true;
    for (unsigned i = 0; i < entry->count; ++i) {
        const auto [size, is_pointer] = entry->parameters[i];
        memcpy(values.emplace_back(size / sizeof(Slot) + 1).data(), given[i], size);
        bytes += size;
        const char* pointer = is_pointer ? *static_cast<char**>(given[i]) : nullptr;
        is_legal &= !pointer || region_of(pointer) || region_of(pointer - 1);
    }
    if (bytes > MOST_ARGUMENT_BYTES) return INVALID_VALUE;
    return enqueue_kernel(stream, entry->name, [=, values = std::move(values)]() mutable {
        if (!is_legal) return void(fault = ILLEGAL_ADDRESS);
        std::vector<void*> addresses;
        for (auto& value : values) addresses.push_back(value.data());
        kernel = entry, arguments = addresses.data(), gridDim = blocks, blockDim = block;
        // Backwards, so that nothing comes to rely on the order of blocks.
        for (unsigned index = volume(blocks); index--;) {
            blockIdx = place(index, blocks);
            run_block(volume(block));
        }
    });
}

}  // namespace grid

void __syncthreads() {
    if (grid::is_direct) grid::diverged();
    grid::has_met_barrier = true;
    grid::pause();
}
