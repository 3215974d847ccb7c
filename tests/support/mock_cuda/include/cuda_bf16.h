// As much of CUDA's bfloat16 as CuPy's needs.
#pragma once

struct __nv_bfloat16 {
    unsigned short bits;

    __nv_bfloat16() = default;
    __nv_bfloat16(float value) {
        const unsigned wide = __float_as_uint(value), is_odd = wide >> 16 & 1;
        bits = value != value ? 0x7FFF : (wide + 0x7FFF + is_odd) >> 16;
    }
    operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

inline unsigned short __bfloat16_as_ushort(__nv_bfloat16 value) { return value.bits; }
inline __nv_bfloat16 __ushort_as_bfloat16(unsigned short bits) {
    return same_bits<__nv_bfloat16>(bits);
}
inline bool __hisnan(__nv_bfloat16 value) { return isnan(float(value)); }
inline int __hisinf(__nv_bfloat16 value) { return __builtin_isinf_sign(float(value)); }
