// What all parts of the mock share: the GPUs, each thread's context, the counters and the fault.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#define API extern "C" __attribute__((visibility("default")))

// The driver and the runtime number their errors alike.
enum Status {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    NOT_SUPPORTED = 801,
};

constexpr int MOST_GPUS = 16, NONE = -1, CUDA_VERSION = 13000;

// Never destroyed: Python and MPI still make calls while the process exits.
template <class T> T& lasting() { return *new T; }

inline auto& mutex = lasting<std::recursive_mutex>();
inline auto& counts = lasting<std::map<std::string, int64_t>>();
inline int fault = OK;

// Only primary contexts exist, so a context is known by its GPU's number.
inline bool has_context[MOST_GPUS];
inline thread_local int current = NONE;

// The cards' numbers in the machine. Like CUDA, the mock reads the variable only once.
inline const std::vector<int>& visible() {
    static auto& cards = *[] {
        auto* found = new std::vector<int>;
        const char* text = getenv("CUDA_VISIBLE_DEVICES") ?: "0";
        for (int card, length; sscanf(text, "%d%n", &card, &length) == 1 && card >= 0;) {
            found->push_back(card);
            text += length + (text[length] == ',');
        }
        found->resize(std::min<size_t>(found->size(), MOST_GPUS));
        return found;
    }();
    return cards;
}

inline int check_gpu(int gpu) {
    if (visible().empty()) return NO_DEVICE;
    return gpu >= 0 && gpu < int(visible().size()) ? OK : INVALID_DEVICE;
}

inline int use_gpu(int gpu) {
    if (int status = check_gpu(gpu)) return status;
    has_context[current = gpu] = true;
    return OK;
}

inline int write_bus_id(char* text, int length, int gpu) {
    if (int status = check_gpu(gpu)) return status;
    snprintf(text, length, "0000:%02x:00.0", visible()[gpu]);
    return OK;
}

// An H100 with one multiprocessor, so that kernels which stride over their grid have to.
inline int read_attribute(int* value, int attribute, int gpu) {
    enum { BLOCK_THREADS = 1, SHARED_BYTES = 8, WARP = 10, MULTIPROCESSORS = 16, MAJOR = 75 };
    switch (attribute) {
        case BLOCK_THREADS: *value = 1024; break;
        case SHARED_BYTES: *value = 48 << 10; break;
        case WARP: *value = 32; break;
        case MULTIPROCESSORS: *value = 1; break;
        case MAJOR: *value = 9; break;
        default: *value = 0;
    }
    return check_gpu(gpu);
}

template <class T, class Value> int answer(T* place, Value value) {
    *place = value;
    return OK;
}

// Each entry point opens with one of these. The driver demands a context; the runtime makes one.
#define LOCKED std::lock_guard guard(mutex)
#define UNLESS_FAULTED \
    LOCKED;            \
    if (fault) return fault
#define DRIVER_CALL \
    UNLESS_FAULTED; \
    if (current == NONE) return INVALID_CONTEXT
#define RUNTIME_CALL \
    UNLESS_FAULTED;  \
    if (int status = current == NONE ? use_gpu(0) : OK) return status
