// The product of a fused loss, which turns its logits into exponentials and adds those up tile by tile.
//
// One warpgroup of a block fetches the factors, and two multiply 64 rows each. Those round a finished tile to bf16, which
// halves its registers, and work on it slice by slice while the tensor cores are busy with the next one.
constexpr u32 SLICES = 8, SLICE_PAIRS = 64 / SLICES;
// A warp's exponentials leave in boxes of all its rows, and it fills one while the other is being copied.
constexpr u32 BOX_BYTES = BOX_LINES * LINE, BOX_PAIRS = 16;

INLINE u32 larger_halves(u32 pair, u32 other) {
    asm("max.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
    return pair;
}

// A thread's logits of one tile. Pair `i` lies in its lower row if `i` is odd, and starts at `column_of(i)`.
struct Logits {
    u32 pairs[64] = {};
    // Of the warp's sixteen rows. Before the first tile they lie past the end, so nothing is written.
    u32 top = ROWS, left = 0;
    // For each of the thread's two rows. The largest logit is a pair still.
    float shifts[2] = {}, sums[2] = {};
    u32 labels[2] = {}, largest[2] = {};

    INLINE u32 row(u32 lower) const { return top + threadIdx.x % WARP / 4 + 8 * lower; }
    INLINE u32 column_of(u32 pair) const { return left + pair / 2 * 8 + threadIdx.x % 4 * 2; }

    INLINE void begin(u32 tile, u32 warp, const u32* all_labels, Rows rows, bool is_second_run) {
        top = top_of(tile) + 16 * warp, left = left_of(tile);
        EACH(lower, 2) {
            const u32 own = min(row(lower), ROWS - 1);
            shifts[lower] = is_second_run ? rows.final_shift(own) : rows.guess(own);
            labels[lower] = all_labels[own], sums[lower] = 0.0f, largest[lower] = MINUS_INFINITY | MINUS_INFINITY >> 16;
        }
    }

    INLINE void take(const float (&products)[128]) {
        EACH(i, 64) pairs[i] = bf16_pair(products[2 * i], products[2 * i + 1]);
        if (COLS % TILE_COLS != 0 && left + TILE_COLS > COLS) EACH(i, 64) {
            if (column_of(i) + 1 >= COLS) pairs[i] = MINUS_INFINITY | (column_of(i) < COLS ? pairs[i] & 0xffff : MINUS_INFINITY >> 16);
        }
    }

    INLINE void finish_slice(u32 slice, u32 boxes, const TensorMap& to) {
        const u32 lane = threadIdx.x % WARP, line = lane % 16;
        EACH(block, SLICE_PAIRS / 4) {
            const u32 first = slice * SLICE_PAIRS + 4 * block, box = boxes + first / BOX_PAIRS % 2 * BOX_BYTES;
            u32 rounded[4];
            EACH(i, 4) {
                const u32 pair = pairs[first + i];
                const float low = exponential_of(low_of(pair), shifts[i % 2]), high = exponential_of(high_of(pair), shifts[i % 2]);
                sums[i % 2] += low + high, largest[i % 2] = larger_halves(largest[i % 2], pair);
                rounded[i] = bf16_pair(low, high);
            }
            if (!KEEPS_GRADIENT) continue;
            if (first % BOX_PAIRS == 0) {
                if (lane == 0) wait_until_stores_have_read<1>();
                __syncwarp();
            }
            // A block of sixteen columns is two of a line's swizzled vectors.
            store_block(box + line * LINE + ((first % BOX_PAIRS / 2 + lane / 16) ^ line % 8) * 16, rounded);
            if ((first + 4) % BOX_PAIRS == 0) {
                publish_to_products();
                __syncwarp();
                if (lane == 0) stream_tile_out(to, left + first / BOX_PAIRS * 64, top, box);
            }
        }
    }

    INLINE void end(Rows rows) const {
        EACH(lower, 2) {
            float sum = sums[lower], top_logit = fmaxf(low_of(largest[lower]), high_of(largest[lower]));
            // Four neighbouring lanes share a row.
            EACH(step, 2) {
                sum += __shfl_xor_sync(WHOLE_WARP, sum, 1 << step);
                top_logit = fmaxf(top_logit, __shfl_xor_sync(WHOLE_WARP, top_logit, 1 << step));
            }
            if (row(lower) >= ROWS) continue;
            if (threadIdx.x % 4 == 0) {
                rows.sum(row(lower), left / TILE_COLS) = sum;
                atomicMax(&rows.largest_in_order(row(lower)), in_order(__float_as_int(top_logit)));
            }
            // The thread has two columns of each eight. Few tiles have a label, so few warps search.
            const u32 past = labels[lower] - column_of(0);
            if (past < TILE_COLS && past % 8 < 2) {
                u32 pair = 0;
                // The compiler would turn a choice into an index, which registers cannot have.
                EACH(i, 32) pair |= pairs[2 * i + lower] & -(1u << past / 8 >> i & 1);
                rows.label_logit(row(lower)) = past % 2 ? high_of(pair) : low_of(pair);
            }
        }
    }
};

INLINE void multiply_rows(Stages stages, u32 warp, const TensorMap& gradient, const u32* labels, Rows rows, bool is_second_run) {
    const u32 boxes = stages.results() + warp * 2 * BOX_BYTES;
    float products[128] = {};
    Logits last;
    Ring<STAGES> ring;
    const auto step_beside = [&](u32 step, auto work) {
        if (step >= STEPS) return work();
        wait_for(stages.filled(ring.stage), ring.parity);
        start_wide_batch<B_BY_ROW, 256>(products, factor_at(stages.a(ring.stage) + warp / 4 * 64 * LINE), factor_at(stages.b(ring.stage)), step);
        work();
        wait_for_products<0>();
        settle(products);
        stages.release(ring.stage);
        ring.advance();
    };
    EACH_TILE {
        EACH(slice, SLICES) step_beside(slice, [&] { last.finish_slice(slice, boxes, gradient); });
        step_beside(SLICES, [&] { last.end(rows), last.begin(tile, warp, labels, rows, is_second_run); });
#pragma unroll 1
        for (u32 step = SLICES + 1; step < STEPS; ++step) step_beside(step, [] {});
        last.take(products);
    }
    EACH(slice, SLICES) last.finish_slice(slice, boxes, gradient);
    last.end(rows);
    // Shared memory must outlast the copies from it.
    if (KEEPS_GRADIENT) wait_until_stores_have_read<0>();
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(3 * GROUP, 1) $name(
    const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap gradient,
    const u32* __restrict__ labels, Rows rows, u64 is_second_run) {
    if (is_second_run) {
        // Every block finds the same, since a second run leaves each largest logit as it is.
        bool is_needed = false;
#pragma unroll 8
        for (u32 row = threadIdx.x; row < ROWS; row += 3 * GROUP) is_needed |= !rows.is_well_guessed(row);
        if (!__syncthreads_or(is_needed)) return;
    }
    const Stages stages;
    if (threadIdx.x == 0) stages.start_barriers();
    // Neither block may copy to the other before that has made its barriers.
    meet_cluster();
    const u32 warp = __shfl_sync(WHOLE_WARP, threadIdx.x / WARP, 0);
    if (warp >= 4) {
        take_registers<240>();
        multiply_rows(stages, warp - 4, gradient, labels, rows, is_second_run);
    } else {
        take_registers<24>();
        if (threadIdx.x == 0) fetch_factors(stages, a, b);
    }
    // The other block may still signal this one's barriers.
    __syncwarp();
    meet_cluster();
}
