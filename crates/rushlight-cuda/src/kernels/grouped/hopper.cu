// Large grouped products on Hopper.
//
// A block stays on its multiprocessor and works through tiles of 128 x 256. One warp has the copy engine fetch the
// factors, and two warpgroups multiply 64 rows each. A group's last tile reads on into the next group's rows, and
// stores nothing of them.
constexpr u32 STAGES = 4, DEPTH = LINE / 2;
constexpr u32 LEFT_BYTES = TILE_ROWS * LINE, PART_BYTES = 64 * LINE, STAGE_BYTES = LEFT_BYTES + 4 * PART_BYTES;
constexpr u32 FIRST_STEPS = (INPUTS + DEPTH - 1) / DEPTH, STEPS = FIRST_STEPS + (FURTHER_INPUTS + DEPTH - 1) / DEPTH;

struct Maps { TensorMap input, weight, further_input, further_weight; };

struct Memory {
    u32 start;
    INLINE u32 left(u32 stage) const { return start + stage * STAGE_BYTES; }
    INLINE u32 right(u32 stage) const { return left(stage) + LEFT_BYTES; }
    // 64 columns of the result. Run `v` of 16 bytes in row `r` lies at `v ^ r % 8`, so that the same run of eight rows,
    // which `store_block` writes at once, covers all banks.
    INLINE u32 result(u32 row, u32 run) const { return left(STAGES) + row * LINE + (run ^ row % 8) * 16; }
    INLINE u32 filled(u32 stage) const { return result(TILE_ROWS, 0) + 8 * stage; }
    INLINE u32 emptied(u32 stage) const { return filled(STAGES + stage); }
};

// Goes through the tiles of one block, which come in the order of the groups.
struct Cursor {
    const u32* ends;
    u32 next = blockIdx.x, group = 0, start = 0, tiles_before = 0;

    INLINE bool advance(Work& work) {
        const u32 tile = next / TILES_ACROSS, left = next % TILES_ACROSS * TILE_COLS;
        next += gridDim.x;
        for (; group < GROUPS; start = ends[group++]) {
            const u32 end = ends[group], first = start + (tile - tiles_before) * TILE_ROWS;
            if (first < end) return work = {group, first, min(TILE_ROWS, end - first), 0, left}, true;
            tiles_before += (end - start + TILE_ROWS - 1) / TILE_ROWS;
        }
        return false;
    }
};

INLINE void fetch_factors(Memory memory, Cursor cursor, const Maps& maps) {
    Ring<STAGES> ring;
    for (Work work; cursor.advance(work);) for (u32 step = 0; step < STEPS; ++step, ring.advance()) {
        const bool is_further = step >= FIRST_STEPS;
        const u32 filled = memory.filled(ring.stage), term = (is_further ? step - FIRST_STEPS : step) * DEPTH;
        wait_for(memory.emptied(ring.stage), ring.parity ^ 1);
        arrive_and_expect(filled, STAGE_BYTES);
        copy_tile(memory.left(ring.stage), is_further ? maps.further_input : maps.input, term, work.first, filled);
        EACH(part, 4) {
            const u32 col = work.left + 64 * part;
            copy_tile(memory.right(ring.stage) + part * PART_BYTES, is_further ? maps.further_weight : maps.weight,
                      IS_TURNED ? col : term, IS_TURNED ? term : col, work.group, 0, filled);
        }
    }
}

INLINE void multiply_half(Memory memory, Cursor cursor, u32 half, Bits* output) {
    const u32 lane = threadIdx.x % WARP, top = threadIdx.x / WARP * 16;
    const auto release = [&](u32 stage) { if (lane == 0) arrive(memory.emptied(stage)); };
    float sums[128] = {};
    Ring<STAGES> ring;
    for (Work work; cursor.advance(work);) {
        // A half without rows leaves the tensor cores to the other.
        if (__shfl_sync(WHOLE_WARP, work.count, 0) <= 64 * half) {
            // It still waits for each stage, or it could release one twice in a phase, in place of the other half.
            for (u32 step = 0; step < STEPS; ++step, ring.advance()) wait_for(memory.filled(ring.stage), ring.parity), release(ring.stage);
            continue;
        }
#pragma unroll 1
        for (u32 step = 0; step < STEPS; ++step, ring.advance()) {
            const u64 a = factor_at(memory.left(ring.stage) + half * 64 * LINE), b = factor_at(memory.right(ring.stage));
            wait_for(memory.filled(ring.stage), ring.parity);
            start_wide_batch<IS_TURNED>(sums, a, b, step);
            // This step's products run on while the next are started, so only the stage before is free.
            wait_for_products<1>();
            if (step > 0) release((ring.stage + STAGES - 1) % STAGES);
        }
        wait_for_products<0>();
        settle(sums);
        release((ring.stage + STAGES - 1) % STAGES);
        // Each warp turns its own 16 rows into whole lines, 64 columns at a time.
        EACH(part, 4) {
            EACH(block, 4) {
                u32 pairs[4];
                EACH(i, 4) pairs[i] = pair_of(sums[32 * part + 8 * block + 2 * i], sums[32 * part + 8 * block + 2 * i + 1]);
                store_block(memory.result(top + lane % 16, 2 * block + lane / 16), pairs);
            }
            __syncwarp();
            EACH(i, 4) {
                const u32 row = top + 4 * i + lane / 8, col = 64 * part + lane % 8 * 8;
                Words<16> run;
                load_shared(run.word, memory.result(row, lane % 8));
                if (row < work.count && work.left + col < COLS) *(Words<16>*)(output + work.result_start() + (u64)row * COLS + col) = run;
            }
            __syncwarp();
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) $name(const __grid_constant__ Maps maps, const Arguments at) {
    extern __shared__ u8 dynamic[];
    __shared__ u32 ends[GROUPS];
    const Memory memory = {((u32)__cvta_generic_to_shared(dynamic) + 1023) & ~1023u};
    for (u32 group = threadIdx.x; group < GROUPS; group += THREADS) ends[group] = at.ends[group];
    if (threadIdx.x == 0) {
        // A stage is emptied by the eight warps that multiply.
        EACH(stage, STAGES) start_barrier(memory.filled(stage), 1), start_barrier(memory.emptied(stage), 8);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    const u32 half = __shfl_sync(WHOLE_WARP, threadIdx.x / GROUP, 0);
    if (half < 2) multiply_half(memory, {ends}, half, global(at.output));
    else if (threadIdx.x == 2 * GROUP) fetch_factors(memory, {ends}, maps);
}
