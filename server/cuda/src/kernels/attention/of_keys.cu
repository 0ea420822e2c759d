// The gradients of K and V. A block takes some keys, and walks the queries of all heads that share them.
//
// So the roles are swapped here: a row of the scores is a key, and a tile has KEYS queries.

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) KERNEL(const Gradients arguments) {
    unsigned key_heads = arguments.heads / arguments.heads_per_key_head;
    // The first keys are often seen by the most queries, so they go first.
    unsigned all_heads = gridDim.x / ((arguments.keys + QUERIES_PER_BLOCK - 1) / QUERIES_PER_BLOCK);
    int first_key = blockIdx.x / all_heads * QUERIES_PER_BLOCK;
    unsigned batch = blockIdx.x % all_heads / key_heads;
    unsigned key_head = blockIdx.x % all_heads % key_heads;
    int own_key = first_key + own_row();
    // The survey's tiles lie the other way, so this block's keys may span several.
    auto cover_at = [&](int first) {
        if (!IS_SURVEYED) return HAS_MASK ? VARIED : ALL_ZERO;
        const Cover *covers = covers_of(arguments, batch, first / QUERIES_PER_BLOCK);
        Cover cover = covers[first_key / KEYS];
        FOR(part, QUERIES_PER_BLOCK / KEYS) if (covers[min(first_key / KEYS + part, covers_in_a_row(arguments) - 1)] != cover) return VARIED;
        return cover;
    };
    auto next_tile = [&](int first) {
        while (IS_SURVEYED && first < arguments.queries && cover_at(first) == ALL_HIDDEN) first += KEYS;
        return first;
    };
    int begin = next_tile(IS_CAUSAL ? first_key : 0);
    unsigned last_head = (key_head + 1) * arguments.heads_per_key_head - 1;

    Tile *q_tiles = shared_tiles();
    Tile *gradient_tiles = q_tiles + 2;
    __shared__ Summary summaries[2][KEYS];
    auto fetch = [&](int turn, unsigned head, int first) {
        if (head > last_head || first >= arguments.queries) return;
        const Operand &q = arguments.q;
        const Operand &of_result = arguments.of_result;
        Fetcher(row_of(q, batch, head, 0), q.row_stride, arguments.queries, arguments.width).fetch<KEYS>(q_tiles[turn], first);
        Fetcher(row_of(of_result, batch, head, 0), of_result.row_stride, arguments.queries, arguments.width).fetch<KEYS>(gradient_tiles[turn], first);
        if (threadIdx.x < KEYS) start_copy(&summaries[turn][threadIdx.x], arguments.summaries_of(batch, head) + first + threadIdx.x, sizeof(Summary));
    };
    fetch(0, key_head * arguments.heads_per_key_head, begin);
    int rows = arguments.keys - first_key;
    OwnRows<0> k(row_of(arguments.k, batch, key_head, first_key), arguments.k.row_stride, rows, arguments.width);
    OwnRows<1> v(row_of(arguments.v, batch, key_head, first_key), arguments.v.row_stride, rows, arguments.width);

    float of_k[WIDTH / 8][4] = {};
    float of_v[WIDTH / 8][4] = {};
    int turn = 0;
#pragma unroll 1
    for (unsigned head = key_head * arguments.heads_per_key_head; head <= last_head; head++) {
        unsigned own_draws[2] = {};
        if (HAS_DROPOUT) FOR(half, 2) own_draws[half] = __ldg(arguments.draws_of(batch, head) + arguments.first_key_draw + own_key + 8 * half);
#pragma unroll 1
        for (int first = begin; first < arguments.queries; turn ^= 1) {
            int following = next_tile(first + KEYS);
            bool is_last = following >= arguments.queries;
            bool has_mask = cover_at(first) != ALL_ZERO;
            await_tiles();
            Scores weights;
            find_scores(weights, k, q_tiles[turn], [&] { fetch(turn ^ 1, head + is_last, is_last ? begin : following); });
            if (has_mask || (IS_CAUSAL && first < first_key + QUERIES_PER_BLOCK)) FOR(tile, KEYS / 8) FOR(i, 4) {
                int query = first + 8 * tile + own_column() + i % 2;
                int key = own_key + 8 * (i / 2);
                float added = has_mask ? addend(arguments.mask_row(batch, head, query)[min(key, arguments.last_mask_column)]) : 0;
                weights[tile][i] = masked(weights[tile][i], arguments.scale, added, IS_CAUSAL && key > query);
            } else {
                FOR(tile, KEYS / 8) FOR(i, 4) weights[tile][i] *= arguments.scale;
            }

            Scores slopes;
            find_scores(slopes, v, gradient_tiles[turn], [] {});
            FOR(tile, KEYS / 8) FOR(column, 2) {
                Summary query = summaries[turn][8 * tile + own_column() + column];
                FOR(half, 2) {
                    float &weight = weights[tile][2 * half + column];
                    float &slope = slopes[tile][2 * half + column];
                    bool stays = arguments.keeps(query.draw, own_draws[half]);
                    weight = power_of_two(fmaf(weight - query.most, LOG2_E, query.log_share));
                    slope = weight * fmaf(stays ? slope : 0, arguments.boost, -query.mean);
                    if (!stays) weight = 0;
                }
            }
            unsigned kept[KEYS / 16][4];
            unsigned of_scores[KEYS / 16][4];
            pack(kept, weights);
            pack(of_scores, slopes);
            mix(of_v, kept, gradient_tiles[turn]);
            mix(of_k, of_scores, q_tiles[turn]);
            first = following;
        }
    }
    // A block that has taken no tile may still be copying its keys.
    await_own_copies();

    FOR(half, 2) {
        int key = own_key + 8 * half;
        if (key >= arguments.keys) continue;
        write_row(row_of(arguments.of_k, batch, key_head, key), arguments.width, of_k, half, arguments.scale);
        write_row(row_of(arguments.of_v, batch, key_head, key), arguments.width, of_v, half, arguments.boost);
    }
}
