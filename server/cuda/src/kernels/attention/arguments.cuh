// What the kernels of attention share. All of it mirrors mod.rs, which defines the constants that are not defined here.

// A warp takes 16 queries.
constexpr int QUERIES_PER_BLOCK = THREADS / 2;

// Of each 16×8 piece of a product, a thread holds two neighbouring columns in rows r and r + 8, which are its two halves.
typedef float Scores[KEYS / 8][4];
INLINE int own_row() { return threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4; }
INLINE int own_column() { return threadIdx.x % 4 * 2; }

struct Operand {
    unsigned short *start;
    i64 batch_stride, head_stride, row_stride;

    INLINE i64 offset(unsigned batch, unsigned head) const { return batch * batch_stride + head * head_stride; }
};

// What one query has gathered from a part of the keys. The sums are relative to a score that is about the largest in that part.
struct Partial {
    float mixed[WIDTH];
    float most, total;
};

// What a mask does to a tile, which is a block's queries with KEYS keys.
enum Cover : unsigned char {
    ALL_HIDDEN,
    // Every number is at most FAINT, as where a model hides keys with the lowest finite number.
    ALL_FAINT,
    VARIED,
    ALL_ZERO,
};

struct Arguments {
    Operand q, k, v, mask, output;
    int heads, heads_per_key_head, queries, keys, width;
    // A mask has one column for each key, or one for all.
    int last_mask_column;
    float scale;
    // If sequences are packed, this counts them, and `mask` holds their bounds.
    int sequences;
    // With HAS_WINDOW, a query sees only the keys that are at most this far away.
    int window;
    // If the keys are split, each query has a `Partial` for each part. Otherwise the mask's tiles may have been surveyed.
    int parts, keys_per_part;
    union {
        Partial *partials;
        Cover *covers;
    };
    const float *factor;
    // With HAS_DROPOUT, each head has `draws_per_head` numbers, for its queries and then for its keys.
    const unsigned *draws;
    unsigned first_key_draw, draws_per_head, threshold;
    // The weights that stay are multiplied by this.
    float boost;

    INLINE const unsigned *draws_of(unsigned batch, unsigned head) const { return draws + (i64(batch) * heads + head) * draws_per_head; }
    INLINE bool keeps(unsigned draw, unsigned other) const { return !HAS_DROPOUT || draw * other >= threshold; }
};

#define HIDDEN __uint_as_float(0xFF800000)
constexpr float FAINT = -1e30f;

INLINE float addend(Boolean is_seen) { return hold(is_seen) ? 0 : HIDDEN; }
template <typename T> INLINE float addend(T number) { return hold(number); }

// A query that may see no key gives zeros, unless the softmax is a plain one, where 0 times infinity gives NaN.
INLINE float share_of(float total) { return total == 0 && !HAS_PLAIN_SOFTMAX ? 0 : 1 / total; }

// The covers come in rows, one for each block of queries in each entry of the batch, as far as the mask differs between those.
INLINE int rows_of_covers(const Arguments &arguments) {
    return arguments.mask.row_stride ? (arguments.queries + QUERIES_PER_BLOCK - 1) / QUERIES_PER_BLOCK : 1;
}
INLINE int covers_in_a_row(const Arguments &arguments) { return (arguments.keys + KEYS - 1) / KEYS; }

INLINE const Cover *covers_of(const Arguments &arguments, unsigned batch, int block) {
    unsigned row = (arguments.mask.batch_stride ? batch * rows_of_covers(arguments) : 0) + (arguments.mask.row_stride ? block : 0);
    return arguments.covers + i64(row) * covers_in_a_row(arguments);
}
