// Adds up the parts of dk and dv in their order, where several blocks shared a key head. A thread takes four elements.

extern "C" __global__ void __launch_bounds__(THREADS) $name(const __grid_constant__ Arguments args) {
    constexpr u32 QUADS = HEAD_SIZE / 4;
    const u32 index = blockIdx.x * THREADS + threadIdx.x, part_quads = args.keys * QUADS, all_heads = args.batch * args.kv_heads;
    const u32 head = index / part_quads, quad = index % part_quads;
    if (head >= all_heads) return;
    EACH(which, 2) {
        const float4* parts = (const float4*)args.part_sums + (u64)(which * all_heads + head) * args.parts * part_quads + quad;
        float4 sum = parts[0];
        for (u32 part = 1; part < args.parts; ++part) {
            const float4 next = parts[(u64)part * part_quads];
            sum.x += next.x, sum.y += next.y, sum.z += next.z, sum.w += next.w;
        }
        u16* const vector = (which ? args.dv : args.dk).at(head / args.kv_heads, head % args.kv_heads, quad / QUADS);
        ((uint2*)vector)[quad % QUADS] = make_uint2(pair_of(sum.x, sum.y), pair_of(sum.z, sum.w));
    }
}
