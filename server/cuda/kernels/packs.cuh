// Four neighbouring floats of a type that is known at compile time, moved as one.

#include "elements.cuh"

constexpr int PACK = 4;
constexpr int WARP = 32;

template <int DTYPE> struct alignas(8) Pack {
    // In pairs, so that a pack takes two registers.
    unsigned pairs[PACK / 2];

    INLINE float operator[](int i) const {
        unsigned short bits = pairs[i / 2] >> i % 2 * 16;
        return DTYPE == F16 ? from_f16(bits) : from_bf16(bits);
    }

    INLINE void set(int i, float value) {
        pairs[i / 2] = __byte_perm(pairs[i / 2], DTYPE == F16 ? to_f16(value) : to_bf16(value), i % 2 ? 0x5410 : 0x3254);
    }
};

template <> struct alignas(16) Pack<F32> {
    float values[PACK];

    INLINE float operator[](int i) const { return values[i]; }
    INLINE void set(int i, float value) { values[i] = value; }
};

#define FOR(NAME, END) _Pragma("unroll") for (int NAME = 0; NAME < (END); NAME++)

// One kernel for each type, named NAME_f32 and so on.
#define KERNELS(NAME)                                                                            \
    extern "C" __global__ void NAME##_f32(const Arguments arguments) { NAME<F32>(arguments); }   \
    extern "C" __global__ void NAME##_f16(const Arguments arguments) { NAME<F16>(arguments); }   \
    extern "C" __global__ void NAME##_bf16(const Arguments arguments) { NAME<BF16>(arguments); }
