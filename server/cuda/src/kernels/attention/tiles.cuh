// Copies tiles of Q, K and V to shared memory, while the block works on earlier ones.

// Starts to copy 16 bytes to shared memory, of which those past `bytes` become zero.
INLINE void start_copy(void *target, const void *source, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(unsigned(__cvta_generic_to_shared(target))), "l"(source), "r"(bytes) : "memory");
}

// The part of an operand that one thread copies: a column of 16 bytes, in every few rows.
struct Fetcher {
    static constexpr unsigned ROWS_IN_A_ROUND = THREADS / (WIDTH / 8);

    const unsigned short *source;
    i64 stride;
    int rows_left;

    static INLINE unsigned row() { return threadIdx.x / (WIDTH / 8); }
    static INLINE unsigned column() { return threadIdx.x % (WIDTH / 8) * 8; }

    INLINE Fetcher(const unsigned short *start, i64 stride, int rows, int columns)
        : source(start + row() * stride + column()), stride(stride), rows_left(column() < columns ? rows - int(row()) : 0) {}

    // Starts to copy the rows from `first` on. What lies outside the operand becomes zero.
    template <int ROWS, typename Target> INLINE void fetch(Target &tile, int first) const {
        const unsigned short *from = source + first * stride;
        FOR(round, ROWS / ROWS_IN_A_ROUND) {
            unsigned short *target = tile.at(row() + round * ROWS_IN_A_ROUND, column());
            start_copy(target, from, int(round * ROWS_IN_A_ROUND) < rows_left - first ? 16 : 0);
            from += ROWS_IN_A_ROUND * stride;
        }
    }
};

INLINE void await_own_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
