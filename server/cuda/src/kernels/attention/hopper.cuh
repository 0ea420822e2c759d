// The two products of attention on the tensor cores of sm_90a, where four warps make each product together.

static_assert(KEYS == 64);
// A tile is cut into panels of this many columns, whose rows have 128 bytes.
constexpr int PANEL = 64;

template <int ROWS> struct alignas(1024) Panels {
    unsigned short panels[WIDTH / PANEL][ROWS][PANEL];

    // The tensor cores expect the 16-byte pieces of each row in this order, which puts those of a column in different banks.
    INLINE unsigned short *at(unsigned row, unsigned column) { return &panels[column / PANEL][row][column % PANEL ^ row % 8 * 8]; }

    // Describes to the tensor cores the matrix that starts there, in a row that is a multiple of 8.
    INLINE u64 matrix(unsigned row, unsigned column) {
        constexpr unsigned EIGHT_ROWS = 8 * 128 / 16;
        constexpr unsigned SWIZZLED_BY_128_BYTES = 1 << 30;
        unsigned start = unsigned(__cvta_generic_to_shared(this)) / 16 % (1 << 14) | EIGHT_ROWS << 16;
        return u64(EIGHT_ROWS | SWIZZLED_BY_128_BYTES) << 32 | start + ((column / PANEL * ROWS + row) * PANEL + column % PANEL) / 8;
    }
};

typedef Panels<KEYS> Tile;

INLINE Tile *shared_tiles() {
    extern __shared__ Tile tiles[];
    return tiles;
}

// Past this, the tiles that were fetched can be read, and nobody reads the others any more.
INLINE void await_tiles() {
    await_own_copies();
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
}

// The rows of an operand that a block keeps, such as its queries. They lie in a slot behind the tiles.
template <int SLOT> struct OwnRows {
    INLINE OwnRows(const unsigned short *start, i64 stride, int rows, int columns) {
        Fetcher(start, stride, rows, columns).fetch<QUERIES_PER_BLOCK>(panels(), 0);
    }

    static INLINE Panels<QUERIES_PER_BLOCK> &panels() { return reinterpret_cast<Panels<QUERIES_PER_BLOCK> *>(shared_tiles() + 4)[SLOT]; }
};

// A product has 64×64 sums, over 16 terms.
#define MULTIPLY "wgmma.mma_async.sync.aligned.m64n64k16.f32." ELEMENT "." ELEMENT \
    " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, "
#define SUMS_OF(TILE) "+f"(sums[TILE][0]), "+f"(sums[TILE][1]), "+f"(sums[TILE][2]), "+f"(sums[TILE][3])
#define SUMS SUMS_OF(0), SUMS_OF(1), SUMS_OF(2), SUMS_OF(3), SUMS_OF(4), SUMS_OF(5), SUMS_OF(6), SUMS_OF(7)

// The terms run along the rows of both matrices in memory.
template <int ADDS_TO_SUMS> INLINE void multiply(float (*sums)[4], u64 a, u64 b) {
    asm volatile(MULTIPLY "%32, %33, %34, 1, 1, 0, 0;" : SUMS : "l"(a), "l"(b), "n"(ADDS_TO_SUMS));
}

// The terms run down the columns of b.
INLINE void multiply(float (*sums)[4], const unsigned (&a)[4], u64 b) {
    asm volatile(MULTIPLY "{%32,%33,%34,%35}, %36, 1, 1, 1, 1;" : SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// The compiler does not know that a product goes on writing its sums, and must not move their uses past this point.
template <int TILES> INLINE void pin(float (&sums)[TILES][4]) {
    FOR(tile, TILES) asm volatile("" : SUMS_OF(tile) : : "memory");
}

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int TILES> INLINE void await_products(float (&sums)[TILES][4]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(sums);
}

// The tensor cores work while `meanwhile` runs.
template <int SLOT, typename Work> INLINE void find_scores(Scores &scores, const OwnRows<SLOT> &, Tile &k, Work meanwhile) {
    // The shuffle tells the compiler that all threads of a warp have the same row.
    unsigned row = THREADS > 128 ? __shfl_sync(~0u, threadIdx.x / 128 * 64, 0) : 0;
    begin_products();
    multiply<false>(scores, OwnRows<SLOT>::panels().matrix(row, 0), k.matrix(0, 0));
    FOR(part, WIDTH / 16) if (part > 0) multiply<true>(scores, OwnRows<SLOT>::panels().matrix(row, 16 * part), k.matrix(0, 16 * part));
    end_products();
    meanwhile();
    await_products(scores);
}

INLINE void mix(float (&mixed)[WIDTH / 8][4], const unsigned (&weights)[KEYS / 16][4], Tile &v) {
    pin(mixed);
    begin_products();
    FOR(part, KEYS / 16) FOR(panel, WIDTH / PANEL) multiply(mixed + 8 * panel, weights[part], v.matrix(16 * part, PANEL * panel));
    end_products();
    await_products(mixed);
}
