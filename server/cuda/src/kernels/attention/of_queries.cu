// The gradient of Q. A block takes some queries of one head and walks the keys, as attend.cu does.
//
// The gradient is linear in the weights, so the softmax is found on the way, and the forward pass need keep nothing of it. What
// of_keys.cu needs of it is left in the queries' summaries.

// The weighted mean of the gradients of a query's weights equals the product of its result with that one's gradient.
INLINE float mean_of(const Gradients &arguments, unsigned batch, unsigned head, int query) {
    const Element *result = reinterpret_cast<const Element *>(row_of(arguments.result, batch, head, query));
    const Element *gradient = reinterpret_cast<const Element *>(row_of(arguments.of_result, batch, head, query));
    struct alignas(16) Eight {
        Element numbers[8];
    };
    float sum = 0;
    FOR(part, WIDTH / 32) {
        int column = 32 * part + 4 * own_column();
        if (column >= arguments.width) continue;
        Eight a = *reinterpret_cast<const Eight *>(result + column);
        Eight b = *reinterpret_cast<const Eight *>(gradient + column);
        FOR(i, 8) sum = fmaf(hold(a.numbers[i]), hold(b.numbers[i]), sum);
    }
    FOR(step, 2) sum += __shfl_xor_sync(~0u, sum, 1 << step);
    return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) KERNEL(const Gradients arguments) {
    // The last queries often see the most keys, so they go first.
    unsigned all_heads = gridDim.x / arguments.blocks_of_queries();
    int first_query = (arguments.blocks_of_queries() - 1 - blockIdx.x / all_heads) * QUERIES_PER_BLOCK;
    unsigned batch = blockIdx.x % all_heads / arguments.heads;
    unsigned head = blockIdx.x % all_heads % arguments.heads;
    unsigned key_head = head / arguments.heads_per_key_head;
    int own_query = first_query + own_row();
    int end = IS_CAUSAL ? min(arguments.keys, first_query + QUERIES_PER_BLOCK) : arguments.keys;

    Tile *k_tiles = shared_tiles();
    Tile *v_tiles = k_tiles + 2;
    Fetcher k(row_of(arguments.k, batch, key_head, 0), arguments.k.row_stride, arguments.keys, arguments.width);
    Fetcher v(row_of(arguments.v, batch, key_head, 0), arguments.v.row_stride, arguments.keys, arguments.width);
    auto fetch = [&](int turn, int first) {
        if (first >= end) return;
        k.fetch<KEYS>(k_tiles[turn], first);
        v.fetch<KEYS>(v_tiles[turn], first);
    };
    const Cover *covers = covers_of(arguments, batch, first_query / QUERIES_PER_BLOCK);
    auto cover_at = [&](int first) { return IS_SURVEYED ? covers[unsigned(first) / KEYS] : HAS_MASK ? VARIED : ALL_ZERO; };
    auto next_tile = [&](int first) {
        while (IS_SURVEYED && first < end && cover_at(first) == ALL_HIDDEN) first += KEYS;
        return first;
    };
    int first = next_tile(0);
    fetch(0, first);
    int rows = arguments.queries - first_query;
    OwnRows<0> q(row_of(arguments.q, batch, head, first_query), arguments.q.row_stride, rows, arguments.width);
    OwnRows<1> of_result(row_of(arguments.of_result, batch, head, first_query), arguments.of_result.row_stride, rows, arguments.width);

    const unsigned *draws = arguments.draws_of(batch, head);
    unsigned own_draws[2] = {};
    if (HAS_DROPOUT) FOR(half, 2) own_draws[half] = __ldg(draws + own_query + 8 * half);
    float means[2];
    FOR(half, 2) means[half] = mean_of(arguments, batch, head, min(own_query + 8 * half, arguments.queries - 1));

    Softmax softmax;
    float sums[WIDTH / 8][4] = {};
#pragma unroll 1
    for (int turn = 0; first < end; turn ^= 1) {
        int following = next_tile(first + KEYS);
        bool has_mask = cover_at(first) != ALL_ZERO;
        Scores added;
        if (has_mask) FOR(half, 2) read_mask(added, half, arguments.mask_row(batch, head, own_query + 8 * half), first, arguments.last_mask_column);
        await_tiles();
        Scores weights;
        find_scores(weights, q, k_tiles[turn], [&] { fetch(turn ^ 1, following); });
        bool is_cut = first + KEYS > (IS_CAUSAL ? min(end, first_query + 1) : end);
        softmax.take(weights, arguments.scale, is_cut || has_mask, [&] {
            FOR(half, 2) {
                int seen = (IS_CAUSAL ? min(own_query + 8 * half + 1, end) : end) - first - own_column();
                FOR(tile, KEYS / 8) FOR(i, 2) {
                    float &score = weights[tile][2 * half + i];
                    score = masked(score, arguments.scale, has_mask ? added[tile][2 * half + i] : 0, 8 * tile + i >= seen);
                }
            }
        });
        if (__any_sync(~0u, softmax.decay[0] != 1 || softmax.decay[1] != 1)) FOR(tile, WIDTH / 8) FOR(i, 4) sums[tile][i] *= softmax.decay[i / 2];

        Scores slopes;
        find_scores(slopes, of_result, v_tiles[turn], [] {});
        drop(slopes, arguments, own_draws, draws + arguments.first_key_draw + first);
        FOR(tile, KEYS / 8) FOR(i, 4) slopes[tile][i] = weights[tile][i] * fmaf(slopes[tile][i], arguments.boost, -means[i / 2]);
        unsigned of_scores[KEYS / 16][4];
        pack(of_scores, slopes);
        mix(sums, of_scores, k_tiles[turn]);
        first = following;
    }
    // A block that has taken no tile may still be copying its queries.
    await_own_copies();

    FOR(half, 2) FOR(step, 2) softmax.total[half] += __shfl_xor_sync(~0u, softmax.total[half], 1 << step);
    FOR(half, 2) {
        int query = own_query + 8 * half;
        float share = query < arguments.queries ? share_of(softmax.total[half]) : 0;
        float most = share == 0 ? 0 : softmax.most[half];
        if (own_column() == 0) arguments.summaries_of(batch, head)[query] = {most, log2f(share), means[half], own_draws[half]};
        if (query < arguments.queries) write_row(row_of(arguments.of_q, batch, head, query), arguments.width, sums, half, share * arguments.scale);
    }
}
