// One round of a stable merge sort of each row's positions by their keys.
//
// A row is sorted in runs of RUN, of which only the first KEPT entries are valid. Each thread finds
// where its entry goes when WAYS neighbouring runs become one.

// An integer that orders as the float does. Both zeros become 0, and every NaN the largest.
INLINE i32 ordered(float key) {
    const i32 magnitude = __float_as_int(key) & 0x7fffffff;
    return key != key ? 0x7fffffff : __float_as_int(key) < 0 ? -magnitude : magnitude;
}

INLINE i64 ordered(i64 key) { return key; }

extern "C" __global__ void __launch_bounds__(THREADS) $name(const Key* keys, i64* positions, char* workspace) {
    const u64 thread = (u64)blockIdx.x * THREADS + threadIdx.x, row = thread / COLS;
    const Count place = thread % COLS;
    if (row >= ROWS || place % RUN >= KEPT) return;
    const Count* const order = (const Count*)(workspace + ORDER) + row * COLS;
    const auto entry_at = [&](Count at) { return RUN == 1 ? at : order[at]; };
    const auto key_at = [&](Count at) {
        const auto key = ordered(keys[row * COLS + entry_at(at)]);
        // Inverting the bits reverses the order, and unlike a negation cannot overflow.
        return DESCENDING ? ~key : key;
    };

    const auto key = key_at(place);
    const u64 own_run = place / RUN, first_run = own_run / WAYS * WAYS;
    // The entry's new place is the number of entries that go before it: those of its own run, and those that a
    // bisection finds in each other run. So no thread waits for another.
    u64 rank = place % RUN;
    for (u64 run = first_run; run < first_run + WAYS && run * RUN < COLS; ++run) {
        const Count start = run * RUN;
        Count low = 0, high = run == own_run ? 0 : min(min(RUN, KEPT), COLS - start);
        while (low < high) {
            const Count middle = low + (high - low) / 2;
            const auto other = key_at(start + middle);
            // An equal key goes first if it comes from an earlier run.
            if (other < key || (other == key && run < own_run)) low = middle + 1;
            else high = middle;
        }
        rank += low;
    }
    if (rank >= KEPT) return;
    if (RUN * WAYS >= COLS) positions[row * KEPT + rank] = entry_at(place);
    else ((Count*)(workspace + NEXT_ORDER))[row * COLS + first_run * RUN + rank] = entry_at(place);
}
