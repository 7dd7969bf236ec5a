// Attention's output and log-sum-exp, with a softmax that is corrected as the keys come in.

extern "C" __global__ void __launch_bounds__(THREADS, 1) $name(const __grid_constant__ Arguments args, const __grid_constant__ Maps maps) {
    float scale, steepness, factor;
    const auto begin = [&]() INLINED {
        scale = *args.scale, steepness = CAPPED ? scale / *args.cap : 0.0f;
        // A factor of 0 would turn a hidden score into NaN.
        factor = CAPPED ? *args.cap * LOG2_E : scale == 0.0f ? 1e-37f : fabsf(scale) * LOG2_E;
    };
    run(args, maps, begin, [&](Worker& worker) INLINED {
        Vectors sums = {};
        // `totals` has only the thread's own columns until the end.
        float shifts[2] = {-INFINITE, -INFINITE}, totals[2] = {};
        worker.sweep([&](auto span) INLINED {
            constexpr int WIDTH = decltype(span)::WIDTH;
            float scores[WIDTH / 2];
            begin_products();
            worker.pair_up(scores, 0, span);
            const Kept<WIDTH> kept(worker, span);
            worker.take_turn();
            wait_for_products<0>();
            settle(scores);
            if (CAPPED) {
                EACH(i, WIDTH / 2) scores[i] = quick_tanh(scores[i] * steepness);
            } else if (scale < 0.0f) {
                // The highest product is the highest score only under a positive factor.
                EACH(i, WIDTH / 2) scores[i] = -scores[i];
                settle(scores);
            }
            worker.hide_unseen(scores, span, -INFINITE);

            float fading[2];
            EACH(lower, 2) {
                float highest = -INFINITE;
                EACH(eighth, WIDTH / 8) EACH(i, 2) highest = fmaxf(highest, scores[4 * eighth + 2 * lower + i]);
                highest = fmaxf(shifts[lower], row_max(highest) * factor);
                // While a row has seen no key, its weights are 0 and not NaN.
                const float shift = highest == -INFINITE ? 0.0f : highest;
                fading[lower] = quick_exp2(shifts[lower] - shift);
                shifts[lower] = highest;
                EACH(eighth, WIDTH / 8) EACH(i, 2) {
                    float& weight = scores[4 * eighth + 2 * lower + i];
                    weight = quick_exp2(fmaf(weight, factor, -shift));
                }
            }
            settle(scores);
            worker.pass_turn();

            u32 weights[WIDTH / 4];
            EACH(lower, 2) totals[lower] *= fading[lower];
            EACH(i, WIDTH / 4) {
                totals[i % 2] += scores[2 * i] + scores[2 * i + 1];
                weights[i] = pair_of(kept.of(2 * i, scores[2 * i]), kept.of(2 * i + 1, scores[2 * i + 1]));
            }
            EACH(i, 32 * BOXES) sums[i] *= fading[i / 2 % 2];
            settle(weights), settle(sums);
            begin_products();
            add_weighted(sums, weights, 1, span);
            end_products();
            wait_for_products<0>();
            settle(weights), settle(sums);
        });

        const u32 head = worker.place.head;
        const float sink = SINKS ? args.sinks[head] * LOG2_E : -INFINITE;
        float factors[2];
        EACH(lower, 2) {
            const Softmax softmax(shifts[lower], row_sum(totals[lower]), sink);
            factors[lower] = softmax.factor;
            if (lane() % 4 == 0 && worker.row(lower) < args.queries) {
                args.log_sum_exp[query_number(args, worker.place.entry, head, worker.row(lower))] = softmax.log_sum;
            }
        }
        worker.write(sums, factors, args.output);
    });
}
