// GELU on a dense tensor, with the bits that map.cu gives. cuBLASLt has only the tanh form.

#include "packs.cuh"

// Mirrors gelu.rs.
struct Arguments {
    u64 output, input, packs;
};

template <int DTYPE> INLINE void gelu(const Arguments &arguments) {
    u64 threads = u64(gridDim.x) * blockDim.x;
#pragma unroll 1
    for (u64 at = u64(blockIdx.x) * blockDim.x + threadIdx.x; at < arguments.packs; at += threads) {
        Pack<DTYPE> pack = ((const Pack<DTYPE> *)arguments.input)[at];
        FOR(i, PACK) pack.set(i, 0.5f * pack[i] * (1 + erff(pack[i] * 0.70710678118654752f)));
        ((Pack<DTYPE> *)arguments.output)[at] = pack;
    }
}

KERNELS(gelu)
