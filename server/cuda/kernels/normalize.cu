// Normalises rows that fit in one warp's registers, and so reads each once. lines.cu takes the others.

#include "packs.cuh"

// These mirror normalize.rs.
constexpr int PACKS_PER_THREAD = 8;

struct Arguments {
    u64 output, input, scale, bias, rows;
    int packs, centers;
    float epsilon;
};

INLINE float sum_across_warp(float value) {
    FOR(step, 5) value += __shfl_xor_sync(~0u, value, 1 << step);
    return value;
}

#define MINE FOR(own, PACKS_PER_THREAD) if (int at = own * WARP + threadIdx.x % WARP; at < arguments.packs)

template <int DTYPE> INLINE void normalize(const Arguments &arguments) {
    typedef Pack<DTYPE> Four;
    u64 row = (u64(blockIdx.x) * blockDim.x + threadIdx.x) / WARP;
    if (row >= arguments.rows) return;

    Four values[PACKS_PER_THREAD], scale[PACKS_PER_THREAD], bias[PACKS_PER_THREAD] = {};
    MINE {
        values[own] = ((const Four *)arguments.input + row * arguments.packs)[at];
        scale[own] = ((const Four *)arguments.scale)[at];
        if (arguments.bias) bias[own] = ((const Four *)arguments.bias)[at];
    }
    float length = arguments.packs * PACK, sum = 0, squares = 0;
    MINE FOR(i, PACK) sum += values[own][i];
    float mean = arguments.centers ? sum_across_warp(sum) / length : 0;
    MINE FOR(i, PACK) squares += (values[own][i] - mean) * (values[own][i] - mean);
    float factor = 1 / sqrtf(sum_across_warp(squares) / length + arguments.epsilon);
    MINE {
        FOR(i, PACK) values[own].set(i, (values[own][i] - mean) * factor * scale[own][i] + bias[own][i]);
        ((Four *)arguments.output + row * arguments.packs)[at] = values[own];
    }
}

KERNELS(normalize)
