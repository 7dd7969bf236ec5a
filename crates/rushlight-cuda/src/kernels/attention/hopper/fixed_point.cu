// The kernels around a sweep by key that also gives dq, and so needs five products where two sweeps need seven.
//
// Each block of keys adds its share of a query's dq to a total in memory, whenever it gets there. The totals are integers,
// so the order changes no bit, and no block waits for another. A query's weights add up to at most one, so:
//     |dq[e]| <= scale * largest |k[e]| * (BOOST * sum over i of |d_output[i]| * largest |v[i]| + |mean|)
// That bound is scaled to 2³⁰. It lies some 2¹³ above the dq of a long row of ordinary values, which leaves more digits
// than bf16 has. The two sweeps, which are launched behind these kernels, take over in three cases: the rows are short,
// an element has outliers, or the totals turn out to have few digits.

// The most by which the exponent of an element's largest magnitude may exceed the mean of its exponents.
// Normal values reach about 3, and those of SmolLM2 up to 5.
constexpr float WIDEST_SPREAD = 6.0f;
// Rounding the shares costs a total a few units, so a query whose totals all lie below this is off by half a percent.
constexpr u32 FAINT = 1 << 10;
// The least bound keeps a query's factor finite. It is that of a query whose output has no gradient.
constexpr float TOP = 0x1p30f, LEAST_BOUND = 0x1p-96f;

// Whether the middle one of the first entry's sorted blocks of keys is seen by few queries.
INLINE bool has_short_rows(const Arguments& args) {
    if (!RANGED) return false;
    const Record& middle = records(args, true)[blocks_of(args.keys) / 2];
    return middle.seen[BLOCK_ROWS - 1].end - middle.seen[0].start < (i32)LONG_SWEEP;
}

// A block takes sixteen elements of a head's keys or values, and a thread eight of them at some of the positions.
extern "C" __global__ void __launch_bounds__(1024) hopper_attention_find_peaks(const __grid_constant__ Arguments args) {
    if (has_short_rows(args)) {
        if (threadIdx.x == 0) *args.sweeps_twice = 1;
        return;
    }
    const u32 first = blockIdx.x % 8 * 16, is_values = blockIdx.x / 8 % 2;
    const u32 kv_head = blockIdx.x / 16 % args.kv_heads, entry = blockIdx.x / 16 / args.kv_heads;
    const u32 own_first = first + threadIdx.x % 2 * 8;
    // The bits of a magnitude are ordered as it is, with NaN on top, and count its exponent in 128ths.
    u32 largest[8] = {};
    float sums[8] = {};
    if (own_first < HEAD_SIZE) _Pragma("unroll 4") for (u32 key = threadIdx.x / 2; key < args.keys; key += 512) {
        const Words<16> words = *(const Words<16>*)((is_values ? args.v : args.k).at(entry, kv_head, key) + own_first);
        EACH(i, 8) {
            const u32 bits = words.word[i / 2] >> i % 2 * 16 & 0x7fff;
            largest[i] = max(largest[i], bits), sums[i] += bits;
        }
    }
    __shared__ u32 largest_by_warp[32][16];
    __shared__ float sums_by_warp[32][16];
    EACH(i, 8) {
        // Lanes of the same parity hold the same elements.
        EACH(step, 4) {
            largest[i] = max(largest[i], __shfl_xor_sync(WHOLE_WARP, largest[i], 2 << step));
            sums[i] += __shfl_xor_sync(WHOLE_WARP, sums[i], 2 << step);
        }
        const u32 warp = threadIdx.x / WARP, element = lane() * 8 + i;
        if (lane() < 2) largest_by_warp[warp][element] = largest[i], sums_by_warp[warp][element] = sums[i];
    }
    __syncthreads();
    if (threadIdx.x >= 16) return;
    u32 bits = 0;
    float sum = 0.0f;
    EACH(warp, 32) bits = max(bits, largest_by_warp[warp][threadIdx.x]), sum += sums_by_warp[warp][threadIdx.x];
    // An infinity or a NaN is far above the mean too, unless most values are, and then it reaches dq through its factor.
    if (bits - sum / args.keys > 128 * WIDEST_SPREAD) *args.sweeps_twice = 1;
    Peaks& peaks = peaks_of(args, entry, kv_head);
    const u32 element = first + threadIdx.x;
    if (is_values) peaks.values[element] = BF16::widen(bits);
    else peaks.key_factors[place_of_factor(element)] = 1.0f / maximum(BF16::widen(bits), 0x1p-120f);
}

// The next two take one `Totals` in a block.
struct Tile {
    u32 entry, head, kv_head, top;
    INLINE Tile(const Arguments& args) {
        const u32 tiles = (args.queries + 63) / 64;
        entry = blockIdx.x / tiles / args.heads, head = blockIdx.x / tiles % args.heads, top = blockIdx.x % tiles * 64;
        kv_head = head / (args.heads / args.kv_heads);
    }
};

// Clears the totals, and leaves each query's terms and factor. Four threads share a query.
extern "C" __global__ void __launch_bounds__(256) hopper_attention_begin_dq(const __grid_constant__ Arguments args) {
    if (*args.sweeps_twice) return;
    const Tile tile(args);
    const u32 line = threadIdx.x / 4, query = tile.top + line;
    const float* const peaks = peaks_of(args, tile.entry, tile.kv_head).values;
    float mean = 0.0f, reach = 0.0f;
    EACH(i, 4) {
        const u32 first = 32 * i + lane() % 4 * 8;
        if (query < args.queries && first < HEAD_SIZE) {
            const Words<16> upstream = *(const Words<16>*)(args.d_output.at(tile.entry, tile.head, query) + first);
            const Words<16> output = *(const Words<16>*)(args.output.at(tile.entry, tile.head, query) + first);
            EACH(k, 8) {
                const float slope = half_of(upstream.word[k / 2], k % 2);
                mean = fmaf(slope, half_of(output.word[k / 2], k % 2), mean), reach = fmaf(fabsf(slope), peaks[first + k], reach);
            }
        }
    }
    mean = row_sum(mean), reach = row_sum(reach);
    Totals& totals = totals_of(args, tile.entry, tile.head, tile.top);
    EACH(i, sizeof(totals.pairs) / 16 / 256) ((Words<16>*)totals.pairs)[256 * i + threadIdx.x] = {};
    if (lane() % 4 != 0) return;
    // A row past the end gets an infinite log-sum, and so no weights.
    float* const terms = terms_at(args, tile.entry, tile.head, tile.top) + place_of_term(line);
    terms[0] = query < args.queries ? args.log_sum_exp[query_number(args, tile.entry, tile.head, query)] * LOG2_E : INFINITE;
    terms[64] = mean;
    // A bound that is not finite gives 0 or NaN, and either makes dq NaN.
    totals.query_factors[line] = TOP / maximum(fmaf(BOOST, reach, fabsf(mean)), LEAST_BOUND);
}

// Turns the totals into dq. A thread takes eight elements of a query, which four neighbouring lanes have added up.
extern "C" __global__ void __launch_bounds__(256) hopper_attention_end_dq(const __grid_constant__ Arguments args) {
    // Another block may set the word just now, and all threads must agree.
    if (__syncthreads_or(*args.sweeps_twice)) return;
    const Tile tile(args);
    const Totals& totals = totals_of(args, tile.entry, tile.head, tile.top);
    const u32 vector = threadIdx.x % 16;
    bool has_gradient[4], is_faint[4];
    float units[8];
    EACH(k, 8) units[k] = *args.scale / peaks_of(args, tile.entry, tile.kv_head).key_factors[place_of_factor(8 * vector + k)];
    EACH(i, 4) {
        const u32 line = 16 * i + threadIdx.x / 16;
        const int4* const from = (const int4*)&totals.pairs[vector / 8 * 4 + i][vector % 8 * 2 + line / 8 % 2][line % 8 * 4];
        const int4 left = from[0], right = from[1];
        i32 sums[8] = {left.x, left.y, left.z, left.w, right.x, right.y, right.z, right.w};
        // A pair was summed as one number, so a negative low half has borrowed one from the high half.
        EACH(k, 4) sums[2 * k + 1] -= sums[2 * k] >> 31;
        const float factor = totals.query_factors[line], unit = 1.0f / factor;
        Words<16> words;
        EACH(k, 4) words.word[k] = pair_of(sums[2 * k] * unit * units[2 * k], sums[2 * k + 1] * unit * units[2 * k + 1]);
        if (tile.top + line < args.queries && 8 * vector < HEAD_SIZE) {
            *(Words<16>*)(args.dq.at(tile.entry, tile.head, tile.top + line) + 8 * vector) = words;
        }
        // Half a warp has a query.
        u32 largest = 0;
        EACH(k, 8) largest = max(largest, (u32)magnitude(sums[k]));
        const u32 with_digits = __ballot_sync(WHOLE_WARP, largest >= FAINT) >> lane() / 16 * 16 & 0xffff;
        has_gradient[i] = factor != TOP / LEAST_BOUND, is_faint[i] = has_gradient[i] && with_digits == 0;
    }
    // Some queries are rightly faint, such as a row's first, whose only weight cannot change.
    u32 all = 0, faint = 0;
    EACH(i, 4) all += __syncthreads_count(has_gradient[i]), faint += __syncthreads_count(is_faint[i]);
    if (2 * faint > all && threadIdx.x == 0) *args.sweeps_twice = 1;
}
