// One function for each variant of `Elementwise`, under its name. `COARSE` says that the result has 16 bits, so that
// the card's approximate instructions are accurate enough.

// Integers must wrap around, which in C++ only unsigned ones do.
template <typename T> INLINE T wrapping(T x) { return x; }
INLINE unsigned wrapping(int x) { return x; }
INLINE u64 wrapping(i64 x) { return x; }

template <typename T> INLINE T smaller(T x, T y) { return x < y || x != x ? x : y; }
template <typename T> INLINE T larger(T x, T y) { return x > y || x != x ? x : y; }

template <typename T> INLINE T divide(T x, T y) {
    if constexpr (IS_FLOAT<T>) return x / y;
    else return y == 0 ? 0 : IS_SIGNED<T> && y == T(-1) ? T(-wrapping(x)) : x / y;
}

template <typename T> INLINE T magnitude(T x) {
    if constexpr (IS_FLOAT<T>) return fabs(x);
    else return x < 0 ? -wrapping(x) : x;
}

// The long functions are called and not inlined, since a kernel would hold a copy for each element of a thread.
#define OUTLINED static __device__ __noinline__
template <typename T> OUTLINED T sine(T x) { return sin(x); }
template <typename T> OUTLINED T cosine(T x) { return cos(x); }
template <typename T> OUTLINED T tangent(T x) { return tan(x); }
template <typename T> OUTLINED T rest_of(T x, T y) {
    if constexpr (IS_FLOAT<T>) return fmod(x, y);
    else return T(wrapping(x) - wrapping(divide(x, y)) * wrapping(y));
}
template <typename T> OUTLINED T power(T x, T y) {
    if constexpr (IS_FLOAT<T>) {
        return pow(x, y);
    } else {
        u64 product = y >= 0 || x == 1 || x == -1;
        for (u64 base = x, bits = y; bits; bits >>= 1, base *= base) product *= bits & 1 ? base : 1;
        return product;
    }
}

// The result has the sign of the divisor.
template <typename T> INLINE T modulo(T x, T y) {
    T rest = rest_of(x, y);
    if constexpr (IS_FLOAT<T>) if (rest == 0) return copysign(T(0), y);
    return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

// A shift that is negative or too long leaves only what the sign fills in.
template <typename T> INLINE bool is_a_shift(T bits) { return wrapping(bits) < 8 * sizeof(T); }

template <bool COARSE, typename T> INLINE T logistic(T x) {
    return COARSE ? __fdividef(1, 1 + __expf(-x)) : 1 / (1 + exp(-x));
}

template <bool COARSE, typename T> INLINE T gelu_by_tanh(T x) {
    T inner = T(0.79788456080286536) * (x + T(0.044715) * x * x * x);
    return COARSE ? x * logistic<COARSE>(2 * inner) : T(0.5) * x * (1 + tanh(inner));
}

#define FUNCTION(NAME, RESULT) \
    template <bool COARSE, typename T> INLINE auto NAME(T x, T y = T(), T z = T()) { return RESULT; }

FUNCTION(Add, T(wrapping(x) + wrapping(y)))
FUNCTION(Sub, T(wrapping(x) - wrapping(y)))
FUNCTION(Mul, T(wrapping(x) * wrapping(y)))
FUNCTION(Div, divide(x, y))
FUNCTION(Pow, power(x, y))
FUNCTION(Equal, x == y)
FUNCTION(Less, x < y)
FUNCTION(LessOrEqual, x <= y)
FUNCTION(Greater, x > y)
FUNCTION(GreaterOrEqual, x >= y)
FUNCTION(And, x && y)
FUNCTION(Or, x || y)
FUNCTION(Not, !x)
FUNCTION(Neg, T(-wrapping(x)))
FUNCTION(Abs, magnitude(x))
FUNCTION(Relu, x < 0 ? T(0) : x)
FUNCTION(Reciprocal, 1 / x)
FUNCTION(Floor, floor(x))
FUNCTION(Ceil, ceil(x))
FUNCTION(Sqrt, sqrt(x))
FUNCTION(Exp, COARSE ? T(__expf(x)) : exp(x))
FUNCTION(Log, log(x))
FUNCTION(Sigmoid, logistic<COARSE>(x))
FUNCTION(Tanh, tanh(x))
FUNCTION(Erf, erf(x))
FUNCTION(Sin, sine(x))
FUNCTION(Cos, cosine(x))
FUNCTION(Tan, tangent(x))
FUNCTION(Asin, asin(x))
FUNCTION(Acos, acos(x))
FUNCTION(Atan, atan(x))
FUNCTION(Sinh, sinh(x))
FUNCTION(Cosh, cosh(x))
FUNCTION(Asinh, asinh(x))
FUNCTION(Acosh, acosh(x))
FUNCTION(Atanh, atanh(x))
FUNCTION(Log1p, log1p(x))
FUNCTION(Expm1, expm1(x))
FUNCTION(Round, rint(x))
FUNCTION(Sign, x != x ? x : T(int(x > 0) - int(x < 0)))
FUNCTION(Remainder, rest_of(x, y))
FUNCTION(Modulo, modulo(x, y))
FUNCTION(BitwiseAnd, T(x & y))
FUNCTION(BitwiseOr, T(x | y))
FUNCTION(BitwiseXor, T(x ^ y))
FUNCTION(BitwiseNot, T(~x))
FUNCTION(ShiftLeft, is_a_shift(y) ? T(wrapping(x) << y) : T(0))
FUNCTION(ShiftRight, is_a_shift(y) ? T(x >> y) : T(-int(x < 0)))
FUNCTION(Min, smaller(x, y))
FUNCTION(Max, larger(x, y))
FUNCTION(Clip, smaller(larger(x, y), z))
FUNCTION(Gelu, T(0.5) * x * (1 + erf(x * T(0.70710678118654752))))
FUNCTION(GeluTanh, gelu_by_tanh<COARSE>(x))

template <bool COARSE, typename T> INLINE T Where(bool condition, T x, T y) { return condition ? x : y; }

#define KEEP_LOADS_ABOVE asm volatile("" ::: "memory")

template <typename T> INLINE bool is_in_range(T position, T end) { return wrapping(position) < wrapping(end); }

// The quotient of 32-bit numbers is a multiplication by `magic` and a shift.
struct Divisor { unsigned magic, shift; };
INLINE int quotient(int x, int, Divisor divisor) { return (__umulhi(x, divisor.magic) + x) >> divisor.shift; }
INLINE i64 quotient(i64 x, i64 extent, Divisor) { return u64(x) / u64(extent); }

// The first failure of a launch is the one that it reports. Reading first spares most threads the atomic.
INLINE void fail(u64 *status, u64 check, i64 detail) {
    if (*(volatile u64 *)status == 0 && atomicCAS(status, 0, check + 1) == 0) status[1] = detail;
}
