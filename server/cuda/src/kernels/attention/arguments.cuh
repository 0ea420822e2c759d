// What the kernels of attention share. All of it mirrors mod.rs.

constexpr int THREADS = 128;
constexpr int QUERIES_PER_BLOCK = 64;

struct Operand {
    unsigned short *start;
    i64 batch_stride, head_stride, row_stride;

    INLINE i64 offset(unsigned batch, unsigned head) const { return batch * batch_stride + head * head_stride; }
};

// What one query has gathered from a part of the keys. The sums are relative to the largest score in that part.
struct Partial {
    float mixed[WIDTH];
    float most, total;
};

struct Arguments {
    Operand q, k, v, mask, output;
    int heads, heads_per_key_head, queries, keys, width;
    // A mask has one column for each key, or one for all.
    int last_mask_column;
    float scale;
    // If sequences are packed, this counts them, and `mask` holds their bounds.
    int sequences;
    // If the keys are split, each query has a `Partial` for each part.
    int parts, keys_per_part;
    Partial *partials;
};

#define HIDDEN __uint_as_float(0xFF800000)

// A query that may see no key gives zeros, unless the softmax is a plain one, where 0 times infinity gives NaN.
INLINE float share_of(float total) { return total == 0 && !HAS_PLAIN_SOFTMAX ? 0 : 1 / total; }
