// What timing a matmul's algorithms needs: inputs whose sums depend on their order, and a digest of a result.

// Every bit of the mantissa is random. The top half of an f32 word is a bf16 between 1/2 and 2 in size, and
// `pattern` makes the same of the bottom half, or of two f16.
extern "C" __global__ void scramble(u32* words, u64 count, u64 random_bits, u64 pattern) {
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += (u64)gridDim.x * blockDim.x) {
        words[i] = (mix(mix((u32)i) + (u32)(i >> 32)) & (u32)random_bits) | (u32)pattern;
    }
}

// Each word is weighed by its place. The sum is of integers, so the order of the atomics changes nothing.
extern "C" __global__ void digest(const u32* words, u64 count, u64* total) {
    u64 own = 0;
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += (u64)gridDim.x * blockDim.x) {
        own += (u64)mix(words[i]) * (mix((u32)i) | 1u);
    }
    for (u32 distance = WARP / 2; distance > 0; distance /= 2) own += __shfl_xor_sync(WHOLE_WARP, own, distance);
    if (threadIdx.x % WARP == 0) atomicAdd(total, own);
}
