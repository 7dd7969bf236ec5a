// Attention's output and log-sum-exp, with a softmax that is corrected as the keys come in. All logarithms are to base 2.

// A row's weights are taken relative to a score that may lag this far behind its highest. Few spans raise any row's
// by more, so few need the sums rescaled, and a weight of 2^8 is still far from overflowing f16.
constexpr float SLACK = 8.0f;

// Flips the signs of the warp's queries, which both 16-bit types keep in their top bit. Every word is treated alike, so
// the swizzle does not matter.
INLINE void negate_rows(Tile tile) {
    for (u32 word = lane(); word < WARP_ROWS * SLICE_BYTES / 4; word += WARP) {
        shared_at<u32>(tile.start + 4 * word / SLICE_BYTES * PITCH + 4 * word % SLICE_BYTES) ^= 0x80008000u;
    }
    __syncwarp();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) $name(const __grid_constant__ Arguments args) {
    const Place place(args);
    place.fetch_own(0, args.q);

    // The highest product is the highest score only under a positive factor, so a negative scale's sign goes to the
    // queries. A factor of 0 would turn a hidden score into NaN.
    const float scale = *args.scale, steepness = CAPPED ? fabsf(scale) / *args.cap : 0.0f;
    const float factor = CAPPED ? *args.cap * LOG2_E : scale == 0.0f ? 1e-37f : fabsf(scale) * LOG2_E;
    const u64 dropout_key = DROPS ? *args.dropout_key : 0;

    OwnRows<HELD_TILES >= 1> queries = {place.warp_tile(0)};
    Vectors sums = {};
    // `totals` has only the thread's own columns until the end.
    float shifts[BLOCKS][2], totals[BLOCKS][2] = {};
    EACH_ROW(block, lower) shifts[block][lower] = -INFINITE;

    const auto begin = [&] {
        if (scale < 0.0f) negate_rows(queries.tile);
        queries.hold();
    };
    place.sweep(begin, [&](const Span& span, bool has_unseen) INLINED {
        Scores scores;
        queries.pair_up(scores, span.tiles[0]);
        place.join_slices(scores);
        if (CAPPED) EACH_SCORE(block, eighth, i) scores[block][eighth][i] = quick_tanh(scores[block][eighth][i] * steepness);
        if (has_unseen) place.hide_unseen(scores, span, -INFINITE);

        float highest[BLOCKS][2];
        bool any_rises = false;
        EACH_ROW(block, lower) {
            float own = -INFINITE;
            EACH(eighth, SPAN / 8) EACH(i, 2) own = fmaxf(own, scores[block][eighth][2 * lower + i]);
            highest[block][lower] = own * factor;
            any_rises |= highest[block][lower] > shifts[block][lower] + SLACK;
        }
        // A row that does not rise is multiplied by exactly 1, so its bits do not depend on the rows beside it.
        if (__any_sync(WHOLE_WARP, any_rises)) EACH_ROW(block, lower) {
            const float raised = row_max(highest[block][lower]);
            const bool rises = raised > shifts[block][lower] + SLACK;
            const float fading = rises ? quick_exp2(shifts[block][lower] - raised) : 1.0f;
            if (rises) shifts[block][lower] = raised;
            totals[block][lower] *= fading;
            scale_row(sums, block, lower, fading);
        }
        EACH_SCORE(block, eighth, i) {
            // While a row has seen no key, its weights are 0 and not NaN.
            const float shift = shifts[block][i / 2] == -INFINITE ? 0.0f : shifts[block][i / 2];
            float& weight = scores[block][eighth][i];
            weight = quick_exp2(fmaf(weight, factor, -shift));
            totals[block][i / 2] += weight;
            if (DROPS && !place.keeps(dropout_key, span, block, eighth, i)) weight = 0.0f;
        }
        add_weighted(sums, scores, span.tiles[1]);
    });

    const float sink = SINKS ? args.sinks[place.head] * LOG2_E : -INFINITE;
    EACH_ROW(block, lower) {
        const Softmax softmax(shifts[block][lower], row_sum(totals[block][lower]), sink);
        scale_row(sums, block, lower, softmax.factor);
        const u32 query = place.row(block, lower);
        if (place.slice == 0 && lane() % 4 == 0 && query < args.queries) {
            args.log_sum_exp[place.query_number(place.head, query)] = softmax.log_sum;
        }
    }
    place.write(sums, args.output);
}
