// What the gradient's kernels share.

// The terms of the thread's columns, if those are queries. One load gets two, and eight threads read each address, which
// costs no more than one.
INLINE void load_terms(Terms (&terms)[SPAN / 8][2], const Span& span) {
    EACH(eighth, SPAN / 8) {
        const float4 both = shared_at<float4>(span.terms + (8 * eighth + lane() % 4 * 2) * sizeof(Terms));
        terms[eighth][0] = {both.x, both.y}, terms[eighth][1] = {both.z, both.w};
    }
}

// Writes a result, or leaves it in f32 if it is one of several parts. `which` is 0 for dk and 1 for dv.
INLINE void finish(Vectors& sums, float factor, const Place& place, const Heads& to, u32 which) {
    const Arguments& args = place.args;
    EACH_ROW(block, lower) scale_row(sums, block, lower, factor);
    if (!BY_KEY || args.parts == 1) return place.write(sums, to);
    const u64 part = (u64)(which * args.batch + place.entry) * args.kv_heads * args.parts + place.head;
    EACH_ROW(block, lower) {
        const u32 key = place.row(block, lower);
        float2* const vector = (float2*)(global(args.part_sums) + (part * args.keys + key) * HEAD_SIZE + place.slice * SLICE_SIZE) + lane() % 4;
        if (key < args.keys) EACH(number, SLICE_SIZE / 8) {
            vector[4 * number] = make_float2(sums[block][number][2 * lower], sums[block][number][2 * lower + 1]);
        }
    }
}
