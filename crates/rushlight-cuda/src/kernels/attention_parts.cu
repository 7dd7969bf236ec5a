// Adds up the parts of dk and dv, where several thread blocks shared a key head. They lie as
// [result, entry, key head, part, key, lane], and a thread takes four lanes.
constexpr u32 QUADS = HEAD_SIZE / 4, PART_QUADS = KEYS * QUADS, RESULT_QUADS = BATCH * KV_HEADS * PART_QUADS;

extern "C" __global__ void __launch_bounds__(THREADS) attention_grad_parts(
    const float* __restrict__ workspace, u16* __restrict__ dk, u16* __restrict__ dv) {
    const u32 index = blockIdx.x * THREADS + threadIdx.x, head = index / PART_QUADS, quad = index % PART_QUADS;
    if (index >= RESULT_QUADS) return;
    EACH(result, 2) {
        const float4* parts = (const float4*)(workspace + TERMS) + ((u64)result * RESULT_QUADS + head * PART_QUADS) * PARTS + quad;
        float4 sum = parts[0];
        EACH(part, PARTS - 1) {
            const float4 next = parts[(u64)(part + 1) * PART_QUADS];
            sum.x += next.x, sum.y += next.y, sum.z += next.z, sum.w += next.w;
        }
        constexpr u64 strides[2][3] = $strides;
        u16* to = (result ? dv : dk) + head / KV_HEADS * strides[result][0] + head % KV_HEADS * strides[result][1];
        *(uint2*)(to + quad / QUADS * strides[result][2] + quad % QUADS * 4) = make_uint2(bf16_pair(sum.x, sum.y), bf16_pair(sum.z, sum.w));
    }
}
