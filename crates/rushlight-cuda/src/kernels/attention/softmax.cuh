// The arithmetic of a sweep that does not depend on its instructions. All logarithms are to base 2.

// The columns that a row sees where no ranges are given.
INLINE Range plainly_seen_by(u32 row, u32 cols) {
    if (CAUSAL) return BY_KEY ? Range{(i32)row, (i32)cols} : Range{0, (i32)min(row + 1, cols)};
    return {0, (i32)cols};
}

// Whether dropout keeps a weight, by the same draw as on every other device. `head` is the query's.
INLINE bool is_kept(const Arguments& args, u64 dropout_key, u32 entry, u32 head, u32 row, u32 col) {
    const ScoreCount query = query_number(args, entry, head, BY_KEY ? col : row);
    return random_bits(dropout_key, query * args.keys + (BY_KEY ? row : col)) >= LEAST_KEPT_BITS;
}

// A query whose weights add up to `total` relative to `shift`, with its head's sink joined to them.
struct Softmax {
    // What its sum of weighted values is multiplied by.
    float factor;
    // To the base e.
    float log_sum;

    INLINE Softmax(float own_shift, float own_total, float sink) {
        const float highest = fmaxf(own_shift, sink), shift = highest == -INFINITE ? 0.0f : highest;
        const float fading = quick_exp2(own_shift - shift), total = fmaf(own_total, fading, quick_exp2(sink - shift));
        factor = total == 0.0f ? 0.0f : quick_divide(fading * BOOST, total);
        log_sum = (shift + log2f(total)) * (1.0f / LOG2_E);
    }
};
