// A softmax that takes in a tile of scores at a time.

constexpr float LOG2_E = 1.44269504f;
// Below this, a score can be scaled and shifted in one step without a rounding error that the weights would show.
constexpr float MODERATE = 1024;
// The weights stay relative to an earlier maximum until a score exceeds that by this much, so that sums seldom need rescaling.
constexpr float SLACK = 4;

INLINE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

INLINE float largest(const Scores &scores, int half) {
    float columns[2] = {HIDDEN, HIDDEN};
    FOR(tile, KEYS / 8) FOR(i, 2) columns[i] = fmaxf(columns[i], scores[tile][2 * half + i]);
    float most = fmaxf(columns[0], columns[1]);
    FOR(step, 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, 1 << step));
    return most;
}

INLINE unsigned narrow(float low, float high) {
    unsigned pair;
    asm("cvt.rn." ELEMENT "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

// Reads what the mask adds to a thread's scores in one of its rows. Past the last key, it repeats the last.
INLINE void read_mask(Scores &added, int half, const Mask *row, int first, int last_column) {
    int column = first + own_column();
    if (first + KEYS - 1 <= last_column) FOR(tile, KEYS / 8) FOR(i, 2) added[tile][2 * half + i] = addend((row + column)[8 * tile + i]);
    else FOR(tile, KEYS / 8) FOR(i, 2) added[tile][2 * half + i] = addend(row[min(column + 8 * tile + i, last_column)]);
}

// Rounds a tile of numbers to the form in which `mix` takes them.
INLINE void pack(unsigned (&pairs)[KEYS / 16][4], const Scores &numbers) {
    FOR(tile, KEYS / 8) FOR(half, 2) pairs[tile / 2][tile % 2 * 2 + half] = narrow(numbers[tile][2 * half], numbers[tile][2 * half + 1]);
}

// Writes one of a thread's two rows of sums, times a factor.
INLINE void write_row(unsigned short *row, int width, const float (&sums)[WIDTH / 8][4], int half, float factor) {
    FOR(tile, WIDTH / 8) if (8 * tile < width)
        *(unsigned *)(row + 8 * tile + own_column()) = narrow(sums[tile][2 * half] * factor, sums[tile][2 * half + 1] * factor);
}

// Zeroes the numbers of the weights that dropout leaves out. `of_keys` points to the draw of the tile's first key.
INLINE void drop(Scores &numbers, const Arguments &arguments, const unsigned (&of_queries)[2], const unsigned *of_keys) {
    if (HAS_DROPOUT) FOR(tile, KEYS / 8) {
        uint2 pair = __ldg(reinterpret_cast<const uint2 *>(of_keys + 8 * tile + own_column()));
        FOR(i, 4) if (!arguments.keeps(of_queries[i / 2], i % 2 ? pair.y : pair.x)) numbers[tile][i] = 0;
    }
}

// Returns a score with its scale and its mask.
INLINE float masked(float score, float scale, float added, bool is_hidden) {
    // Before a plain softmax, a mask of numbers is simply added, and a score of minus infinity counts as one.
    if (!(HAS_PLAIN_SOFTMAX && sizeof(Mask) > sizeof(Boolean))) is_hidden |= added == HIDDEN;
    // Otherwise the product with 0 turns an infinite score into NaN, so that an overflow of Q or K cannot pass for a mask.
    float sum = fmaf(score, scale, HAS_PLAIN_SOFTMAX ? added : fmaf(score, 0.0f, added));
    return is_hidden ? HIDDEN : sum;
}

struct Softmax {
    float most[2] = {HIDDEN, HIDDEN};
    float total[2] = {};
    // What was summed before the latest tile must be multiplied by this, since it is relative to an older maximum.
    float decay[2];

    // Turns scores into weights. `apply_mask` gives them their scale and mask. Most tiles have no mask, and do without it.
    template <typename ApplyMask> INLINE void take(Scores &scores, float scale, bool has_mask, ApplyMask apply_mask) {
        float highest[2];
        bool needs_care = has_mask || !(scale > 0);
        if (!needs_care) {
            // An infinity in K reaches both halves, so one is enough to look at. One in Q shows in that half's maximum.
            float poison[2] = {};
            FOR(tile, KEYS / 8) FOR(i, 2) poison[i] = fmaf(scores[tile][i], 0.0f, poison[i]);
            FOR(half, 2) highest[half] = largest(scores, half) * scale;
            needs_care = __any_sync(~0u, !(fabsf(highest[0]) + fabsf(highest[1]) + poison[0] + poison[1] < MODERATE));
        }

        float factor = scale * LOG2_E;
        float shift[2] = {};
        if (needs_care) {
            apply_mask();
            FOR(half, 2) {
                float base = raise(half, largest(scores, half));
                FOR(tile, KEYS / 8) FOR(i, 2) scores[tile][2 * half + i] -= base;
            }
            factor = LOG2_E;
        } else {
            FOR(half, 2) shift[half] = -LOG2_E * raise(half, highest[half]);
        }
        FOR(half, 2) {
            float sums[2] = {total[half] * decay[half], 0};
            FOR(tile, KEYS / 8) FOR(i, 2) {
                float &score = scores[tile][2 * half + i];
                score = power_of_two(fmaf(score, factor, shift[half]));
                sums[i] += score;
            }
            total[half] = sums[0] + sums[1];
        }
    }

    // Takes in a tile's maximum, and returns what the weights are relative to from now on.
    INLINE float raise(int half, float highest) {
        float new_most = highest > most[half] + SLACK ? highest : most[half];
        float base = new_most == HIDDEN ? 0 : new_most;
        decay[half] = new_most == most[half] ? 1 : power_of_two((most[half] - base) * LOG2_E);
        most[half] = new_most;
        return base;
    }
};
