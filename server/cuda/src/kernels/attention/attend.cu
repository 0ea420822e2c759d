// Attention in f16 and bf16 on tensor cores, in one pass over the keys. The scores stay in registers, as f32.
//
// A warp takes 16 queries. Of each 16×8 tile of a product, a thread holds two neighbouring columns in rows r and r + 8.
// It needs sm_80. mod.rs defines the types `Element` and `Mask`, and the constants that are not defined here.

// This adds the product of a (16×16) and b (16×8) to the sums.
INLINE void multiply(float (&sums)[4], const unsigned (&a)[4], unsigned b_low, unsigned b_high) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

INLINE unsigned narrow(float low, float high) {
    unsigned pair;
    asm("cvt.rn." ELEMENT "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

// Four 8×8 matrices. Each thread names one of their 32 rows.
#define LOAD_MATRICES(FORM, TARGET, ROW)                                              \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0,%1,%2,%3}, [%4];" \
        : "=r"(TARGET[0]), "=r"(TARGET[1]), "=r"(TARGET[2]), "=r"(TARGET[3]) : "r"(unsigned(__cvta_generic_to_shared(ROW))) : "memory")

struct alignas(16) Tile {
    // The padding puts the rows of a matrix in different banks.
    unsigned short rows[KEYS][WIDTH + 8];

    // Starts to copy. What lies outside the tensor becomes zero.
    INLINE void fetch(const Arguments &arguments, const unsigned short *source, i64 stride, int first, int keys) {
        FOR(round, KEYS * WIDTH / 8 / THREADS) {
            int piece = round * THREADS + threadIdx.x, row = piece / (WIDTH / 8), column = piece % (WIDTH / 8) * 8;
            bool is_inside = first + row < keys && column < arguments.width;
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(unsigned(__cvta_generic_to_shared(&rows[row][column]))),
                "l"(source + (is_inside ? (first + row) * stride + column : 0)), "r"(is_inside ? 16 : 0) : "memory");
        }
    }
};

INLINE float addend(Boolean is_seen) { return hold(is_seen) ? 0 : HIDDEN; }
template <typename T> INLINE float addend(T number) { return hold(number); }

// This reads what the mask adds to one query's scores. Past the last key it repeats the last.
template <int TILES> INLINE void read_mask(float (&added)[TILES][2], const Arguments &arguments, i64 row, int first) {
    const Mask *mask = reinterpret_cast<const Mask *>(arguments.mask.start) + row;
    FOR(tile, TILES) FOR(i, 2) added[tile][i] = HAS_MASK ? addend(mask[min(first + 8 * tile + i, arguments.last_mask_column)]) : 0;
}

// The sequence that a block works on, and the first of its queries that the block takes.
struct Sequence {
    int start, queries, keys, first_query;
};

// A sequence's first block has the number `start / QUERIES_PER_BLOCK + sequence`. That leaves each of them enough blocks, and at
// most one too many. The positions behind the last sequence count as one more, which has no keys.
INLINE Sequence packed_sequence(const Arguments &arguments, int block) {
    const int *bounds = reinterpret_cast<const int *>(arguments.mask.start);
    auto first_block = [&](int sequence) { return __ldg(bounds + sequence) / QUERIES_PER_BLOCK + sequence; };
    int sequence = 0;
    for (int last = arguments.sequences; sequence < last;) {
        int middle = last - (last - sequence) / 2;
        if (first_block(middle) <= block) sequence = middle;
        else last = middle - 1;
    }
    int start = __ldg(bounds + sequence);
    int length = __ldg(bounds + sequence + 1) - start;
    return {start, length, sequence < arguments.sequences ? length : 0, (block - first_block(sequence)) * QUERIES_PER_BLOCK};
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) KERNEL(const Arguments arguments) {
    __shared__ Tile k_tiles[2], v_tiles[2];
    unsigned blocks_per_head = (arguments.queries + QUERIES_PER_BLOCK - 1) / QUERIES_PER_BLOCK + (IS_PACKED ? arguments.sequences + 1 : 0);
    unsigned batch = blockIdx.x / blocks_per_head / arguments.heads, head = blockIdx.x / blocks_per_head % arguments.heads;
    int block = blockIdx.x % blocks_per_head;
    Sequence own = IS_PACKED ? packed_sequence(arguments, block) : Sequence{0, arguments.queries, arguments.keys, block * QUERIES_PER_BLOCK};
    if (IS_PACKED && own.first_query >= own.queries) return;
    auto rows_of = [&](const Operand &operand, unsigned head) { return operand.start + operand.offset(batch, head) + own.start * operand.row_stride; };

    int lane = threadIdx.x % WARP, own_column = lane % 4 * 2;
    int own_query = own.first_query + threadIdx.x / WARP * 16 + lane / 4;
    int begin = IS_SPLIT ? blockIdx.y * arguments.keys_per_part : 0;
    int end = IS_CAUSAL ? min(own.keys, own.first_query + QUERIES_PER_BLOCK) : own.keys;
    if (IS_SPLIT) end = min(end, begin + arguments.keys_per_part);

    const unsigned short *k = rows_of(arguments.k, head / arguments.heads_per_key_head);
    const unsigned short *v = rows_of(arguments.v, head / arguments.heads_per_key_head);
    auto fetch = [&](int first) {
        k_tiles[first / KEYS % 2].fetch(arguments, k, arguments.k.row_stride, first, own.keys);
        v_tiles[first / KEYS % 2].fetch(arguments, v, arguments.v.row_stride, first, own.keys);
    };
    if (!IS_PACKED || end > 0) fetch(begin);

    unsigned q[WIDTH / 16][4];
    i64 mask_rows[2];
    FOR(half, 2) {
        int query = min(own_query + 8 * half, own.queries - 1);
        const unsigned short *row = rows_of(arguments.q, head) + query * arguments.q.row_stride;
        FOR(tile, WIDTH / 8) q[tile / 2][tile % 2 * 2 + half] = 8 * tile < arguments.width ? __ldg((const unsigned *)(row + 8 * tile + own_column)) : 0;
        mask_rows[half] = arguments.mask.offset(batch, head) + query * arguments.mask.row_stride;
    }

    float mixed[WIDTH / 8][4] = {}, most[2] = {HIDDEN, HIDDEN}, total[2] = {};
#pragma unroll 1
    for (int first = begin; first < end; first += KEYS) {
        float added[2][KEYS / 8][2], scores[KEYS / 8][4] = {};
        read_mask(added[0], arguments, mask_rows[0], first + own_column);
        if (arguments.mask.row_stride) read_mask(added[1], arguments, mask_rows[1], first + own_column);
        else FOR(tile, KEYS / 8) FOR(i, 2) added[1][tile][i] = added[0][tile][i];

        asm volatile("cp.async.wait_all;" ::: "memory");
        // Past this, nobody reads the other pair of tiles.
        __syncthreads();
        if (first + KEYS < end) fetch(first + KEYS);

        unsigned b[4];
        FOR(tile, KEYS / 8) FOR(part, WIDTH / 32) {
            LOAD_MATRICES("", b, &k_tiles[first / KEYS % 2].rows[8 * tile + lane % 8][32 * part + lane / 8 * 8]);
            FOR(i, 2) multiply(scores[tile], q[2 * part + i], b[2 * i], b[2 * i + 1]);
        }

        unsigned weights[KEYS / 16][4];
        FOR(half, 2) {
            int seen = (IS_CAUSAL ? min(own_query + 8 * half + 1, end) : end) - first - own_column;
            float row[KEYS / 8][2], new_most = most[half];
            FOR(tile, KEYS / 8) FOR(i, 2) {
                // Before a plain softmax, a mask of numbers is simply added, and a score of minus infinity counts as one.
                bool is_hidden = added[half][tile][i] == HIDDEN && !(HAS_PLAIN_SOFTMAX && sizeof(Mask) > sizeof(Boolean));
                // Otherwise the product with 0 turns an infinite score into NaN, so that an overflow of Q or K cannot pass for a mask.
                float score = scores[tile][2 * half + i];
                float offset = HAS_PLAIN_SOFTMAX ? added[half][tile][i] : fmaf(score, 0.0f, added[half][tile][i]);
                row[tile][i] = 8 * tile + i < seen && !is_hidden ? fmaf(score, arguments.scale, offset) : HIDDEN;
                new_most = fmaxf(new_most, row[tile][i]);
            }
            FOR(step, 2) new_most = fmaxf(new_most, __shfl_xor_sync(~0u, new_most, 1 << step));
            // What was summed so far is relative to the old maximum.
            float base = new_most == HIDDEN ? 0 : new_most, decay = __expf(most[half] - base);
            most[half] = new_most;
            total[half] *= decay;
            FOR(tile, WIDTH / 8) FOR(i, 2) mixed[tile][2 * half + i] *= decay;
            FOR(tile, KEYS / 8) {
                float low = __expf(row[tile][0] - base), high = __expf(row[tile][1] - base);
                total[half] += low + high;
                weights[tile / 2][tile % 2 * 2 + half] = narrow(low, high);
            }
        }

        FOR(part, KEYS / 16) FOR(pair, WIDTH / 16) {
            LOAD_MATRICES(".trans", b, &v_tiles[first / KEYS % 2].rows[16 * part + lane % 16][16 * pair + lane / 16 * 8]);
            FOR(i, 2) multiply(mixed[2 * pair + i], weights[part], b[2 * i], b[2 * i + 1]);
        }
    }

    FOR(half, 2) {
        FOR(step, 2) total[half] += __shfl_xor_sync(~0u, total[half], 1 << step);
        float share = share_of(total[half]);
        int query = own_query + 8 * half;
        if constexpr (IS_SPLIT) {
            if (query < arguments.queries) {
                i64 row = (i64(batch) * arguments.heads + head) * arguments.queries + query;
                Partial &partial = arguments.partials[row * arguments.parts + blockIdx.y];
                FOR(tile, WIDTH / 8) FOR(i, 2) partial.mixed[8 * tile + own_column + i] = mixed[tile][2 * half + i];
                if (own_column == 0) {
                    partial.most = most[half];
                    partial.total = total[half];
                }
            }
            continue;
        }
        unsigned short *row = rows_of(arguments.output, head) + query * arguments.output.row_stride;
        FOR(tile, WIDTH / 8) if (query < own.queries && 8 * tile < arguments.width)
            *(unsigned *)(row + 8 * tile + own_column) = narrow(mixed[tile][2 * half] * share, mixed[tile][2 * half + 1] * share);
    }
}
