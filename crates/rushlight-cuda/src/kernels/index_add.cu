// Adds rows of values to the rows of a target that indices name, in an order that never changes.
//
// A stable radix sort lists the entries by index. Threads then add up chunks of that list, so a
// frequent index costs no more than a rare one.

struct Step {
    float* target;
    const i64* indices;
    const float* values;
    char* workspace;

    template <class T> INLINE T* scratch(u64 offset) const { return (T*)(workspace + offset); }

    // The entry at `place` in the list, as sorted so far.
    INLINE Count entry(Count place) const { return SORTED_DIGITS == 0 ? place : scratch<Count>(ORDER)[place]; }

    // A digit has THREADS values. The remainder keeps the shift below 64 in the launches that have no digit left to
    // sort.
    INLINE u32 next_digit(Count entry) const { return (u64)indices[entry] >> SORTED_DIGITS * DIGIT_BITS % 64 & THREADS - 1; }
};

// The sum of `x` over the earlier threads of the block. It adds the sum over all to `total`.
INLINE Count sum_before(Count x, Count& total) {
    __shared__ Count by_warp[THREADS / WARP];
    Count through = x;
    // Each round doubles the run of lanes that `through` sums, until it reaches back to the warp's first.
    EACH(bit, 5) {
        const Count earlier = __shfl_up_sync(WHOLE_WARP, through, 1 << bit);
        if (threadIdx.x % WARP >= 1u << bit) through += earlier;
    }
    if (threadIdx.x % WARP == WARP - 1) by_warp[threadIdx.x / WARP] = through;
    __syncthreads();
    EACH(warp, THREADS / WARP) {
        if (warp < threadIdx.x / WARP) through += by_warp[warp];
        total += by_warp[warp];
    }
    // The next call overwrites `by_warp`.
    __syncthreads();
    return through - x;
}

// A block per tile of the list counts how often each digit occurs in it.
INLINE void count_digits(Step step) {
    __shared__ u32 counts[THREADS];
    const Count place = (Count)blockIdx.x * THREADS + threadIdx.x;
    counts[threadIdx.x] = 0;
    __syncthreads();
    if (place < COUNT) atomicAdd(&counts[step.next_digit(step.entry(place))], 1u);
    __syncthreads();
    step.scratch<Count>(TILE_COUNTS)[threadIdx.x * TILES + blockIdx.x] = counts[threadIdx.x];
}

// A block per digit turns each tile's count into the count of the tiles before it.
INLINE void scan_counts(Step step) {
    Count* const counts = step.scratch<Count>(TILE_COUNTS) + blockIdx.x * TILES;
    Count total = 0;
    for (Count start = 0; start < TILES; start += THREADS) {
        const Count tile = start + threadIdx.x, before_start = total;
        const Count before = sum_before(tile < TILES ? counts[tile] : 0, total);
        if (tile < TILES) counts[tile] = before_start + before;
    }
    if (threadIdx.x == 0) step.scratch<Count>(DIGIT_COUNTS)[blockIdx.x] = total;
}

// A block per tile moves each entry behind all those with a lower digit, or an equal one and an earlier place.
INLINE void sort_by_digit(Step step) {
    __shared__ Count starts[THREADS / WARP][THREADS];
    const Count place = (Count)blockIdx.x * THREADS + threadIdx.x;
    const bool real = place < COUNT;
    const Count entry = real ? step.entry(place) : 0;
    const u32 digit = step.next_digit(entry), own_warp = threadIdx.x / WARP;

    // The lanes that have this lane's digit are those that agree with it in every bit. The lane's rank is the number of
    // them below it, which keeps the sort stable.
    u32 equals = __ballot_sync(WHOLE_WARP, real);
    EACH(bit, DIGIT_BITS) {
        const u32 ones = __ballot_sync(WHOLE_WARP, digit >> bit & 1);
        equals &= digit >> bit & 1 ? ones : ~ones;
    }
    const u32 rank = __popc(equals & (1u << threadIdx.x % WARP) - 1);

    EACH(warp, THREADS / WARP) starts[warp][threadIdx.x] = 0;
    __syncthreads();
    // The barriers in `sum_before` publish these counts. The thread of each digit then turns them into the place where
    // each warp's entries start.
    if (real && rank == 0) starts[own_warp][digit] = __popc(equals);
    Count total = 0;
    Count start = sum_before(step.scratch<Count>(DIGIT_COUNTS)[threadIdx.x], total);
    start += step.scratch<Count>(TILE_COUNTS)[threadIdx.x * TILES + blockIdx.x];
    EACH(warp, THREADS / WARP) {
        const Count count = starts[warp][threadIdx.x];
        starts[warp][threadIdx.x] = start;
        start += count;
    }
    __syncthreads();
    if (real) step.scratch<Count>(NEXT_ORDER)[starts[own_warp][digit] + rank] = entry;
}

struct alignas(4 * LANES) Floats { float lane[LANES]; };

// A thread adds up each run of equal indices in a chunk of TERMS, for one vector of the columns.
//
// A run that starts inside the chunk goes to the target, where no other thread touches that row.
// The first run may continue an earlier chunk's, so it becomes a term of the next launch instead.
// Term `i` has the index at place `i * SPACING` of the sorted list.
INLINE void add_runs(Step step) {
    constexpr int BATCH = 8;
    constexpr u64 VECTORS = WIDTH / LANES;
    const u64 thread = (u64)blockIdx.x * THREADS + threadIdx.x;
    const u64 chunk = thread / VECTORS, vector = thread % VECTORS;
    if (chunk * CHUNK >= TERMS) return;
    const Count start = chunk * CHUNK, end = TERMS - start < CHUNK ? TERMS : start + CHUNK;
    const Floats* const terms = SPACING == 1 ? (const Floats*)step.values : step.scratch<Floats>(CARRIED);
    Floats* const target = (Floats*)step.target + vector;
    Floats* const carry = step.scratch<Floats>(NEXT_CARRIED) + thread;
    const i64 carried_index = TERMS > CHUNK ? step.indices[step.entry(start * SPACING)] : -1;

    Floats sum = {};
    // Each batch does all of its loads first, so that it waits for memory once.
    for (Count first = start; first < end; first += BATCH) {
        Count entry[BATCH + 1];
        i64 index[BATCH + 1];
        Floats term[BATCH] = {}, old[BATCH] = {};
        EACH(i, BATCH + 1) entry[i] = first + i < end ? step.entry((first + i) * SPACING) : 0;
        EACH(i, BATCH + 1) index[i] = first + i < end ? step.indices[entry[i]] : -1;
        EACH(i, BATCH) if (first + i < end) term[i] = terms[(SPACING == 1 ? entry[i] : first + i) * VECTORS + vector];
        EACH(i, BATCH) if (index[i] != index[i + 1] && index[i] != carried_index) old[i] = target[index[i] * VECTORS];
        EACH(i, BATCH) {
            EACH(l, LANES) sum.lane[l] += term[i].lane[l];
            if (index[i] != index[i + 1]) {
                EACH(l, LANES) sum.lane[l] += old[i].lane[l];
                *(index[i] == carried_index ? carry : target + index[i] * VECTORS) = sum;
                sum = {};
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) $name(float* target, const i64* indices, const float* values, char* workspace) {
    $stage({target, indices, values, workspace});
}
