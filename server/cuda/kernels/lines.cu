// Reductions, scans and normalisations. A team of threads takes each line: one thread, a warp or a block.

#include "elements.cuh"

constexpr int WARP = 32;
constexpr int MAX_TEAM = 1024;

// These mirror lines.rs.
enum Kind { SUM, MEAN, MAX, ARG_MAX, CUM_SUM, SOFTMAX, NORMALIZE };

struct Arguments {
    u64 output, input, scale, bias;
    u64 lines, length, inner;
    u64 causal_queries;
    double epsilon;
    int kind, dtype, team;
    int takes_last, exclusive, reverse, zeroes_masked, centers;
};

template <typename Wide> INLINE Wide load(u64 address, u64 index, int dtype) {
    u64 bits[1];
    Wide value[1];
    BY_SIZE(size_of(dtype), bits[0] = ((const T *)address)[index])
    decode(value, bits, dtype);
    return value[0];
}

template <typename Wide> INLINE void store(u64 address, u64 index, int dtype, Wide wide) {
    u64 bits[1];
    Wide value[1] = {wide};
    encode(bits, value, dtype);
    BY_SIZE(size_of(dtype), ((T *)address)[index] = bits[0])
}

template <typename Wide> INLINE Wide add(Wide x, Wide y) {
    if constexpr (IS_FLOAT<Wide>) return x + y;
    else return u64(x) + y;
}

// As in NumPy, NaN is larger than any number.
template <typename Wide> INLINE Wide combine(bool sums, Wide x, Wide y) { return sums ? add(x, y) : x > y || x != x ? x : y; }

template <typename Wide> INLINE Wide lowest() {
    if constexpr (IS_FLOAT<Wide>) return __uint_as_float(0xFF800000);
    else return i64(1ULL << 63);
}

// A slot for each thread of the block.
template <typename Wide> INLINE Wide *exchange() {
    __shared__ u64 slots[MAX_TEAM];
    return reinterpret_cast<Wide *>(slots);
}

INLINE void meet(int team) {
    if (team > WARP) __syncthreads();
    else if (team > 1) __syncwarp();
}

// The sum or the maximum over the team, for each of its threads.
template <typename Wide> OUTLINED Wide across(int team, bool sums, Wide value) {
    if (team == 1) return value;
    for (int distance = WARP / 2; distance > 0; distance /= 2) value = combine(sums, value, __shfl_xor_sync(~0u, value, distance));
    if (team == WARP) return value;
    __syncthreads();
    if (threadIdx.x % WARP == 0) exchange<Wide>()[threadIdx.x / WARP] = value;
    __syncthreads();
    value = exchange<Wide>()[0];
#pragma unroll 1
    for (int warp = 1; warp < team / WARP; warp++) value = combine(sums, value, exchange<Wide>()[warp]);
    return value;
}

template <typename Wide> struct Line {
    const Arguments &arguments;
    u64 number, start;
    int member;

    INLINE Wide operator[](u64 along) const { return load<Wide>(arguments.input, start + along * arguments.inner, arguments.dtype); }
    INLINE void set(u64 along, Wide value) const { store(arguments.output, start + along * arguments.inner, arguments.dtype, value); }
};

#define MINE(END) _Pragma("unroll 1") for (u64 along = line.member; along < (END); along += arguments.team)

// Each thread sums a stretch of its own, and then starts again from the total of the stretches before it.
template <typename Wide> INLINE void scan(const Arguments &arguments, const Line<Wide> &line) {
    u64 stretch = (arguments.length + arguments.team - 1) / arguments.team;
    u64 begin = stretch * line.member, end = min(begin + stretch, arguments.length);
    Wide sum = 0;
#pragma unroll 1
    for (int writes = arguments.team == 1; writes < 2; writes++) {
#pragma unroll 1
        for (u64 count = begin; count < end; count++) {
            u64 along = arguments.reverse ? arguments.length - 1 - count : count;
            Wide before = sum;
            sum = add(sum, line[along]);
            if (writes) line.set(along, arguments.exclusive ? before : sum);
        }
        if (writes) break;
        meet(arguments.team);
        exchange<Wide>()[threadIdx.x] = sum;
        meet(arguments.team);
        sum = 0;
#pragma unroll 1
        for (int other = threadIdx.x - line.member; other < threadIdx.x; other++) sum = add(sum, exchange<Wide>()[other]);
    }
}

template <typename Wide> INLINE void find(const Arguments &arguments, const Line<Wide> &line, Wide most) {
    // Negated for the first position, so that the largest wins either way.
    i64 sign = arguments.takes_last ? 1 : -1, best = lowest<i64>();
    MINE(arguments.length) {
        Wide value = line[along];
        if (value == most || value != value) best = max(best, sign * i64(along));
    }
    best = across(arguments.team, false, best);
    if (line.member == 0) ((i64 *)arguments.output)[line.number] = sign * best;
}

template <typename Wide> INLINE void softmax(const Arguments &arguments, const Line<Wide> &line, u64 seen, Wide most) {
    Wide sum = 0;
    MINE(seen) sum += exp(line[along] - most);
    Wide share = 1 / across(arguments.team, true, sum);
    if (arguments.zeroes_masked && most == lowest<Wide>()) seen = 0;
    MINE(arguments.length) line.set(along, along < seen ? exp(line[along] - most) * share : 0);
}

template <typename Wide> INLINE void normalize(const Arguments &arguments, const Line<Wide> &line, Wide mean) {
    Wide squares = 0;
    MINE(arguments.length) {
        Wide distance = line[along] - mean;
        squares += distance * distance;
    }
    Wide factor = 1 / sqrt(across(arguments.team, true, squares) / arguments.length + Wide(arguments.epsilon));
    MINE(arguments.length) {
        Wide value = (line[along] - mean) * factor;
        if (arguments.scale) value *= load<Wide>(arguments.scale, along, arguments.dtype);
        if (arguments.bias) value += load<Wide>(arguments.bias, along, arguments.dtype);
        line.set(along, value);
    }
}

template <typename Wide> INLINE void lines(const Arguments &arguments) {
    int kind = arguments.kind, teams_per_block = blockDim.x / arguments.team;
    u64 first = u64(blockIdx.x) * teams_per_block + threadIdx.x / arguments.team;
    for (u64 number = first; number < arguments.lines; number += u64(gridDim.x) * teams_per_block) {
        u64 start = number / arguments.inner * arguments.length * arguments.inner + number % arguments.inner;
        Line<Wide> line = {arguments, number, start, int(threadIdx.x % arguments.team)};
        if (kind == CUM_SUM) {
            scan(arguments, line);
            continue;
        }
        u64 seen = arguments.causal_queries ? min(number % arguments.causal_queries + 1, arguments.length) : arguments.length;
        bool sums = kind == SUM || kind == MEAN || kind == NORMALIZE;
        Wide total = sums ? 0 : lowest<Wide>();
        if (kind != NORMALIZE || arguments.centers) {
            MINE(seen) total = combine(sums, total, line[along]);
            total = across(arguments.team, sums, total);
        }
        if (kind == MEAN || kind == NORMALIZE) total /= Wide(arguments.length);

        if (kind == ARG_MAX) find(arguments, line, total);
        else if (kind < ARG_MAX && line.member == 0) store(arguments.output, number, arguments.dtype, total);
        if constexpr (IS_FLOAT<Wide>) {
            if (kind == SOFTMAX) softmax(arguments, line, seen, total);
            if (kind == NORMALIZE) normalize(arguments, line, total);
        }
    }
}

#define KERNEL extern "C" __global__ void __launch_bounds__(MAX_TEAM)
KERNEL lines_f32(const Arguments arguments) { lines<float>(arguments); }
KERNEL lines_f64(const Arguments arguments) { lines<double>(arguments); }
KERNEL lines_int(const Arguments arguments) { lines<i64>(arguments); }
