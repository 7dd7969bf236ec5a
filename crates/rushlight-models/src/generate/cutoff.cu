// For each row, the widest gap below the best logit that top-k and then top-p leave.
//
// Either is the least gap at which a sum over the tokens up to it reaches a goal. A block finds that without sorting,
// 11 bits at a time, from a histogram of the gaps that have the bits so far. The sums are integers, so their order is free.

typedef unsigned long long Sum;
constexpr unsigned BINS = 2048, OF_LANE = BINS / 32, WIDEST = 0xffffffffu;
// Gaps are in fixed point, which spreads them over the bins. All from 256 on count as one.
constexpr float STEPS = 1 << 24;

// Shared memory adds only 32 bits quickly.
struct Bin { unsigned low, high; };

// `goal_of` gets the sum over all tokens up to `widest`.
template <class Term, class Goal> __device__ unsigned least_gap(const float* gaps, unsigned widest, Term term, Goal goal_of) {
    __shared__ Bin bins[BINS];
    __shared__ unsigned found;
    __shared__ Sum missing;
    const auto sum_of = [](Bin bin) { return (Sum)bin.high << 32 | bin.low; };
    Sum leading = 0;
    for (int shift = 22; shift >= 0; shift -= 11) {
        for (unsigned bin = threadIdx.x; bin < BINS; bin += blockDim.x) bins[bin] = {};
        __syncthreads();
        for (unsigned first = threadIdx.x; first < gaps_size1; first += 8 * blockDim.x) {
            float loaded[8];
#pragma unroll
            for (int i = 0; i < 8; ++i) loaded[i] = first + i * blockDim.x < gaps_size1 ? gaps[first + i * blockDim.x] : -1.0f;
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const unsigned key = __float2uint_rz(loaded[i] * STEPS);
                if (!(loaded[i] >= 0.0f) || key > widest || (Sum)key >> (shift + 11) != leading) continue;
                Bin& bin = bins[(key >> shift) % BINS];
                const unsigned added = term(loaded[i]);
                if (added > 0 && atomicAdd(&bin.low, added) + added < added) atomicAdd(&bin.high, 1u);
            }
        }
        __syncthreads();
        if (threadIdx.x < 32) {
            const Bin* own = bins + threadIdx.x * OF_LANE;
            Sum sum = 0;
            // Each lane starts at another bank.
            for (unsigned i = 0; i < OF_LANE; ++i) sum += sum_of(own[(i + threadIdx.x) % OF_LANE]);
            Sum through = sum;
            for (unsigned step = 1; step < 32; step *= 2) {
                const Sum earlier = __shfl_up_sync(0xffffffffu, through, step);
                if (threadIdx.x >= step) through += earlier;
            }
            const Sum total = __shfl_sync(0xffffffffu, through, 31), goal = shift == 22 ? goal_of(total) : missing;
            __syncwarp();
            // Only logits that are not finite reach no goal.
            if (threadIdx.x == 0 && total < goal) found = 0, missing = goal;
            if (through - sum < goal && goal <= through) {
                Sum left = goal - (through - sum);
                unsigned bin = 0;
                for (; sum_of(own[bin]) < left; ++bin) left -= sum_of(own[bin]);
                found = threadIdx.x * OF_LANE + bin, missing = left;
            }
        }
        __syncthreads();
        leading = leading * BINS + found;
    }
    return (unsigned)leading;
}

__device__ void run(const float* gaps, const long long* top_k, const float* top_p, const float* temperature, float* cutoff) {
    gaps += blockIdx.x * gaps_size1;
    const Sum count = *top_k;
    const float share = *top_p, coldness = 1.0f / *temperature;
    unsigned widest = WIDEST;
    if (count < gaps_size1) widest = least_gap(gaps, widest, [](float) { return 1u; }, [&](Sum) { return count; });
    if (share < 1.0f) {
        const auto weight = [&](float gap) { return __float2uint_rn(__expf(-gap * coldness) * 2147483648.0f); };
        widest = least_gap(gaps, widest, weight, [&](Sum total) { return max((Sum)ceil((double)total * share), 1ull); });
    }
    // The float just below the next step.
    const float last = __uint_as_float(__float_as_uint(__ull2float_ru(widest + 1ull) / STEPS) - 1);
    if (threadIdx.x == 0) cutoff[blockIdx.x] = widest == WIDEST ? __uint_as_float(0x7f800000u) : last;
}
