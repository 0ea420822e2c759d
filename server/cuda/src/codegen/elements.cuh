// The element types, and how they are loaded, stored and converted. Nothing of the toolkit is included, so NVRTC alone
// compiles the kernels.

typedef unsigned long long u64;
typedef long long i64;

#define INLINE __device__ __forceinline__
#define FOR(INDEX, COUNT) _Pragma("unroll") for (int INDEX = 0; INDEX < (COUNT); INDEX++)

constexpr int WARP = 32;

template <typename T> constexpr bool IS_FLOAT = false;
template <> constexpr bool IS_FLOAT<float> = true;
template <> constexpr bool IS_FLOAT<double> = true;

template <typename T> constexpr bool IS_SIGNED = T(-1) < T(0);

struct F16 { unsigned short bits; };
struct BF16 { unsigned short bits; };
struct Boolean { unsigned char byte; };

// `hold` turns a stored element into the type that a kernel computes in, and `put` does the reverse.
template <typename T> INLINE T hold(T x) { return x; }
INLINE int hold(signed char x) { return x; }
INLINE int hold(unsigned char x) { return x; }
INLINE int hold(short x) { return x; }
INLINE int hold(unsigned short x) { return x; }
INLINE i64 hold(unsigned x) { return x; }
INLINE bool hold(Boolean x) { return x.byte != 0; }
INLINE float hold(BF16 x) { return __uint_as_float(unsigned(x.bits) << 16); }
INLINE float hold(F16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

template <typename T, typename Held> INLINE void put(T &target, Held x) { target = x; }
INLINE void put(Boolean &target, bool x) { target.byte = x; }
INLINE void put(F16 &target, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(target.bits) : "f"(x)); }
INLINE void put(BF16 &target, float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(target.bits) : "f"(x));
#else
    unsigned bits = __float_as_uint(x);
    target.bits = x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

// These neighbours move in one access.
template <typename T, int N> struct alignas(sizeof(T) * N) Pack { T elements[N]; };

template <int PIECE, typename Held, int N, typename T> INLINE void load(Held (&values)[N], const T *source) {
    FOR(piece, N / PIECE) {
        Pack<T, PIECE> pack = reinterpret_cast<const Pack<T, PIECE> *>(source)[piece];
        FOR(i, PIECE) values[piece * PIECE + i] = hold(pack.elements[i]);
    }
}

template <int PIECE, typename Held, int N, typename T> INLINE void store(T *target, const Held (&values)[N]) {
    FOR(piece, N / PIECE) {
        Pack<T, PIECE> pack;
        FOR(i, PIECE) put(pack.elements[i], values[piece * PIECE + i]);
        reinterpret_cast<Pack<T, PIECE> *>(target)[piece] = pack;
    }
}

// Narrows to f32 so that a second rounding gives what a single one would.
INLINE float round_to_odd(float x) { return x; }
INLINE float round_to_odd(bool x) { return x; }
template <typename T> INLINE float round_to_odd(T x) {
    float truncated = __double2float_rz(double(x));
    return __uint_as_float(__float_as_uint(truncated) | (truncated != double(x)));
}

template <typename Stored, typename T> INLINE float round_to(T x) {
    Stored rounded;
    put(rounded, round_to_odd(x));
    return hold(rounded);
}

INLINE float from_e5m2(int bits) { return hold(F16{(unsigned short)(bits << 8)}); }
INLINE float from_e4m3(int bits) {
    return 256 * hold(F16{(unsigned short)((bits & 0x7F) == 0x7F ? 0x7E00 : (bits & 0x80) << 8 | (bits & 0x7F) << 7)});
}

INLINE int to_fp8(float x, int fraction_bits, int bias, float largest) {
    float magnitude = fminf(fabsf(x), largest);
    int exponent = max(int(__float_as_uint(magnitude) >> 23) - 127, 1 - bias);
    int steps = __float2int_rn(magnitude * __int_as_float((127 + fraction_bits - exponent) << 23));
    return x != x ? 0x7F : (__float_as_uint(x) >> 31 << 7) + ((exponent + bias - 1) << fraction_bits) + steps;
}
template <typename T> INLINE int to_e4m3(T x) { return to_fp8(round_to_odd(x), 3, 7, 448); }
template <typename T> INLINE int to_e5m2(T x) { return to_fp8(round_to_odd(x), 2, 15, 57344); }

// A float is truncated and saturates, and NaN gives 0. An integer wraps around.
template <typename T> INLINE i64 to_i64(T x) { return x; }
INLINE i64 to_i64(float x) { return x == x ? __float2ll_rz(x) : 0; }
INLINE i64 to_i64(double x) { return x == x ? __double2ll_rz(x) : 0; }
template <typename T> INLINE int to_i32(T x) { return x; }
INLINE int to_i32(float x) { return x == x ? __float2int_rz(x) : 0; }
INLINE int to_i32(double x) { return x == x ? __double2int_rz(x) : 0; }
template <typename T> INLINE u64 to_u64(T x) { return x; }
INLINE u64 to_u64(float x) { return x == x ? __float2ull_rz(x) : 0; }
INLINE u64 to_u64(double x) { return x == x ? __double2ull_rz(x) : 0; }
template <typename T> INLINE i64 to_u32(T x) { return IS_FLOAT<T> ? min(to_u64(x), 0xFFFFFFFFull) : unsigned(to_u64(x)); }
template <typename Narrow, int LOWEST, int HIGHEST, typename T> INLINE int to_narrow(T x) {
    return IS_FLOAT<T> ? min(max(to_i32(x), LOWEST), HIGHEST) : Narrow(to_i32(x));
}
template <typename T> INLINE int to_i8(T x) { return to_narrow<signed char, -128, 127>(x); }
template <typename T> INLINE int to_u8(T x) { return to_narrow<unsigned char, 0, 255>(x); }
template <typename T> INLINE int to_i16(T x) { return to_narrow<short, -32768, 32767>(x); }
template <typename T> INLINE int to_u16(T x) { return to_narrow<unsigned short, 0, 65535>(x); }
