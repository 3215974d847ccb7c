// What the mock driver and the kernels that were compiled for it know of each other.
#pragma once

struct uint3 {
    unsigned x, y, z;
};

#pragma GCC visibility push(default)
extern "C" {
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
}
#pragma GCC visibility pop

struct KernelParameter {
    unsigned size;
    bool is_pointer;
};

// A module exports one for each kernel, as `entry_NAME`.
struct KernelEntry {
    const char* name;
    void (*run_thread)(void** arguments);
    unsigned count;
    KernelParameter parameters[64];
};
