// CUDA C++ for the host compiler. What is missing here fails to compile or to link.
#pragma once

#include <assert.h>
#include <math.h>
#include <stddef.h>
#include <string.h>

#include <initializer_list>
#include <type_traits>
#include <utility>

#include "mock_kernel.h"

#define __CUDACC_VER_MAJOR__ 13
#define __CUDA_ARCH__ 900
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)
#define __shared__ __attribute__((aligned(16))) static

template <class To, class From> inline To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline float __int_as_float(int bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline int __float_as_int(float value) { return same_bits<int>(value); }
inline long long __double_as_longlong(double value) { return same_bits<long long>(value); }
inline double __longlong_as_double(long long bits) { return same_bits<double>(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }

template <class A, class B>
using Number = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>,
                                std::common_type<A, B>>;
// A NaN loses against a number.
template <class A, class B> typename Number<A, B>::type min(A a, B b) {
    return b < a || a != a ? b : a;
}
template <class A, class B> typename Number<A, B>::type max(A a, B b) {
    return b > a || a != a ? b : a;
}

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
template <class T> T __ldg(const T* from) { return *from; }
template <class T> void __stwb(T* to, T value) { *to = value; }

// One thread runs at a time.
template <class T> T atomicAdd(T* at, std::common_type_t<T> value) {
    return std::exchange(*at, *at + value);
}
template <class T> T atomicCAS(T* at, std::common_type_t<T> old, std::common_type_t<T> value) {
    return std::exchange(*at, *at == old ? value : *at);
}

template <auto kernel> struct Exported;
template <class... Parameters, void (*kernel)(Parameters...)> struct Exported<kernel> {
    template <size_t... place> static void call(void** values, std::index_sequence<place...>) {
        kernel(*static_cast<Parameters*>(values[place])...);
    }
    static void run(void** values) { call(values, std::index_sequence_for<Parameters...>()); }
    static constexpr KernelEntry entry(const char* name) {
        constexpr unsigned count = sizeof...(Parameters);
        return {name, run, count, {{sizeof(Parameters), std::is_pointer_v<Parameters>}...}};
    }
};

#define EXPORT_KERNEL(name)                                                             \
    extern "C" __attribute__((visibility("default"))) const KernelEntry entry_##name = \
        Exported<name>::entry(#name);
