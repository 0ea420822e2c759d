// Reductions and scans over the threads that share a line.

template <typename T> INLINE T lowest() {
    if constexpr (IS_FLOAT<T>) return -__uint_as_float(0x7F800000);
    else return T(u64(IS_SIGNED<T>) << (8 * sizeof(T) - 1));
}

// Each of these is what a reduction knows of a part of a line.
template <typename T> struct Total {
    T value;
    static INLINE Total none() { return {0}; }
    static INLINE Total of(T x, Index) { return {x}; }
    INLINE Total with(Total other) const { return {Add<false>(value, other.value)}; }
    INLINE T result() const { return value; }
};

template <typename T> struct Largest {
    T value;
    static INLINE Largest none() { return {lowest<T>()}; }
    static INLINE Largest of(T x, Index) { return {x}; }
    INLINE Largest with(Largest other) const {
#if __CUDA_ARCH__ >= 800
        if constexpr (IS_FLOAT<T> && sizeof(T) == 4) {
            float both;
            asm("max.NaN.f32 %0, %1, %2;" : "=f"(both) : "f"(value), "f"(other.value));
            return {both};
        }
#endif
        return {larger(value, other.value)};
    }
    INLINE T result() const { return value; }
};

template <typename T, bool TAKES_LAST> struct PositionOfLargest {
    T value;
    Index position;
    static INLINE PositionOfLargest none() { return {lowest<T>(), TAKES_LAST ? Index(-1) : Index(~lowest<Index>())}; }
    static INLINE PositionOfLargest of(T x, Index position) { return {x, position}; }
    static INLINE bool exceeds(T x, T y) { return !(x <= y) && y == y; }
    INLINE PositionOfLargest with(PositionOfLargest other) const {
        bool wins_a_tie = TAKES_LAST ? other.position > position : other.position < position;
        bool wins = wins_a_tie ? !exceeds(value, other.value) : exceeds(other.value, value);
        return {wins ? other.value : value, wins ? other.position : position};
    }
    INLINE i64 result() const { return position; }
};

// Takes in any number of parts, one after another.
template <typename Part, bool TAKES_MANY = true> struct Running {
    Part so_far = Part::none();
    INLINE void add(Part part) { so_far = so_far.with(part); }
    INLINE Part total() const { return so_far; }
};

// A sum keeps what rounding drops, so that its error does not grow with the length of the line.
template <typename T> struct Running<Total<T>, true> {
    T sum = 0, lost = 0;
    INLINE void add(Total<T> part) {
        T next = Add<false>(sum, part.value);
        if constexpr (IS_FLOAT<T>) lost += (sum - (next - (next - sum))) + (part.value - (next - sum));
        sum = next;
    }
    // Past an infinity, the lost part is NaN.
    INLINE Total<T> total() const { return {lost == lost ? sum + lost : sum}; }
};

template <typename Part, int N> INLINE Part pairwise(Part (&parts)[N]) {
    FOR(level, 6) FOR(i, N) if (i % (2 << level) == 0 && i + (1 << level) < N) parts[i] = parts[i].with(parts[i + (1 << level)]);
    return parts[0];
}

template <typename T> INLINE T from_lane(T value, int lane) {
    union { T value; unsigned words[sizeof(T) / 4]; } both;
    both.value = value;
    FOR(word, sizeof(T) / 4) both.words[word] = __shfl_sync(~0u, both.words[word], lane);
    return both.value;
}

// The THREADS_PER_LINE threads of a line lie SPACING apart in their block.
template <int THREADS_PER_LINE, int SPACING> struct Team {
    static constexpr int SPAN = THREADS_PER_LINE * SPACING;
    static constexpr int SPAN_IN_WARP = SPAN < WARP ? SPAN : WARP;
    // A warp has this many lines whose teams go on in other warps, and a team has threads in this many warps.
    static constexpr int LINES_IN_WARP = SPACING < WARP ? SPACING : WARP;
    static constexpr int WARP_SPACING = SPACING < WARP ? WARP : SPACING;
    static constexpr int WARPS = SPAN > WARP_SPACING ? SPAN / WARP_SPACING : 1;

    static INLINE int own_warp() { return threadIdx.x / WARP_SPACING % WARPS; }

    // Returns where that warp of this thread's team leaves its part in shared memory.
    static INLINE int slot(int warp) {
        int thread = threadIdx.x + (warp - own_warp()) * WARP_SPACING;
        return thread / WARP * LINES_IN_WARP + thread % LINES_IN_WARP;
    }

    template <typename Part, int N> static INLINE Part *publish(const Part (&parts)[N], u64 *shared) {
        Part *slots = reinterpret_cast<Part *>(shared);
        // Nobody may still be reading what the previous call left there.
        __syncthreads();
        if (threadIdx.x % WARP < LINES_IN_WARP) FOR(i, N) slots[i * SLOTS + slot(own_warp())] = parts[i];
        __syncthreads();
        return slots;
    }

    // Gives every thread of the team the result of all of their parts.
    template <typename Part, int N> static INLINE void combine(Part (&parts)[N], u64 *shared) {
        int lane = threadIdx.x % WARP;
        FOR(level, 5) if (SPACING << level < SPAN_IN_WARP) FOR(i, N) parts[i] = parts[i].with(from_lane(parts[i], lane ^ SPACING << level));
        if constexpr (WARPS > 1) {
            Part *slots = publish(parts, shared);
            if constexpr (SPACING == 1) {
                FOR(i, N) parts[i] = slots[i * SLOTS + slot(lane % WARPS)];
                FOR(level, 5) if (1 << level < WARPS) FOR(i, N) parts[i] = parts[i].with(from_lane(parts[i], lane ^ 1 << level));
            } else {
                FOR(i, N) {
                    Part all[WARPS];
                    FOR(warp, WARPS) all[warp] = slots[i * SLOTS + slot(warp)];
                    parts[i] = pairwise(all);
                }
            }
        }
    }

    // Makes each part the total of the whole team, and gives in `before` that of the threads ahead of this one.
    template <typename Part, int N> static INLINE void scan(Part (&parts)[N], Part (&before)[N], u64 *shared) {
        int lane = threadIdx.x % WARP;
        FOR(i, N) before[i] = Part::none();
        FOR(level, 5) if (SPACING << level < SPAN_IN_WARP) FOR(i, N) {
            Part other = from_lane(parts[i], lane ^ SPACING << level);
            if (lane & SPACING << level) before[i] = before[i].with(other);
            parts[i] = parts[i].with(other);
        }
        if constexpr (WARPS > 1) {
            Part *slots = publish(parts, shared);
            FOR(i, N) {
                parts[i] = Part::none();
                FOR(warp, WARPS) {
                    if (warp == own_warp()) before[i] = before[i].with(parts[i]);
                    parts[i] = parts[i].with(slots[i * SLOTS + slot(warp)]);
                }
            }
        }
    }

    static constexpr int SLOTS = THREADS / WARP * LINES_IN_WARP;
};
