// Grouped products without tensor cores, for any type and size. A thread has 4 x 4 sums.
constexpr u32 DEPTH = 16;

// The high bits of a block's bytes are the first half of its values, and the low bits the second.
INLINE float packed_weight(const Arguments& at, u64 index) {
    constexpr u32 HALF = BLOCK > 0 ? BLOCK / 2 : 1;
    const u32 byte = ((const u8*)at.weight)[index / (2 * HALF) * HALF + index % HALF];
    Scale scale;
    scale.load(at, index / (2 * HALF));
    return round_to<T>(round_to<Stored>(multiply(at.meanings[index / HALF % 2 == 0 ? byte >> 4 : byte & 15], scale.value(at.scale_meanings))));
}

extern "C" __global__ void __launch_bounds__(THREADS) $name(const Arguments at) {
    // With one more float in a line, threads that store neighbouring terms hit different banks.
    __shared__ float lefts[DEPTH][TILE_ROWS + 1], rights[DEPTH][TILE_COLS + 1];
    const Work work = work_of_block(at.ends);
    const u32 rows = work.result_rows(), cols = min(TILE_COLS, COLS - work.left), down = threadIdx.x / 16, across = threadIdx.x % 16;
    if (rows == 0) return;
    float sums[4][4] = {};
    const auto add_terms = [&](u32 terms, auto left, auto right) {
        for (u32 first = 0; first < terms; first += DEPTH) {
            __syncthreads();
            // Neighbouring threads fetch neighbouring elements.
            EACH(i, 4) {
                const u32 left_term = IS_OUTER ? down : across, row = 16 * i + (IS_OUTER ? across : down);
                const u32 right_term = IS_TURNED ? down : across, col = 16 * i + (IS_TURNED ? across : down);
                lefts[left_term][row] = first + left_term < terms && row < rows ? left(row, first + left_term) : 0.0f;
                rights[right_term][col] = first + right_term < terms && col < cols ? right(first + right_term, work.left + col) : 0.0f;
            }
            __syncthreads();
            EACH(term, DEPTH) EACH(i, 4) EACH(j, 4) sums[i][j] += lefts[term][16 * i + down] * rights[term][16 * j + across];
        }
    };
    if constexpr (IS_OUTER) {
        add_terms(work.count, [&](u32 row, u64 term) { return T::widen(at.input[(work.first + term) * HEIGHT + work.top + row]); },
                  [&](u64 term, u32 col) { return T::widen(at.further_input[(work.first + term) * COLS + col]); });
    } else EACH(is_further, 2) {
        const u32 terms = is_further ? FURTHER_INPUTS : INPUTS;
        const Bits *input = is_further ? at.further_input : at.input, *weight = is_further ? at.further_weight : at.weight;
        add_terms(terms, [&](u64 row, u32 term) { return T::widen(input[(work.first + row) * terms + term]); }, [&](u64 term, u64 col) {
            const u64 index = (u64)work.group * terms * COLS + (IS_TURNED ? term * COLS + col : col * terms + term);
            return BLOCK > 0 && !is_further ? packed_weight(at, index) : T::widen(weight[index]);
        });
    }
    EACH(i, 4) EACH(j, 4) {
        const u64 row = 16 * i + down, col = 16 * j + across;
        if (row < rows && col < cols) at.output[work.result_start() + row * COLS + col] = T::narrow(sums[i][j]);
    }
}
