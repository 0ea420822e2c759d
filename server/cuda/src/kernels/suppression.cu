// Non-maximum suppression. A block takes one class of one image at a time, and each of its threads keeps a list of the
// boxes that are still in the running. A round keeps the best of all lists, and strikes out the boxes that overlap it.

struct Arguments {
    const float4 *corners;
    const float *scores;
    const float *overlap;
    i64 *output;
    u64 *lists;
    u64 lines, classes, boxes, most;
};

// A better score gives a larger key, and so does an earlier box. No key is 0.
INLINE u64 key_of(float score, unsigned box) {
    unsigned bits = __float_as_uint(score == 0 ? 0.0f : score);
    return u64(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~box;
}

// The products are rounded by themselves, so that a box at the threshold fares as it does on the CPU.
INLINE float area(float4 box) { return __fmul_rn(box.z - box.x, box.w - box.y); }

INLINE float overlap(float4 one, float4 other) {
    float height = fmaxf(fminf(one.z, other.z) - fmaxf(one.x, other.x), 0);
    float width = fmaxf(fminf(one.w, other.w) - fmaxf(one.y, other.y), 0);
    float intersection = __fmul_rn(height, width);
    return intersection / (area(one) + area(other) - intersection);
}

INLINE u64 best_of_block(u64 key) {
    __shared__ u64 of_warps[THREADS / WARP];
    FOR(step, 5) key = max(key, __shfl_xor_sync(~0u, key, 1 << step));
    __syncthreads();
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = key;
    __syncthreads();
    FOR(warp, THREADS / WARP) key = max(key, of_warps[warp]);
    return key;
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const Arguments arguments) {
    u64 *list = arguments.lists + blockIdx.x * arguments.boxes + threadIdx.x;
    float limit = *arguments.overlap;
    for (u64 line = blockIdx.x; line < arguments.lines; line += gridDim.x) {
        const float4 *corners = arguments.corners + line / arguments.classes * arguments.boxes;
        i64 *output = arguments.output + line * arguments.most;
        u64 length = 0;
        u64 own_best = 0;
        for (u64 box = threadIdx.x; box < arguments.boxes; box += THREADS) {
            float score = arguments.scores[line * arguments.boxes + box];
            if (score != score) continue;
            list[length++ * THREADS] = key_of(score, box);
            own_best = max(own_best, key_of(score, box));
        }

        u64 kept = 0;
        for (; kept < arguments.most; kept++) {
            u64 best = best_of_block(own_best);
            if (best == 0) break;
            if (threadIdx.x == 0) output[kept] = ~unsigned(best);
            float4 winner = corners[~unsigned(best)];
            u64 left = 0;
            own_best = 0;
            for (u64 entry = 0; entry < length; entry++) {
                u64 key = list[entry * THREADS];
                if (key == best || overlap(winner, corners[~unsigned(key)]) > limit) continue;
                list[left++ * THREADS] = key;
                own_best = max(own_best, key);
            }
            length = left;
        }
        for (u64 rest = kept + threadIdx.x; rest < arguments.most; rest += THREADS) output[rest] = -1;
    }
}
