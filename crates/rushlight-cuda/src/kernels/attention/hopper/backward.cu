// Attention's gradient, from weights that are computed again from the log-sum-exp. Whichever side the rows are,
//     scores = own[0] swept[0]ᵀ, from q and k         d_weights = own[1] swept[1]ᵀ, from d_output and v
//     by_slopes += d_scores swept[0]                  by_weights += weights swept[1]
// The kernel by query runs first, and gives dq from the slopes. The one by key gives dk from the slopes and dv from the
// weights. For large heads the registers hold only one of those, so it runs once for each. On long rows the one by key
// may run alone, and give dq as well (WITH_DQ).

// A row past the end gets an infinite one, and so no weights.
INLINE void load_log_sums(float (&log_sums)[2], const Arguments& args, Place place) {
    EACH(lower, 2) {
        const u32 query = place.top + Worker::line(lower);
        log_sums[lower] = query < args.queries ? global(args.log_sum_exp)[query_number(args, place.entry, place.head, query)] : INFINITE;
    }
}

// `d_output · output` of a row. Both tiles are swizzled alike, so the dot product may take their vectors in any order;
// in this one, neighbouring rows start in different halves of the banks.
INLINE float mean_d_weight(const Worker& worker, u32 lower) {
    const u32 line = Worker::line(lower);
    float sum = 0.0f;
    EACH(i, 2 * BOXES) {
        // The four threads of a row take half a line at a time. The output's tile lies right behind that of its
        // gradient.
        const u32 at = worker.own(1) + i / 2 * BOX_BYTES + line * LINE + ((i ^ line) % 2 * 4 + lane() % 4) * 16;
        u32 a[4], b[4];
        load_shared(a, at), load_shared(b, at + TILE_BYTES);
        EACH(word, 4) EACH(high, 2) sum = fmaf(half_of(a[word], high), half_of(b[word], high), sum);
    }
    return row_sum(sum);
}

// Writes a result, or leaves it in f32 if it is one of several parts. `which` is 0 for dk and 1 for dv.
INLINE void finish(const Vectors& sums, float factor, const Worker& worker, const Heads& to, u32 which) {
    const Arguments& args = worker.args;
    if (!BY_KEY || args.parts == 1) return worker.write(sums, {factor, factor}, to);
    const u64 part = (u64)(which * args.batch + worker.place.entry) * own_heads(args) + worker.place.head;
    EACH(lower, 2) {
        float2* const vector = (float2*)(global(args.part_sums) + (part * args.keys + worker.row(lower)) * HEAD_SIZE) + lane() % 4;
        if (worker.row(lower) < args.keys) EACH(i, HEAD_SIZE / 8) {
            vector[4 * i] = make_float2(factor * sums[4 * i + 2 * lower], factor * sums[4 * i + 2 * lower + 1]);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) $name(const __grid_constant__ Arguments args, const __grid_constant__ Maps maps) {
    // Where both ways are launched, the one that `fixed_point.cu` has not chosen ends at once.
    if (HAS_RIVAL && (*args.sweeps_twice != 0) == WITH_DQ) return;
    // Of the slopes that are left for dq.
    Ring<2> left;
    float scale, steepness, factor;
    // Loaded a block ahead, so that nobody waits for them.
    float log_sums[2];
    bool is_first = true;
    const auto begin = [&]() INLINED {
        scale = *args.scale, steepness = CAPPED ? scale / *args.cap : 0.0f, factor = (CAPPED ? *args.cap : scale) * LOG2_E;
    };
    run(args, maps, begin, [&](Worker& worker) INLINED {
        // The log-sums and the means of the thread's rows, if those are queries.
        float own_terms[2][2];
        if (!BY_KEY) {
            if (is_first) load_log_sums(log_sums, args, worker.place);
            is_first = false;
            EACH(lower, 2) own_terms[1][lower] = mean_d_weight(worker, lower);
            EACH(lower, 2) own_terms[0][lower] = log_sums[lower] * LOG2_E;
            if (lane() % 4 == 0 && worker.place.top < args.queries) {
                float* const terms = terms_at(args, worker.place.entry, worker.place.head, worker.place.top);
                EACH(which, 2) EACH(lower, 2) terms[64 * which + place_of_term(Worker::line(lower))] = own_terms[which][lower];
            }
            Place next = worker.next_place();
            next.top += 64 * worker.group;
            if (!worker.is_last) load_log_sums(log_sums, args, next);
        }

        Vectors by_slopes = {}, by_weights = {};
        Shares shares = {worker};
        worker.sweep([&](auto span) INLINED {
            constexpr int WIDTH = decltype(span)::WIDTH;
            // A run of 64 queries has 256 bytes of each term, of which sixteen queries have 64 and the thread 16.
            u32 words[WIDTH / 16][4];
            const auto load_terms = [&](u32 which, u32 run) INLINED {
                if (BY_KEY) EACH(i, 4) load_shared(words[4 * run + i], span.terms + (2 * run + which) * 256 + i * 64 + lane() % 4 * 16);
            };
            // Calls `use` with the index of each score and the term `which` of its query. Shared memory is slow while
            // products read it, so the first run sets out before the wait for those, where that is faster.
            constexpr bool AHEAD = !WITH_DQ && !CAPPED;
            const auto with_terms = [&](u32 which, auto use) INLINED {
                if (!AHEAD) load_terms(which, 0);
                if (WIDTH > 64) load_terms(which, 1);
                // Score `i` of eight is in the eighth `i / 4`, the row `i / 2 % 2` and the column `i % 2`.
                EACH(sixteen, WIDTH / 16) EACH(i, 8) {
                    use(8 * sixteen + i, BY_KEY ? __uint_as_float(words[sixteen][i / 4 * 2 + i % 2]) : own_terms[which][i / 2 % 2]);
                }
            };
            float weights[WIDTH / 2], slopes[WIDTH / 2];
            begin_products();
            worker.pair_up(weights, 0, span);
            if (WITH_SLOPES) worker.pair_up(slopes, 1, span);
            const Kept<WIDTH> kept(worker, span);
            const auto center_slopes = [&]() INLINED {
                if (AHEAD) load_terms(1, 0);
                wait_for_products<0>();
                settle(slopes);
                with_terms(1, [&](int i, float mean) { slopes[i] = kept.of(i, slopes[i] * BOOST) - mean; });
            };
            if (AHEAD) load_terms(0, 0);
            worker.take_turn();
            // Only the scores are needed yet, so the second product runs on beside their exponentials.
            wait_for_products<WITH_SLOPES>();
            settle(weights);
            // A cap's own slope needs the scores, which the weights are about to replace.
            if (CAPPED) EACH(i, WIDTH / 2) weights[i] = quick_tanh(weights[i] * steepness);
            if (CAPPED && WITH_SLOPES) {
                center_slopes();
                EACH(i, WIDTH / 2) slopes[i] *= fmaf(-weights[i], weights[i], 1.0f);
            }
            with_terms(0, [&](int i, float log_sum) { weights[i] = quick_exp2(fmaf(weights[i], factor, -log_sum)); });
            settle(weights);
            worker.pass_turn();
            // This also replaces the infinite weights of a query that sees no key.
            worker.hide_unseen(weights, span, 0.0f);
            if (!CAPPED && WITH_SLOPES) center_slopes();

            u32 slope_pairs[WIDTH / 4], weight_pairs[WIDTH / 4];
            EACH(i, WIDTH / 4) {
                const float low = weights[2 * i], high = weights[2 * i + 1];
                if (WITH_SLOPES) slope_pairs[i] = pair_of(low * slopes[2 * i], high * slopes[2 * i + 1]);
                if (WITH_WEIGHTS) weight_pairs[i] = pair_of(kept.of(2 * i, low), kept.of(2 * i + 1, high));
            }
            const auto settle_all = [&]() INLINED {
                if (WITH_SLOPES) settle(slope_pairs), settle(by_slopes);
                if (WITH_WEIGHTS) settle(weight_pairs), settle(by_weights);
            };
            if constexpr (WITH_DQ && WIDTH == 64) shares.await_slopes(left), shares.leave(slope_pairs, left);
            settle_all();
            begin_products();
            // For a block's first span this multiplies what happens to lie there, and the result is dropped.
            float dq[32];
            if (WITH_DQ) shares.start(dq, left);
            if (WITH_SLOPES) add_weighted(by_slopes, slope_pairs, 0, span);
            if (WITH_WEIGHTS) add_weighted(by_weights, weight_pairs, 1, span);
            end_products();
            if (WITH_DQ) {
                const auto factors = shares.load_factors();
                wait_for_products<1>();
                worker.give_up(worker.memory.left(left.stage));
                left.advance();
                shares.add_to_totals(dq, factors);
                shares.totals = &totals_of(args, worker.place.entry, span.query_head, span.first);
            }
            wait_for_products<0>();
            settle_all();
        });
        if (WITH_DQ) {
            shares.await_slopes(left);
            float dq[32];
            begin_products();
            shares.start(dq, left);
            const auto factors = shares.load_factors();
            wait_for_products<0>();
            shares.add_to_totals(dq, factors);
        }
        worker.give_up(worker.memory.slot_emptied(worker.slots.stage));
        if (WITH_SLOPES) finish(by_slopes, scale, worker, BY_KEY ? args.dk : args.dq, 0);
        if (WITH_WEIGHTS) finish(by_weights, BOOST, worker, args.dv, 1);
    });
}
