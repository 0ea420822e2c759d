// Elementwise kernels. They include no header, so NVRTC alone compiles them.

typedef unsigned long long u64;

constexpr int MAX_RANK = 8;
constexpr int PACK_BYTES = 16;

// Mirrors `Code` in map.rs.
enum Function { ZERO, COPY, SCALE, ADD, MUL, RELU };

struct Half {
    unsigned short bits;
};

struct BFloat {
    unsigned short bits;
};

__device__ double widen(double x) { return x; }
__device__ float widen(float x) { return x; }
__device__ float widen(BFloat x) { return __uint_as_float(unsigned(x.bits) << 16); }
__device__ float widen(Half x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
}

__device__ void narrow(double x, double &out) { out = x; }
__device__ void narrow(float x, float &out) { out = x; }
__device__ void narrow(float x, Half &out) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(out.bits) : "f"(x)); }
// By hand, since the instruction needs sm_80.
__device__ void narrow(float x, BFloat &out) {
    unsigned bits = __float_as_uint(x);
    out.bits = x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Mirrors `Arguments` in map.rs. Extents run from the innermost, which counts packs.
struct Arguments {
    void *output;
    const void *inputs[2];
    u64 packs;
    u64 extents[MAX_RANK];
    u64 strides[2][MAX_RANK];
    double scalar;
    int rank;
    int function;
};

template <typename T, int WIDTH> struct alignas(sizeof(T) * WIDTH) Pack {
    T values[WIDTH];
};

template <typename T, int WIDTH> __device__ Pack<T, WIDTH> load(const void *input, u64 offset, bool repeats) {
    Pack<T, WIDTH> pack = {};
    const T *source = static_cast<const T *>(input) + offset;
    if (input && repeats) {
        T value = *source;
#pragma unroll
        for (int i = 0; i < WIDTH; i++) pack.values[i] = value;
    } else if (input) {
        pack = *reinterpret_cast<const Pack<T, WIDTH> *>(source);
    }
    return pack;
}

template <typename Wide> __device__ Wide evaluate(int function, Wide x, Wide y, Wide scalar) {
    if (function == ADD) return x + y;
    if (function == MUL || function == SCALE) return x * (function == MUL ? y : scalar);
    return function == RELU && x < 0 ? 0 : x;
}

template <typename T, int WIDTH> __device__ void map(const Arguments &arguments) {
    typedef decltype(widen(T())) Wide;
    u64 threads = u64(gridDim.x) * blockDim.x;
    for (u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x; index < arguments.packs; index += threads) {
        u64 rest = index, offsets[2] = {0, 0};
#pragma unroll
        for (int axis = 0; axis < MAX_RANK; axis++) {
            bool is_outermost = axis == MAX_RANK - 1 || axis + 1 == arguments.rank;
            u64 outer = is_outermost ? 0 : rest / arguments.extents[axis];
            u64 position = rest - outer * arguments.extents[axis];
            offsets[0] += position * arguments.strides[0][axis];
            offsets[1] += position * arguments.strides[1][axis];
            if (is_outermost) break;
            rest = outer;
        }
        Pack<T, WIDTH> x = load<T, WIDTH>(arguments.inputs[0], offsets[0], WIDTH == 1 || !arguments.strides[0][0]);
        Pack<T, WIDTH> y = load<T, WIDTH>(arguments.inputs[1], offsets[1], WIDTH == 1 || !arguments.strides[1][0]);
        Pack<T, WIDTH> result;
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            Wide value = evaluate(arguments.function, widen(x.values[i]), widen(y.values[i]), Wide(arguments.scalar));
            narrow(value, result.values[i]);
        }
        static_cast<Pack<T, WIDTH> *>(arguments.output)[index] = result;
    }
}

#define KERNELS(NAME, T)                                                         \
    extern "C" __global__ void map_##NAME(Arguments arguments) { map<T, 1>(arguments); } \
    extern "C" __global__ void map_packed_##NAME(Arguments arguments) { map<T, PACK_BYTES / sizeof(T)>(arguments); }

KERNELS(f64, double)
KERNELS(f32, float)
KERNELS(f16, Half)
KERNELS(bf16, BFloat)
