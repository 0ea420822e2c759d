// What the two kernels of the gradients share. Each sum belongs to one thread, so they need no atomics.

// What the gradients of K and V need to know of a query.
struct alignas(16) Summary {
    // A weight is 2 to the power of `(score - most) * LOG2_E + log_share`.
    float most, log_share;
    // The weighted mean of the gradients of its weights.
    float mean;
    unsigned draw;
};

struct Gradients : Arguments {
    Operand result, of_result, of_q, of_k, of_v;
    Summary *summaries;

    INLINE int blocks_of_queries() const { return (queries + QUERIES_PER_BLOCK - 1) / QUERIES_PER_BLOCK; }

    // A head has a summary for each query of its blocks, also for those past the last.
    INLINE Summary *summaries_of(unsigned batch, unsigned head) const {
        return summaries + (i64(batch) * heads + head) * blocks_of_queries() * QUERIES_PER_BLOCK;
    }

    INLINE const Mask *mask_row(unsigned batch, unsigned head, int query) const {
        return reinterpret_cast<const Mask *>(mask.start) + mask.offset(batch, head) + min(query, queries - 1) * mask.row_stride;
    }
};

INLINE unsigned short *row_of(const Operand &operand, unsigned batch, unsigned head, int row) {
    return operand.start + operand.offset(batch, head) + row * operand.row_stride;
}
