// What the gradient's kernels leave for each other.

// Two terms of each query: those of 64 queries lie together, their log-sums and then their means. Each head has room for
// one more such run, which a wide span may fetch and not use.
INLINE float* terms_at(const Arguments& args, u32 entry, u32 head, u32 query) {
    const u32 runs = (args.queries + 63) / 64 + 1;
    return global((float*)args.terms) + ((u64)(entry * args.heads + head) * runs + query / 64) * 128;
}

// Where a query's term lies among 64. A thread by key holds the columns 2t and 2t + 1 of every eight, so of each sixteen
// queries its four are put side by side, and one load gets them.
INLINE u32 place_of_term(u32 query) {
    const u32 sixteen = query % 64 / 16, eighth = query / 8 % 2, thread = query % 8 / 2;
    return 16 * sixteen + 4 * thread + 2 * eighth + query % 2;
}

// The rest is for dq in fixed point, which `fixed_point.cu` explains.

// Of a key head, for each element.
struct Peaks {
    // One over the largest magnitude among the keys, at `place_of_factor`.
    float key_factors[128];
    // The largest magnitude among the values.
    float values[128];
};

// A thread that multiplies holds the elements 2t and 2t + 1 of every eight in its box. They are put side by side.
INLINE u32 place_of_factor(u32 element) { return element / 64 * 64 + element % 8 / 2 * 16 + element % 64 / 8 * 2 + element % 2; }

// The dq of 64 queries of one head.
struct Totals {
    // In the order in which the sweep holds them: by box and warp, then a thread's pairs of sums, then its lane.
    int2 pairs[8][16][WARP];
    float query_factors[64];
};

INLINE Peaks& peaks_of(const Arguments& args, u32 entry, u32 kv_head) {
    return global((Peaks*)args.peaks)[entry * args.kv_heads + kv_head];
}

INLINE Totals& totals_of(const Arguments& args, u32 entry, u32 head, u32 query) {
    return global((Totals*)args.totals)[(entry * args.heads + head) * ((args.queries + 63) / 64) + query / 64];
}
