// Attention in f16 and bf16 on tensor cores, in one pass over the keys. The scores stay in registers, as f32.
//
// A block takes some queries of one head, and walks the keys in tiles. It copies the next tile while it works on one.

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
    unsigned blocks_per_head = (arguments.queries + QUERIES_PER_BLOCK - 1) / QUERIES_PER_BLOCK + (IS_PACKED ? arguments.sequences + 1 : 0);
    unsigned batch = blockIdx.x / blocks_per_head / arguments.heads;
    unsigned head = blockIdx.x / blocks_per_head % arguments.heads;
    // The last queries often see the most keys, so they go first.
    int block = blocks_per_head - 1 - blockIdx.x % blocks_per_head;
    Sequence own = IS_PACKED ? packed_sequence(arguments, block) : Sequence{0, arguments.queries, arguments.keys, block * QUERIES_PER_BLOCK};
    if (IS_PACKED && own.first_query >= own.queries) return;
    auto rows_of = [&](const Operand &operand, unsigned head) { return operand.start + operand.offset(batch, head) + own.start * operand.row_stride; };

    int own_query = own.first_query + own_row();
    int begin = IS_SPLIT ? blockIdx.y * arguments.keys_per_part : 0;
    int end = IS_CAUSAL ? min(own.keys, own.first_query + QUERIES_PER_BLOCK) : own.keys;
    if (IS_SPLIT) end = min(end, begin + arguments.keys_per_part);
    if (HAS_WINDOW) {
        begin = max(own.first_query - arguments.window, 0);
        end = min(end, own.first_query + QUERIES_PER_BLOCK + arguments.window);
    }

    const Cover *covers = covers_of(arguments, batch, block);
    auto cover_at = [&](int first) { return IS_SURVEYED ? covers[unsigned(first) / KEYS] : HAS_MASK ? VARIED : ALL_ZERO; };
    // Faint keys count only for a query that sees no others, so they are left for a second walk, which is seldom needed.
    bool takes_faint = false;
    auto next_tile = [&](int first) {
        while (IS_SURVEYED && first < end && (takes_faint ? cover_at(first) != ALL_FAINT : cover_at(first) <= ALL_FAINT)) first += KEYS;
        return first;
    };
    auto mask_row = [&](int half) {
        int query = min(own_query + 8 * half, own.queries - 1);
        return reinterpret_cast<const Mask *>(arguments.mask.start) + arguments.mask.offset(batch, head) + query * arguments.mask.row_stride;
    };

    Tile *k_tiles = shared_tiles();
    Tile *v_tiles = k_tiles + 2;
    Fetcher k(rows_of(arguments.k, head / arguments.heads_per_key_head), arguments.k.row_stride, own.keys, arguments.width);
    Fetcher v(rows_of(arguments.v, head / arguments.heads_per_key_head), arguments.v.row_stride, own.keys, arguments.width);
    auto fetch = [&](int turn, int first) {
        if (first >= end) return;
        k.fetch<KEYS>(k_tiles[turn], first);
        v.fetch<KEYS>(v_tiles[turn], first);
    };
    int turn = 0;
    int first = next_tile(begin);
    fetch(turn, first);
    OwnRows<0> q(rows_of(arguments.q, head) + own.first_query * arguments.q.row_stride, arguments.q.row_stride, own.queries - own.first_query, arguments.width);

    float scale = HAS_FACTOR ? arguments.scale * __ldg(arguments.factor) : arguments.scale;
    const unsigned *draws = arguments.draws_of(batch, head);
    unsigned own_draws[2] = {};
    if (HAS_DROPOUT) FOR(half, 2) own_draws[half] = __ldg(draws + own_query + 8 * half);
    Softmax softmax;
    float mixed[WIDTH / 8][4] = {};
#pragma unroll 1
    for (;;) {
        if (first >= end) {
            if (!IS_SURVEYED || takes_faint || !__syncthreads_or(fminf(softmax.most[0], softmax.most[1]) < FAINT / 16)) break;
            takes_faint = true;
            first = next_tile(begin);
            fetch(turn, first);
            continue;
        }
        int following = next_tile(first + KEYS);
        bool has_mask = cover_at(first) != ALL_ZERO;
        Scores added;
        if (has_mask) FOR(half, 2) read_mask(added, half, mask_row(half), first, arguments.last_mask_column);
        await_tiles();
        Scores scores;
        find_scores(scores, q, k_tiles[turn], [&] { fetch(turn ^ 1, following); });

        bool is_cut = HAS_WINDOW || first + KEYS > (IS_CAUSAL ? min(end, own.first_query + 1) : end);
        softmax.take(scores, scale, is_cut || has_mask, [&] {
            FOR(half, 2) {
                int seen = (IS_CAUSAL ? min(own_query + 8 * half + 1, end) : end) - first - own_column();
                int query_column = own_query + 8 * half - first - own_column();
                FOR(tile, KEYS / 8) FOR(i, 2) {
                    float &score = scores[tile][2 * half + i];
                    bool is_hidden = 8 * tile + i >= seen || (HAS_WINDOW && abs(8 * tile + i - query_column) > arguments.window);
                    score = masked(score, scale, has_mask ? added[tile][2 * half + i] : 0, is_hidden);
                }
            }
        });

        if (__any_sync(~0u, softmax.decay[0] != 1 || softmax.decay[1] != 1)) FOR(tile, WIDTH / 8) FOR(i, 4) mixed[tile][i] *= softmax.decay[i / 2];
        drop(scores, arguments, own_draws, draws + arguments.first_key_draw + first);
        unsigned weights[KEYS / 16][4];
        pack(weights, scores);
        mix(mixed, weights, v_tiles[turn]);
        first = following;
        turn ^= 1;
    }
    // A block that has taken no tile may still be copying its queries.
    await_own_copies();

    FOR(half, 2) FOR(step, 2) softmax.total[half] += __shfl_xor_sync(~0u, softmax.total[half], 1 << step);
    FOR(half, 2) {
        float total = softmax.total[half];
        int query = own_query + 8 * half;
        if (query >= own.queries) continue;
        if constexpr (IS_SPLIT) {
            i64 row = (i64(batch) * arguments.heads + head) * arguments.queries + query;
            Partial &partial = arguments.partials[row * arguments.parts + blockIdx.y];
            FOR(tile, WIDTH / 8) FOR(i, 2) partial.mixed[8 * tile + own_column() + i] = mixed[tile][2 * half + i];
            if (own_column() == 0) {
                partial.most = softmax.most[half];
                partial.total = total;
            }
        } else {
            float share = HAS_DROPOUT ? share_of(total) * arguments.boost : share_of(total);
            write_row(rows_of(arguments.output, head) + query * arguments.output.row_stride, arguments.width, mixed, half, share);
        }
    }
}
