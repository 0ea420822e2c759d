// Combines each update with the row of the output that it names. Several may name one row, so they meet in atomics.

struct Arguments {
    const u64 *rows;
    const Element *updates;
    Element *output;
    u64 length, width, elements;
};

template <int BYTES> struct Word { typedef unsigned Type; };
template <> struct Word<8> { typedef u64 Type; };

template <typename T, typename Function> INLINE void change(T *target, Function function) {
    typedef typename Word<sizeof(T)>::Type Bits;
    union { Bits bits; T value; } seen, wanted;
    Bits *word = reinterpret_cast<Bits *>(target);
    Bits found = *reinterpret_cast<volatile Bits *>(word);
    do {
        seen.bits = found;
        wanted.value = function(seen.value);
        if (wanted.bits == seen.bits) return;
        found = atomicCAS(word, seen.bits, wanted.bits);
    } while (found != seen.bits);
}

template <typename T> INLINE void replace(T *target, T update) { *target = update; }
template <typename T> INLINE void add(T *target, T update) { atomicAdd(target, update); }
INLINE void add(i64 *target, i64 update) { atomicAdd(reinterpret_cast<u64 *>(target), u64(update)); }
template <typename T> INLINE void multiply(T *target, T update) {
    // Integers wrap around, which C++ promises only for unsigned ones.
    change(target, [=](T old) { return IS_FLOAT<T> ? old * update : T(u64(old) * u64(update)); });
}
template <typename T> INLINE void keep_larger(T *target, T update) {
    change(target, [=](T old) { return old != old || old >= update ? old : update; });
}
template <typename T> INLINE void keep_smaller(T *target, T update) {
    change(target, [=](T old) { return old != old || old <= update ? old : update; });
}

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const Arguments arguments) {
    for (u64 element = u64(blockIdx.x) * THREADS + threadIdx.x; element < arguments.elements; element += u64(gridDim.x) * THREADS) {
        u64 update = element / arguments.width;
        u64 row = arguments.rows[update];
        u64 column = element - update * arguments.width;
        if (row < arguments.length) COMBINE(arguments.output + row * arguments.width + column, arguments.updates[element]);
    }
}
