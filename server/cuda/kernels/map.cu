// Interprets an elementwise program. Each thread takes four neighbours, so that deciding what to do
// costs little beside moving their bytes.

#include "elements.cuh"

constexpr int MAX_RANK = 8;
constexpr int MAX_INPUTS = 8;
constexpr int MAX_INSTRUCTIONS = 32;
constexpr int N = 4;

// Mirrors `Elementwise`.
enum Function {
    Add, Sub, Mul, Div, Pow, Equal, Less, LessOrEqual, Greater, GreaterOrEqual, And, Or, Where,
    Not, Neg, Abs, Relu, Reciprocal, Floor, Ceil, Sqrt, Exp, Log, Sigmoid, Tanh, Erf, Sin, Cos,
    Min, Max, Clip, Gelu, GeluTanh, Cast
};

// These mirror map.rs. Extents and strides run from the innermost.
enum Kind { LOAD, CONSTANT, POSITION, UNARY, BINARY, SWAPPED, TERNARY };

struct Instruction {
    u64 constant;
    short kind;
    short input_or_function;
    int rounds_to;
};

struct View {
    u64 address;
    i64 strides[MAX_RANK];
    int dtype;
    int is_packed;
};

struct Arguments {
    u64 packs;
    u64 packs_per_row;
    int rank;
    int instructions;
    u64 extents[MAX_RANK];
    // The output, then the inputs.
    View views[1 + MAX_INPUTS];
    Instruction program[MAX_INSTRUCTIONS];
};

template <typename T> struct alignas(sizeof(T) * N > 16 ? 16 : sizeof(T) * N) Pack {
    T values[N];
};

// Up to N elements of one row.
struct Spot {
    u64 row;
    u64 column;
    int count;
};

INLINE i64 offset_of(const Arguments &arguments, int view, Spot spot) {
    i64 offset = spot.column * arguments.views[view].strides[0];
    u64 rest = spot.row;
#pragma unroll 1
    for (int axis = 1; axis < arguments.rank; axis++) {
        u64 outer = axis + 1 == arguments.rank ? 0 : rest / arguments.extents[axis];
        offset += (rest - outer * arguments.extents[axis]) * arguments.views[view].strides[axis];
        rest = outer;
    }
    return offset;
}

template <typename T> INLINE void fetch(u64 (&bits)[N], const T *source, i64 stride, int count, bool is_packed) {
    if (is_packed) {
        Pack<T> pack = *reinterpret_cast<const Pack<T> *>(source);
        EACH(bits[i] = pack.values[i])
    } else {
        EACH(bits[i] = source[i < count ? i * stride : 0])
    }
}

template <typename T> INLINE void put(const u64 (&bits)[N], T *target, i64 stride, int count, bool is_packed) {
    if (is_packed) {
        Pack<T> pack;
        EACH(pack.values[i] = bits[i])
        *reinterpret_cast<Pack<T> *>(target) = pack;
    } else {
        EACH(if (i < count) target[i * stride] = bits[i])
    }
}

template <typename Wide> OUTLINED Wide slow(int function, Wide x, Wide y) {
    if constexpr (IS_FLOAT<Wide>) {
        switch (function) {
        case Div: return x / y;
        case Pow: return pow(x, y);
        case Reciprocal: return 1 / x;
        case Sqrt: return sqrt(x);
        case Log: return log(x);
        case Sin: return sin(x);
        case Cos: return cos(x);
        case Exp:
        case Sigmoid: y = exp(function == Exp ? x : -x); return function == Exp ? y : 1 / (1 + y);
        case Erf:
        case Gelu: y = erf(function == Erf ? x : x * Wide(0.70710678118654752)); break;
        default: y = tanh(function == Tanh ? x : Wide(0.79788456080286536) * (x + Wide(0.044715) * x * x * x));
        }
        return function == Erf || function == Tanh ? y : Wide(0.5) * x * (1 + y);
    } else if (function == Div) {
        return y == 0 ? 0 : y == -1 ? -u64(x) : x / y;
    } else {
        u64 power = y >= 0 || x == 1 || x == -1;
        for (u64 base = x, bits = y; bits; bits >>= 1, base *= base) power *= bits & 1 ? base : 1;
        return power;
    }
}

// Integers must wrap around, which only unsigned ones may.
template <typename Wide> INLINE auto wrapping(Wide x) {
    if constexpr (IS_FLOAT<Wide>) return x;
    else return u64(x);
}

template <typename Wide> INLINE Wide smaller(Wide x, Wide y) { return x < y || x != x ? x : y; }
template <typename Wide> INLINE Wide larger(Wide x, Wide y) { return x > y || x != x ? x : y; }

template <typename Wide> INLINE void apply(int function, Wide (&x)[N], const Wide (&y)[N], const Wide (&z)[N]) {
#define CASE(FUNCTION, RESULT) case FUNCTION: EACH(x[i] = RESULT) return;
    switch (function) {
        CASE(Add, wrapping(x[i]) + y[i])
        CASE(Sub, wrapping(x[i]) - y[i])
        CASE(Mul, wrapping(x[i]) * y[i])
        CASE(Equal, x[i] == y[i])
        CASE(Less, x[i] < y[i])
        CASE(LessOrEqual, x[i] <= y[i])
        CASE(Greater, x[i] > y[i])
        CASE(GreaterOrEqual, x[i] >= y[i])
        CASE(And, x[i] != 0 && y[i] != 0)
        CASE(Or, x[i] != 0 || y[i] != 0)
        CASE(Where, x[i] != 0 ? y[i] : z[i])
        CASE(Not, x[i] == 0)
        CASE(Neg, -wrapping(x[i]))
        CASE(Abs, x[i] < 0 ? -wrapping(x[i]) : x[i] + 0)
        CASE(Relu, x[i] < 0 ? 0 : x[i])
        CASE(Min, smaller(x[i], y[i]))
        CASE(Max, larger(x[i], y[i]))
        CASE(Clip, smaller(larger(x[i], y[i]), z[i]))
    case Cast: return;
    }
    if constexpr (IS_FLOAT<Wide>) {
        switch (function) {
            CASE(Floor, floor(x[i]))
            CASE(Ceil, ceil(x[i]))
        }
    }
    EACH(x[i] = slow(function, x[i], y[i]))
}

template <typename Wide> INLINE Wide constant(u64 bits) {
    if constexpr (!IS_FLOAT<Wide>) return i64(bits);
    else if constexpr (sizeof(Wide) == 4) return __uint_as_float(bits);
    else return __longlong_as_double(bits);
}

template <typename Wide> INLINE void map(const Arguments &arguments) {
    u64 threads = u64(gridDim.x) * blockDim.x;
    for (u64 pack = u64(blockIdx.x) * blockDim.x + threadIdx.x; pack < arguments.packs; pack += threads) {
        Spot spot;
        spot.row = arguments.rank == 1 ? 0 : pack / arguments.packs_per_row;
        spot.column = (pack - spot.row * arguments.packs_per_row) * N;
        spot.count = min(arguments.extents[0] - spot.column, u64(N));

        // The stack is shifted, not indexed, so that it stays in registers.
        Wide top[N] = {}, second[N] = {}, third[N] = {}, fourth[N] = {};
        u64 bits[N];
#pragma unroll 1
        for (int step = 0; step < arguments.instructions; step++) {
            int kind = arguments.program[step].kind, operand = arguments.program[step].input_or_function;
            if (kind < UNARY) EACH(fourth[i] = third[i]; third[i] = second[i]; second[i] = top[i])
            if (kind == LOAD) {
                int view = 1 + operand, dtype = arguments.views[view].dtype, size = size_of(dtype);
                bool is_packed = arguments.views[view].is_packed && spot.count == N;
                i64 offset = offset_of(arguments, view, spot), stride = arguments.views[view].strides[0];
                BY_SIZE(size, fetch(bits, (const T *)arguments.views[view].address + offset, stride, spot.count, is_packed))
                decode(top, bits, dtype);
            } else if (kind == CONSTANT) {
                EACH(top[i] = constant<Wide>(arguments.program[step].constant))
            } else if (kind == POSITION) {
                EACH(top[i] = spot.column + i)
            } else {
                Wide y[N], z[N];
                EACH(z[i] = top[i]; y[i] = kind == BINARY ? top[i] : second[i])
                if (kind == BINARY) EACH(top[i] = second[i])
                if (kind == TERNARY) EACH(top[i] = third[i]; second[i] = fourth[i])
                else if (kind != UNARY) EACH(second[i] = third[i]; third[i] = fourth[i])
                apply(operand, top, y, z);
                int rounds_to = arguments.program[step].rounds_to;
                if (rounds_to >= 0) {
                    encode(bits, top, rounds_to);
                    decode(top, bits, rounds_to);
                }
            }
        }

        int dtype = arguments.views[0].dtype, size = size_of(dtype);
        bool is_packed = arguments.views[0].is_packed && spot.count == N;
        i64 offset = offset_of(arguments, 0, spot), stride = arguments.views[0].strides[0];
        encode(bits, top, dtype);
        BY_SIZE(size, put(bits, (T *)arguments.views[0].address + offset, stride, spot.count, is_packed))
    }
}

extern "C" __global__ void map_f32(const Arguments arguments) { map<float>(arguments); }
extern "C" __global__ void map_f64(const Arguments arguments) { map<double>(arguments); }
extern "C" __global__ void map_int(const Arguments arguments) { map<i64>(arguments); }
