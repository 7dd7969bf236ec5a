// Attention's output and log-sum-exp, with a softmax that is corrected as the keys come in.

struct Scaling { float scale, steepness, factor; };

// A warpgroup's rows on their way over the keys.
struct Rows {
    Worker& worker;
    const Scaling scaling;
    Vectors sums = {};
    // `totals` has only the thread's own columns until the end.
    float shifts[2] = {-INFINITE, -INFINITE}, totals[2] = {};

    // Waits for the ring's stage, whose first column is `col`.
    template <int WIDTH> INLINE Span<WIDTH> await_span(i32 col) const {
        wait_for(worker.memory.filled(worker.ring.stage), worker.ring.parity);
        return {worker.place.head, col, worker.memory.swept(worker.ring.stage, 0), 0};
    }

    // Turns scores into exponentials relative to new shifts, and gives the factors by which all earlier ones fade.
    template <int WIDTH> INLINE void exponentiate(float (&scores)[WIDTH / 2], float (&fading)[2], const Span<WIDTH>& span) {
        settle(scores);
        if (CAPPED) {
            EACH(i, WIDTH / 2) scores[i] = quick_tanh(scores[i] * scaling.steepness);
        } else if (scaling.scale < 0.0f) {
            // The highest product is the highest score only under a positive factor.
            EACH(i, WIDTH / 2) scores[i] = -scores[i];
            settle(scores);
        }
        worker.hide_unseen(scores, span, -INFINITE);
        float shift[2];
        EACH(lower, 2) {
            // Two chains of comparisons take half as long as one.
            float highest[2] = {scores[2 * lower], scores[2 * lower + 1]};
            EACH(eighth, WIDTH / 8 - 1) EACH(i, 2) highest[i] = fmaxf(highest[i], scores[4 * eighth + 4 + 2 * lower + i]);
            const float raised = fmaxf(shifts[lower], row_max(fmaxf(highest[0], highest[1])) * scaling.factor);
            // While a row has seen no key, its weights are 0 and not NaN.
            shift[lower] = raised == -INFINITE ? 0.0f : raised;
            fading[lower] = quick_exp2(shifts[lower] - shift[lower]);
            shifts[lower] = raised;
        }
        EACH(i, WIDTH / 2) scores[i] = quick_exp2(fmaf(scores[i], scaling.factor, -shift[i / 2 % 2]));
        EACH(lower, 2) totals[lower] *= fading[lower];
        // Pairs of scores lie in the upper and the lower row by turns.
        EACH(i, WIDTH / 4) totals[i % 2] += scores[2 * i] + scores[2 * i + 1];
        settle(scores);
        worker.pass_turn();
    }

    // Takes in the next span, and leaves its weights. If it OVERLAPS, the `weights` of the span before, at
    // `earlier_stage`, are still to be multiplied. That product then runs beside these exponentials.
    template <bool OVERLAPS, int WIDTH> INLINE void weigh(u32 (&weights)[WIDTH / 4], i32 col, u32 earlier_stage) {
        const Span<WIDTH> span = await_span<WIDTH>(col);
        float scores[WIDTH / 2], fading[2];
        begin_products();
        worker.pair_up(scores, 0, span);
        if (OVERLAPS) start_adding<WIDTH>(weights, earlier_stage);
        const Kept<WIDTH> kept(worker, span);
        worker.take_turn();
        // Batches end in their order, and that of the scores was started first.
        wait_for_products<OVERLAPS>();
        exponentiate(scores, fading, span);
        if (OVERLAPS) finish_adding<WIDTH>(weights, earlier_stage);

        // The product before has ended, so its weights may be replaced and its sums may fade.
        EACH(i, WIDTH / 4) weights[i] = pair_of(kept.of(2 * i, scores[2 * i]), kept.of(2 * i + 1, scores[2 * i + 1]));
        EACH(i, 32 * BOXES) sums[i] *= fading[i / 2 % 2];
        settle(weights), settle(sums);
    }

    template <int WIDTH> INLINE void start_adding(const u32 (&weights)[WIDTH / 4], u32 stage) {
        add_weighted(sums, weights, 1, Span<WIDTH>{0, 0, worker.memory.swept(stage, 0), 0});
        end_products();
    }

    template <int WIDTH> INLINE void finish_adding(u32 (&weights)[WIDTH / 4], u32 stage) {
        wait_for_products<0>();
        settle(weights), settle(sums);
        worker.give_up(worker.memory.emptied(stage));
    }

    // Takes in the spans from `col` that start before `end`, of which there is at least one. Unless they
    // are PIPELINED it takes just one.
    template <int WIDTH, bool PIPELINED> INLINE void take_spans(i32& col, i32 end) {
        u32 weights[WIDTH / 4], stage = worker.ring.stage;
        weigh<false, WIDTH>(weights, col, 0);
        col += SPAN, worker.ring.advance();
        _Pragma("unroll 1") for (; PIPELINED && col < end; col += SPAN, worker.ring.advance()) {
            weigh<true, WIDTH>(weights, col, stage);
            stage = worker.ring.stage;
        }
        begin_products();
        start_adding<WIDTH>(weights, stage);
        // The queries and their record are no longer needed after the last span.
        if (col >= worker.by_some.end) worker.give_up(worker.memory.slot_emptied(worker.slots.stage));
        finish_adding<WIDTH>(weights, stage);
    }

    // Lets the spans pass that start before `end`, which only other warpgroups see.
    INLINE void skip_spans(i32& col, i32 end) {
        _Pragma("unroll 1") for (; col < end; col += SPAN, worker.ring.advance()) {
            await_span<SPAN>(col);
            worker.take_turn(), worker.pass_turn();
            worker.give_up(worker.memory.emptied(worker.ring.stage));
        }
    }

    INLINE void sweep() {
        const Range cols = worker.swept_cols(), seen = worker.by_some;
        i32 col = cols.start;
        if (seen.start < seen.end) {
            // Those that end before the first column that a row sees.
            skip_spans(col, seen.start - (i32)SPAN + 1);
            // The last span is narrow if no row sees its second half.
            const i32 wide_end = seen.end - (i32)SPAN + 64;
            _Pragma("unroll 1") while (col < wide_end) take_spans<SPAN, PIPELINES>(col, wide_end);
            if (SPAN > 64 && col < seen.end) take_spans<64, false>(col, seen.end);
        } else {
            // `take_spans` does not run, and the slot still needs this warpgroup's arrivals.
            worker.give_up(worker.memory.slot_emptied(worker.slots.stage));
        }
        skip_spans(col, cols.end);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) $name(const __grid_constant__ Arguments args, const __grid_constant__ Maps maps) {
    Scaling scaling;
    const auto begin = [&]() INLINED {
        const float scale = *args.scale;
        // A factor of 0 would turn a hidden score into NaN.
        const float factor = CAPPED ? *args.cap * LOG2_E : scale == 0.0f ? 1e-37f : fabsf(scale) * LOG2_E;
        scaling = {scale, CAPPED ? scale / *args.cap : 0.0f, factor};
    };
    run(args, maps, begin, [&](Worker& worker) INLINED {
        Rows rows = {worker, scaling};
        rows.sweep();

        const u32 head = worker.place.head;
        const float sink = SINKS ? args.sinks[head] * LOG2_E : -INFINITE;
        float factors[2];
        EACH(lower, 2) {
            const Softmax softmax(rows.shifts[lower], row_sum(rows.totals[lower]), sink);
            factors[lower] = softmax.factor;
            if (lane() % 4 == 0 && worker.row(lower) < args.queries) {
                args.log_sum_exp[query_number(args, worker.place.entry, head, worker.row(lower))] = softmax.log_sum;
            }
        }
        worker.write(rows.sums, factors, args.output);
    });
}
