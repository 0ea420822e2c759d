// Elements of any type, to and from the type in which a kernel computes: float, double or i64.
// Nothing of the toolkit is included, so NVRTC alone compiles the kernels.

typedef unsigned long long u64;
typedef long long i64;

#define INLINE __device__ __forceinline__
// For rare or long code, which would otherwise be repeated in every lane of every kernel.
#define OUTLINED static __device__ __noinline__

// Mirrors `DType`.
enum DType { F64, F32, F16, BF16, F8E4M3, F8E5M2, I8, I32, I64, Bool };

template <typename Wide> constexpr bool IS_FLOAT = Wide(0.5) != 0;

INLINE int size_of(int dtype) { return 0x1841112248ULL >> 4 * dtype & 15; }

INLINE float from_f16(unsigned short bits) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
    return wide;
}

INLINE unsigned short to_f16(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

INLINE float from_bf16(unsigned bits) { return __uint_as_float(bits << 16); }

// By hand, since the instruction needs sm_80.
INLINE unsigned to_bf16(float x) {
    unsigned bits = __float_as_uint(x);
    return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

INLINE float from_e4m3(unsigned bits) {
    return (bits & 0x7F) == 0x7F ? from_f16(0x7E00) : 256 * from_f16((bits & 0x80) << 8 | (bits & 0x7F) << 7);
}

INLINE unsigned to_fp8(float x, int fraction_bits, int bias, float largest) {
    float magnitude = fminf(fabsf(x), largest);
    int exponent = max(int(__float_as_uint(magnitude) >> 23) - 127, 1 - bias);
    int steps = __float2int_rn(magnitude * __int_as_float((127 + fraction_bits - exponent) << 23));
    return x != x ? 0x7F : (__float_as_uint(x) >> 31 << 7) + ((exponent + bias - 1) << fraction_bits) + steps;
}

// Narrows so that a second rounding gives what a single one would.
INLINE float round_to_odd(double x) {
    float truncated = __double2float_rz(x);
    return __uint_as_float(__float_as_uint(truncated) | (truncated != x));
}

INLINE i64 decode_integer(u64 bits, int dtype) {
    return dtype == I64 ? i64(bits) : dtype == I32 ? int(bits) : dtype == I8 ? (signed char)bits : bits != 0;
}

OUTLINED double decode_rare(u64 bits, int dtype) {
    if (dtype == F8E4M3) return from_e4m3(bits);
    return dtype == F8E5M2 ? double(from_f16(bits << 8)) : double(decode_integer(bits, dtype));
}

OUTLINED u64 encode_rare(double x, int dtype) {
    float narrow = round_to_odd(x);
    double number = x == x ? x : 0;
    switch (dtype) {
    case F16: return to_f16(narrow);
    case BF16: return to_bf16(narrow);
    case F8E4M3: return to_fp8(narrow, 3, 7, 448);
    case F8E5M2: return to_fp8(narrow, 2, 15, 57344);
    case I8: return min(max(__double2int_rz(number), -128), 127) & 0xFF;
    case I32: return unsigned(__double2int_rz(number));
    default: return __double2ll_rz(number);
    }
}

#define EACH(STATEMENT) { _Pragma("unroll") for (int i = 0; i < N; i++) { STATEMENT; } }

template <typename Wide, int N> INLINE void decode(Wide (&values)[N], const u64 (&bits)[N], int dtype) {
    if constexpr (!IS_FLOAT<Wide>) EACH(values[i] = decode_integer(bits[i], dtype))
    else if (dtype == F32) EACH(values[i] = __uint_as_float(bits[i]))
    else if (dtype == F16) EACH(values[i] = from_f16(bits[i]))
    else if (dtype == BF16) EACH(values[i] = from_bf16(bits[i]))
    else if (dtype == F64) EACH(values[i] = __longlong_as_double(bits[i]))
    else if (dtype == Bool) EACH(values[i] = bits[i] != 0)
    else EACH(values[i] = decode_rare(bits[i], dtype))
}

template <typename Wide, int N> INLINE void encode(u64 (&bits)[N], const Wide (&values)[N], int dtype) {
    constexpr bool is_single = sizeof(Wide) == 4;
    if (dtype == F32) EACH(bits[i] = __float_as_uint(float(values[i])))
    else if (is_single && dtype == F16) EACH(bits[i] = to_f16(values[i]))
    else if (is_single && dtype == BF16) EACH(bits[i] = to_bf16(values[i]))
    else if (dtype == F64) EACH(bits[i] = __double_as_longlong(double(values[i])))
    else if (dtype == Bool) EACH(bits[i] = values[i] != 0)
    else if (!IS_FLOAT<Wide> && dtype >= I8) EACH(bits[i] = i64(values[i]))
    else EACH(bits[i] = encode_rare(double(values[i]), dtype))
}

// Runs STATEMENT with T as the unsigned type of that size.
#define BY_SIZE(SIZE, STATEMENT)                                  \
    if (SIZE == 4) { typedef unsigned T; STATEMENT; }             \
    else if (SIZE == 2) { typedef unsigned short T; STATEMENT; }  \
    else if (SIZE == 8) { typedef u64 T; STATEMENT; }             \
    else { typedef unsigned char T; STATEMENT; }
