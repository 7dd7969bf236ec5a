// Reductions across threads. Each combines in a fixed order, so every run gives the same bits.

struct Sum { template <class T> static INLINE T of(T a, T b) { return add(a, b); } };
struct Max { template <class T> static INLINE T of(T a, T b) { return maximum(a, b); } };
struct Min { template <class T> static INLINE T of(T a, T b) { return minimum(a, b); } };

constexpr u32 TEAM_WARPS = (TEAM + WARP - 1) / WARP;

// Combines the threads of a warp whose numbers differ only in the bits from FROM up to below TO.
template <class Op, u32 FROM, u32 TO, class T> INLINE T butterfly(T x) {
    if constexpr (FROM < TO && FROM < WARP) {
        return butterfly<Op, 2 * FROM, TO>(Op::of(x, __shfl_xor_sync(WHOLE_WARP, x, FROM)));
    } else {
        return x;
    }
}

// A row reduction is `offer`, `team_barrier` and `collect`, so that several can share the barrier.
template <class Op, class T> INLINE T offer(T x, T* by_warp) {
    x = butterfly<Op, 1, TEAM>(x);
    if (TEAM_WARPS > 1 && threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = x;
    return x;
}

INLINE void team_barrier(u32 team) {
    if (TEAM_WARPS == 1) return;
    if (TEAMS == 1) __syncthreads();
    // Each team has a barrier of its own, so no row waits for another.
    else meet_at_barrier(team + 1, TEAM);
}

template <class Op, class T> INLINE T collect(T x, const T* by_warp, u32 team) {
    if (TEAM_WARPS == 1) return x;
    x = by_warp[team * TEAM_WARPS];
    EACH(warp, TEAM_WARPS - 1) x = Op::of(x, by_warp[team * TEAM_WARPS + warp + 1]);
    return x;
}

// Adds up the teams' sums for the vectors from `start` on, and hands each column's total to `write`.
template <class Write> INLINE void finish_column_sums(const float (&sums)[LANES], Col start, float* shared, Write write) {
    constexpr u32 WIDTH = TEAM * LANES;
    // A part is a team of whole warps, or one warp of small teams. Those hold the same columns TEAM lanes apart, and
    // add them up by shuffles first.
    constexpr u32 PART_THREADS = TEAM_WARPS * WARP;
    const u32 part = threadIdx.x / PART_THREADS, member = threadIdx.x % PART_THREADS;
    EACH(lane, LANES) {
        const float sum = butterfly<Sum, TEAM, WARP>(sums[lane]);
        if (member < TEAM) shared[part * WIDTH + member * LANES + lane] = sum;
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < WIDTH && start * LANES + i < COLS; i += THREADS) {
        float total = shared[i];
        EACH(other, THREADS / PART_THREADS - 1) total += shared[(other + 1) * WIDTH + i];
        write(start * LANES + i, total);
    }
    // The next call overwrites `shared`.
    __syncthreads();
}

// Magnitudes are ordered as their bits are, with NaN on top, so the order of the atomics changes nothing.
INLINE void raise_largest(u32* part, float own) {
    // Rounding keeps the order, so rounding the largest value gives the largest of those that were stored. The upper
    // half of a pair is in a float's place, and the mask drops the sign that a NaN may have.
    const u32 bits = butterfly<Max, 1, WARP>((i32)(bf16_pair(0.0f, own) & 0x7fff0000u));
    if (threadIdx.x % WARP == 0) atomicMax(part, bits);
}
