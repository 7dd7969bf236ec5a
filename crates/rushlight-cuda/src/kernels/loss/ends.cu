// The kernels before and after the product of a fused loss.

// A warp takes a row.
extern "C" __global__ void __launch_bounds__(GUESSERS * WARP) guess_loss_shifts(
    const u16* __restrict__ a, const u16* __restrict__ b, const u32* __restrict__ labels, Rows rows) {
    const u32 row = blockIdx.x * GUESSERS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (row >= ROWS) return;
    const u64 label = labels[row];
    float logit = 0.0f;
#pragma unroll 16
    for (u64 term = lane; term < TERMS; term += WARP) {
        const u16 weight = b[B_BY_ROW ? term * B_PITCH + label : label * B_PITCH + term];
        logit = fmaf(BF16::widen(a[row * A_PITCH + term]), BF16::widen(weight), logit);
    }
    EACH(step, 5) logit += __shfl_xor_sync(WHOLE_WARP, logit, 1 << step);
    if (lane == 0) rows.guess(row) = round_to<BF16>(logit), rows.largest_in_order(row) = in_order(MINUS_INFINITY);
}

// A lane takes a row, and the warps of a block share out its partial sums.
extern "C" __global__ void __launch_bounds__(ADDERS * WARP) finish_loss(
    u16* __restrict__ gradient, const u32* __restrict__ labels, Rows rows, float* __restrict__ losses, float* __restrict__ row_factors) {
    __shared__ float by_warp[ADDERS][WARP];
    const u32 lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, row = blockIdx.x * WARP + lane;
    float sum = 0.0f;
    if (row < ROWS) _Pragma("unroll 8") for (u32 across = warp; across < TILES_ACROSS; across += ADDERS) sum += rows.sum(row, across);
    by_warp[warp][lane] = sum;
    __syncthreads();
    if (warp != 0 || row >= ROWS) return;
    EACH(other, ADDERS - 1) sum += by_warp[other + 1][lane];
    const float shift = rows.final_shift(row), logit = rows.label_logit(row);
    // Where the guess is a step off, the two parts cancel, and might do so to just below zero.
    losses[row] = maximum(shift - logit + logf(sum / UNIT), 0.0f);
    row_factors[row] = 1.0f / sum;
    if (KEEPS_GRADIENT) gradient[row * GRADIENT_PITCH + labels[row]] = BF16::narrow(exponential_of(logit, shift) - sum);
}
