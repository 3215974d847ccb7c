// As much of CUDA's half as CuPy's float16 needs.
#pragma once

struct __half_raw {
    unsigned short x;
};

struct __half {
    _Float16 value;

    __half() = default;
    __half(__half_raw raw) : value(same_bits<_Float16>(raw.x)) {}
    template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
    __half(T number) : value(number) {}
    operator float() const { return value; }
    operator __half_raw() const { return {same_bits<unsigned short>(value)}; }
};
typedef __half half;

inline unsigned short __half_as_ushort(half value) { return __half_raw(value).x; }
inline half __ushort_as_half(unsigned short bits) { return __half_raw{bits}; }
