// A matmul whose result goes through fused kernels without a trip through memory.
//
// A block works through tiles of 128 x 256 with four warpgroups. Two multiply 64 rows each. Of the other eight warps, one
// fetches the factors and seven run the kernels on the last tile's result, so that their arithmetic and traffic hide behind
// the next tile's products.
constexpr u32 RESULT_ROW_BYTES = 2 * TILE_COLS;
// The warps of the kernels take turns at a tile's rows, WARP_ROWS at a time, and each loads for its next ones meanwhile.
constexpr u32 FINISHERS = 7, WARP_ROWS = 2, ROUND = FINISHERS * WARP_ROWS;

struct Memory : Stages {
    // Vector `v` of 16 bytes in row `r` lies at `v ^ r % 8`. The writer stores the same vector of eight rows at once,
    // which would otherwise all lie in the same four banks. The reader takes a whole row, whose order costs it nothing.
    INLINE u32 result(u32 row, u32 vector) const { return results() + row * RESULT_ROW_BYTES + (vector ^ row % 8) * 16; }
    // The result has one buffer. It is `written` when both halves are in it, and `taken` when all its rows have been
    // read.
    INLINE u32 written() const { return filled(2 * STAGES); }
    INLINE u32 taken() const { return written() + 8; }
};

INLINE void multiply_half(Memory memory, u32 half, const u32* __restrict__ bias) {
    // `row` is the one whose address this lane gives to `store_block`, not one whose sums it holds.
    const u32 lane = threadIdx.x % WARP, row = half * 64 + threadIdx.x % GROUP / WARP * 16 + lane % 16;
    float sums[128] = {};
    Ring<STAGES> ring;
    u32 parity = 0;
    EACH_TILE {
        // A word has the biases of the thread's two columns in each eight. They set out now and arrive during the
        // products.
        u32 biases[32];
        if (HAS_BIAS) EACH(i, 32) {
            const u32 col = left_of(tile) + 8 * i + lane % 4 * 2;
            biases[i] = COLS % TILE_COLS == 0 || col < COLS ? bias[col / 2] : 0;
        }
#pragma unroll 1
        for (u32 step = 0; step < STEPS; ++step, ring.advance()) {
            const u64 a = factor_at(memory.a(ring.stage) + half * 64 * LINE), b = factor_at(memory.b(ring.stage));
            wait_for(memory.filled(ring.stage), ring.parity);
            start_wide_batch<B_BY_ROW>(sums, a, b, step);
            wait_for_products<0>();
            settle(sums);
            memory.release(ring.stage);
        }
        // The first tile waits for parity 1, and so finds the buffer free.
        wait_for(memory.taken(), parity ^= 1);
        EACH(block, 16) {
            u32 pairs[4];
            EACH(i, 4) {
                float low = sums[8 * block + 2 * i], high = sums[8 * block + 2 * i + 1];
                if (HAS_BIAS) low += low_of(biases[2 * block + i / 2]), high += high_of(biases[2 * block + i / 2]);
                pairs[i] = bf16_pair(low, high);
            }
            store_block(memory.result(row, 2 * block + lane / 16), pairs);
        }
        arrive(memory.written());
    }
}

// Defines what the generated statements expect, for the vector `k` of a batch.
#define EACH_ROW(first_row) EACH(k, BATCH) { \
    const Row row = first_row + k; \
    const bool active = ROWS % (2 * TILE_ROWS) == 0 || row < ROWS, inside = active && has_columns; \
    const Slot at = {col / LANES, col, inside, inside};
#define END_ROW }

// Stores a vector that the cache should drop first, so that the factors stay in it.
template <class T> INLINE void stream_out(typename T::Bits* to, Slot at, Pack<T> packed) {
    if (at.full) EACH(i, sizeof(packed) / 16) {
        const u32* words = packed.word + 4 * i;
        asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};"
                     ::"l"((Words<16>*)to + i), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    }
}

// Adds up the warps' sums, and hands each column's total to `write`.
template <class Write> INLINE void finish_column_sums(const float (&sums)[LANES], u32 tile, u32 warp, Write write) {
    __shared__ float by_warp[FINISHERS][TILE_COLS];
    EACH(l, LANES) by_warp[warp][threadIdx.x % WARP * LANES + l] = sums[l];
    meet_at_barrier(1, FINISHERS * WARP);
    for (u32 i = warp * WARP + threadIdx.x % WARP; i < TILE_COLS && left_of(tile) + i < COLS && top_of(tile) < ROWS; i += FINISHERS * WARP) {
        float total = 0.0f;
        EACH(other, FINISHERS) total += by_warp[other][i];
        write(top_of(tile) / TILE_ROWS, left_of(tile) + i, total);
    }
    // No warp may leave the next tile's sums before these have been read.
    meet_at_barrier(1, FINISHERS * WARP);
}

$epilogues
extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(4 * GROUP, 1) $name(
    const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const u32* __restrict__ bias,$parameters) {
    const Memory memory;
    if (threadIdx.x == 0) {
        // At these two, every thread arrives.
        start_barrier(memory.written(), 2 * GROUP), start_barrier(memory.taken(), FINISHERS * WARP);
        memory.start_barriers();
    }
    // Neither block may copy to the other before that has made its barriers.
    meet_cluster();
    const u32 warp = __shfl_sync(WHOLE_WARP, threadIdx.x / WARP, 0);
    if (warp > FINISHERS) {
        // All start with 128 registers, and these warps get what the others give up.
        take_registers<HAS_BIAS ? 192 : 168>();
        multiply_half(memory, warp / 4 - 2, bias);
    } else {
        take_registers<HAS_BIAS ? 64 : 88>();
        if (threadIdx.x == FINISHERS * WARP) fetch_factors(memory, a, b);
        u32 parity = 1;
        if (warp < FINISHERS) EACH_TILE {
            parity ^= 1;
$calls
        }
    }
    // The other block may still signal this one's barriers.
    __syncwarp();
    meet_cluster();
}
