// Attention's gradient, from weights that are computed again from the log-sum-exp. Whichever side the rows are,
//     scores = own[0] swept[0]ᵀ, from q and k         d_weights = own[1] swept[1]ᵀ, from d_output and v
//     by_slopes += d_scores swept[0]                  by_weights += weights swept[1]
// The kernel by query runs first, and gives dq from the slopes. The one by key gives dk from the slopes and dv from
// the weights; for large heads, paired.cu takes its place.
//
// One kernel could make five products instead of these seven, but would have to add to dq from many blocks at once,
// in an order that changes from run to run.

// Loads the terms of the thread's queries, and leaves them for the kernel by key.
INLINE void find_terms(Terms (&terms)[BLOCKS][2], const Place& place) {
    const Arguments& args = place.args;
    EACH_ROW(block, lower) {
        const u32 query = min(place.row(block, lower), args.queries - 1);
        const auto *output = (const Words<16>*)args.output.at(place.entry, place.head, query);
        const auto *d_output = (const Words<16>*)args.d_output.at(place.entry, place.head, query);
        float sum = 0.0f;
        EACH(i, (HEAD_SIZE + 31) / 32) {
            const u32 number = 4 * i + lane() % 4;
            if (8 * number >= HEAD_SIZE) continue;
            const Words<16> a = output[number], b = d_output[number];
            EACH(word, 4) EACH(high, 2) sum = fmaf(half_of(a.word[word], high), half_of(b.word[word], high), sum);
        }
        terms[block][lower] = {args.log_sum_exp[place.query_number(place.head, query)] * LOG2_E, row_sum(sum)};
    }
    // Apart from the loads, so that those are all in flight at once: the compiler moves none past a store.
    EACH_ROW(block, lower) {
        const u32 query = place.row(block, lower);
        const bool writes = place.slice == 0 && lane() % 4 == 0 && query < args.queries;
        if (writes) args.terms[place.query_number(place.head, query)] = terms[block][lower];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) $name(const __grid_constant__ Arguments args) {
    const Place place(args);
    place.fetch_own(0, BY_KEY ? args.k : args.q);
    place.fetch_own(1, BY_KEY ? args.v : args.d_output);

    const float scale = *args.scale, steepness = CAPPED ? scale / *args.cap : 0.0f;
    const float factor = (CAPPED ? *args.cap : scale) * LOG2_E;
    const u64 dropout_key = DROPS ? *args.dropout_key : 0;
    Terms own_terms[BLOCKS][2];
    if (!BY_KEY) find_terms(own_terms, place);

    OwnRows<HELD_TILES >= 1> first = {place.warp_tile(0)};
    OwnRows<HELD_TILES >= 2> second = {place.warp_tile(1)};
    Vectors by_slopes = {}, by_weights = {};
    place.sweep([&] { first.hold(), second.hold(); }, [&](const Span& span, bool has_unseen) INLINED {
        Scores weights, slopes, bends;
        first.pair_up(weights, span.tiles[0]);
        second.pair_up(slopes, span.tiles[1]);
        place.join_slices(weights), place.join_slices(slopes);

        Terms terms[SPAN / 8][2];
        if (BY_KEY) load_terms(terms, span);
        const auto terms_of = [&](u32 block, u32 eighth, u32 i) { return BY_KEY ? terms[eighth][i % 2] : own_terms[block][i / 2]; };

        EACH_SCORE(block, eighth, i) {
            const float product = weights[block][eighth][i], score = CAPPED ? quick_tanh(product * steepness) : product;
            bends[block][eighth][i] = CAPPED ? fmaf(-score, score, 1.0f) : 1.0f;
            weights[block][eighth][i] = quick_exp2(fmaf(score, factor, -terms_of(block, eighth, i).log_sum));
        }
        // This also replaces the infinite weights of a query that sees no key.
        if (has_unseen) place.hide_unseen(weights, span, 0.0f);
        EACH_SCORE(block, eighth, i) {
            float &weight = weights[block][eighth][i], &slope = slopes[block][eighth][i];
            const bool is_kept = !DROPS || place.keeps(dropout_key, span, block, eighth, i);
            slope = weight * bends[block][eighth][i] * ((is_kept ? slope * BOOST : 0.0f) - terms_of(block, eighth, i).mean);
            if (!is_kept) weight = 0.0f;
        }
        if (BY_KEY) add_weighted(by_weights, weights, span.tiles[1]);
        add_weighted(by_slopes, slopes, span.tiles[0]);
    });
    finish(by_slopes, scale, place, BY_KEY ? args.dk : args.dq, 0);
    if (BY_KEY) finish(by_weights, BOOST, place, args.dv, 1);
}
