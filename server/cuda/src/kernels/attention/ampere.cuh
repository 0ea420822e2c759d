// The two products of attention on the tensor cores of sm_80 and later, where each warp works alone.

struct alignas(16) Tile {
    // The padding puts the rows of a matrix in different banks.
    unsigned short rows[KEYS][WIDTH + 8];

    INLINE unsigned short *at(unsigned row, unsigned column) { return &rows[row][column]; }
};

INLINE Tile *shared_tiles() {
    __shared__ Tile tiles[4];
    return tiles;
}

// Past this, the tiles that were fetched can be read, and nobody reads the others any more.
INLINE void await_tiles() {
    await_own_copies();
    __syncthreads();
}

// The rows of an operand that a block keeps, such as its queries. A warp has its own in registers, and repeats the last past the end.
template <int SLOT> struct OwnRows {
    unsigned parts[WIDTH / 16][4];

    INLINE OwnRows(const unsigned short *start, i64 stride, int rows, int columns) {
        FOR(half, 2) {
            const unsigned short *row = start + min(own_row() + 8 * half, rows - 1) * stride + own_column();
            FOR(tile, WIDTH / 8) parts[tile / 2][tile % 2 * 2 + half] = 8 * tile < columns ? __ldg((const unsigned *)(row + 8 * tile)) : 0;
        }
    }
};

// This adds the product of a (16×16) and b (16×8) to the sums.
INLINE void multiply(float (&sums)[4], const unsigned (&a)[4], unsigned b_low, unsigned b_high) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

// Four 8×8 matrices. Each thread names one of their 32 rows.
#define LOAD_MATRICES(FORM, TARGET, ROW)                                              \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0,%1,%2,%3}, [%4];" \
        : "=r"(TARGET[0]), "=r"(TARGET[1]), "=r"(TARGET[2]), "=r"(TARGET[3]) : "r"(unsigned(__cvta_generic_to_shared(ROW))) : "memory")

template <int SLOT, typename Work> INLINE void find_scores(Scores &scores, const OwnRows<SLOT> &q, Tile &k, Work meanwhile) {
    meanwhile();
    unsigned lane = threadIdx.x % WARP;
    FOR(tile, KEYS / 8) FOR(i, 4) scores[tile][i] = 0;
    FOR(tile, KEYS / 8) FOR(part, WIDTH / 32) {
        unsigned b[4];
        LOAD_MATRICES("", b, k.at(8 * tile + lane % 8, 32 * part + lane / 8 * 8));
        FOR(i, 2) multiply(scores[tile], q.parts[2 * part + i], b[2 * i], b[2 * i + 1]);
    }
}

INLINE void mix(float (&mixed)[WIDTH / 8][4], const unsigned (&weights)[KEYS / 16][4], Tile &v) {
    unsigned lane = threadIdx.x % WARP;
    FOR(part, KEYS / 16) FOR(pair, WIDTH / 16) {
        unsigned b[4];
        LOAD_MATRICES(".trans", b, v.at(16 * part + lane % 16, 16 * pair + lane / 16 * 8));
        FOR(i, 2) multiply(mixed[2 * pair + i], weights[part], b[2 * i], b[2 * i + 1]);
    }
}
