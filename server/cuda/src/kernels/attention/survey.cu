// Finds what a mask that all heads share does to each tile, so that attend.cu need not read most of it, and can skip keys.

extern "C" __global__ void __launch_bounds__(THREADS) KERNEL(const Arguments arguments) {
    unsigned cover_row = blockIdx.x / covers_in_a_row(arguments);
    int first_query = cover_row % rows_of_covers(arguments) * QUERIES_PER_BLOCK;
    int key = min(int(blockIdx.x % covers_in_a_row(arguments) * KEYS + threadIdx.x % KEYS), arguments.keys - 1);
    const Mask *column = reinterpret_cast<const Mask *>(arguments.mask.start) + arguments.mask.offset(cover_row / rows_of_covers(arguments), 0) + key;

    bool has_seen = false;
    bool has_strong = false;
    bool has_nonzero = false;
    FOR(round, QUERIES_PER_BLOCK * KEYS / THREADS) {
        int query = min(first_query + int((round * THREADS + threadIdx.x) / KEYS), arguments.queries - 1);
        float added = addend(column[query * arguments.mask.row_stride]);
        has_seen |= added != HIDDEN;
        has_strong |= !(added <= FAINT);
        has_nonzero |= added != 0;
    }
    has_seen = __syncthreads_or(has_seen);
    has_strong = __syncthreads_or(has_strong);
    has_nonzero = __syncthreads_or(has_nonzero);
    if (threadIdx.x == 0) arguments.covers[blockIdx.x] = !has_nonzero ? ALL_ZERO : has_strong ? VARIED : has_seen ? ALL_FAINT : ALL_HIDDEN;
}
