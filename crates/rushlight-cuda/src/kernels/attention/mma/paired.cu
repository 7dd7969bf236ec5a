// The gradients of k and v where one warp's registers cannot hold the sums of both. A pair of warps, one of each team,
// then shares its keys, and each makes two of the four products that backward.cu lists:
//     team 0:  scores = k qᵀ                  dv += weights d_output
//     team 1:  d_weights = v d_outputᵀ        dk += d_scores q
// In between, the first hands its weights to the second.
static_assert(COLS == SPAN, "a pair has one place for its weights, and only the sweep's barrier frees it");

extern "C" __global__ void __launch_bounds__(THREADS, 1) $name(const __grid_constant__ Arguments args) {
    const Place place(args);
    place.fetch_own(0, args.k);
    place.fetch_own(1, args.v);

    const float scale = *args.scale, steepness = CAPPED ? scale / *args.cap : 0.0f;
    const float factor = (CAPPED ? *args.cap : scale) * LOG2_E;
    const u64 dropout_key = DROPS ? *args.dropout_key : 0;
    const bool weighs = place.team == 0;

    OwnRows<HELD_TILES >= 1> own = {place.warp_tile(place.team)};
    Vectors sums = {};
    place.sweep([&] { own.hold(); }, [&](const Span& span, bool has_unseen) INLINED {
        Scores scores;
        own.pair_up(scores, weighs ? span.tiles[0] : span.tiles[1]);
        place.join_slices(scores);
        Terms terms[SPAN / 8][2];
        load_terms(terms, span);
        if (weighs) {
            Scores bends;
            EACH_SCORE(block, eighth, i) {
                const float product = scores[block][eighth][i], score = CAPPED ? quick_tanh(product * steepness) : product;
                bends[block][eighth][i] = CAPPED ? fmaf(-score, score, 1.0f) : 1.0f;
                scores[block][eighth][i] = quick_exp2(fmaf(score, factor, -terms[eighth][i % 2].log_sum));
            }
            if (has_unseen) place.hide_unseen(scores, span, 0.0f);
            EACH(block, BLOCKS) EACH(eighth, SPAN / 8) {
                float handed[4];
                EACH(i, 4) {
                    // No weight is negative, so its sign can tell the second warp what dropout has drawn.
                    float& weight = scores[block][eighth][i];
                    handed[i] = weight * bends[block][eighth][i];
                    if (DROPS && !place.keeps(dropout_key, span, block, eighth, i)) handed[i] = -handed[i], weight = 0.0f;
                }
                place.left_by(0, place.slice, block, eighth) = make_float4(handed[0], handed[1], handed[2], handed[3]);
            }
        }
        // This publishes the weights. With two teams, all warps of a block work on the same spans, so all get here.
        __syncthreads();
        if (!weighs) {
            EACH(block, BLOCKS) EACH(eighth, SPAN / 8) {
                const float4 four = place.left_by(0, place.slice, block, eighth);
                const float handed[4] = {four.x, four.y, four.z, four.w};
                EACH(i, 4) {
                    float& slope = scores[block][eighth][i];
                    slope = fabsf(handed[i]) * ((DROPS && handed[i] < 0.0f ? 0.0f : slope * BOOST) - terms[eighth][i % 2].mean);
                }
            }
        }
        add_weighted(sums, scores, weighs ? span.tiles[1] : span.tiles[0]);
    });
    finish(sums, weighs ? BOOST : scale, place, weighs ? args.dv : args.dk, weighs);
}
