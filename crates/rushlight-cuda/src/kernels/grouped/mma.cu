// Grouped products on the tensor cores of Ampere and later. The factors come through a ring of STAGES pairs of tiles,
// DEPTH terms at a time. A weight in four bits comes by way of registers, and is decoded into its tile.
constexpr u32 DEPTH = 64;
constexpr u32 FIRST_STEPS = (INPUTS + DEPTH - 1) / DEPTH, STEPS = FIRST_STEPS + (FURTHER_INPUTS + DEPTH - 1) / DEPTH;
// The squares of a warp.
constexpr u32 DOWN = TILE_ROWS / 16 / WARPS_DOWN, ACROSS = TILE_COLS / 16 / (THREADS / WARP / WARPS_DOWN);
constexpr u32 RIGHT_LINES = IS_TURNED ? DEPTH : TILE_COLS, RIGHT_LENGTH = IS_TURNED ? TILE_COLS : DEPTH;

typedef Tile<IS_OUTER ? DEPTH : TILE_ROWS, IS_OUTER ? TILE_ROWS : DEPTH> Left;
typedef Tile<RIGHT_LINES, RIGHT_LENGTH> Right;

struct Stage {
    Left left;
    Right right;
};

// The part of a weight of `terms` terms that a step takes.
struct Part {
    u64 start;
    u32 pitch, lines, length;

    INLINE Part(const Work& work, u32 terms, u32 term) {
        pitch = IS_TURNED ? COLS : terms;
        start = (u64)work.group * terms * COLS + (IS_TURNED ? (u64)term * COLS + work.left : (u64)work.left * terms + term);
        lines = IS_TURNED ? terms - term : COLS - work.left, length = IS_TURNED ? COLS - work.left : terms - term;
    }
};

// A thread takes runs of 8 bytes. Their high bits are 8 values in the first half of a block, and their low bits 8 in the second.
struct Codes {
    static constexpr u32 IN_LINE = RIGHT_LENGTH / 16, COUNT = BLOCK > 0 ? RIGHT_LINES * IN_LINE / THREADS : 1, IN_BLOCK = BLOCK > 0 ? BLOCK / 16 : 1;
    Words<8> bytes[COUNT];
    Scale scales[COUNT];

    static INLINE u32 line(int i) { return (i * THREADS + threadIdx.x) / IN_LINE; }
    static INLINE u32 block_start() { return threadIdx.x % IN_LINE / IN_BLOCK * BLOCK; }
    static INLINE u32 within_half() { return threadIdx.x % IN_BLOCK * 8; }

    INLINE void load(const Arguments& at, Part part) {
        EACH(i, COUNT) if (line(i) < part.lines && block_start() < part.length) {
            const u64 first = part.start + (u64)line(i) * part.pitch + block_start();
            bytes[i] = *(const Words<8>*)(global((const u8*)at.weight) + first / 2 + within_half());
            scales[i].load(at, first / (16 * IN_BLOCK));
        } else {
            bytes[i] = {}, scales[i] = {};
        }
    }

    // What lies outside the weight becomes some finite value, which meets zeros or is never stored.
    INLINE void decode(Right& tile, const float* meanings, const float* scale_meanings) const {
        EACH(i, COUNT) EACH(half, 2) {
            const float scale = scales[i].value(scale_meanings);
            tile.run(line(i), block_start() + half * BLOCK / 2 + within_half()) = decode_eight<Stored>(bytes[i], half, meanings, scale);
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 2) $name(const Arguments at) {
    extern __shared__ Words<16> dynamic[];
    __shared__ float meanings[16], scale_meanings[257];
    Stage* const stages = (Stage*)dynamic;
    const Work work = work_of_block(at.ends);
    const u32 rows = work.result_rows(), steps = IS_OUTER ? (work.count + DEPTH - 1) / DEPTH : STEPS;
    if (rows == 0) return;
    Codes codes;
    if constexpr (BLOCK > 0) {
        codes.load(at, Part(work, INPUTS, 0));
        if (threadIdx.x < 16) meanings[threadIdx.x] = at.meanings[threadIdx.x];
        if (SCALE_GROUP > 0) for (u32 i = threadIdx.x; i < 257; i += THREADS) scale_meanings[i] = at.scale_meanings[i];
        __syncthreads();
    }
    const auto fetch = [&](u32 step) {
        Stage& stage = stages[step % STAGES];
        if (IS_OUTER && step < steps) {
            const u64 row = work.first + step * DEPTH;
            stage.left.fetch(at.input + row * HEIGHT + work.top, HEIGHT, work.count - step * DEPTH, rows);
            stage.right.fetch(at.further_input + row * COLS + work.left, COLS, work.count - step * DEPTH, COLS - work.left);
        } else if (step < steps) {
            const bool is_further = FURTHER_INPUTS > 0 && step >= FIRST_STEPS;
            const u32 terms = is_further ? FURTHER_INPUTS : INPUTS, term = (is_further ? step - FIRST_STEPS : step) * DEPTH;
            stage.left.fetch((is_further ? at.further_input : at.input) + (u64)work.first * terms + term, terms, rows, terms - term);
            if (BLOCK > 0 && !is_further) {
                codes.decode(stage.right, meanings, scale_meanings);
                if (step + 1 < FIRST_STEPS) codes.load(at, Part(work, INPUTS, term + DEPTH));
            } else {
                const Part part(work, terms, term);
                stage.right.fetch((is_further ? at.further_weight : at.weight) + part.start, part.pitch, part.lines, part.length);
            }
        }
        // A step past the last still makes an empty batch, so that the wait below can count batches.
        end_copies();
    };

    const u32 warp = threadIdx.x / WARP, top = warp % WARPS_DOWN * DOWN * 16, left = warp / WARPS_DOWN * ACROSS * 16;
    Square sums[DOWN][ACROSS];
#pragma unroll 1
    for (u32 step = 0; step < STAGES - 1; ++step) fetch(step);
#pragma unroll 1
    for (u32 step = 0; step < steps; ++step) {
        // The thread's own copies for this step are then in. The barrier makes the stage whole, and shows that no warp
        // still reads the stage before, which the fetch overwrites.
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        fetch(step + STAGES - 1);
        const Stage& stage = stages[step % STAGES];
        if (top < rows) EACH(part, DEPTH / 16) {
            Factor lefts[DOWN];
            EACH(i, DOWN) lefts[i] = IS_OUTER ? stage.left.left_by_terms(16 * part, top + 16 * i) : stage.left.left_by_rows(top + 16 * i, 16 * part);
            EACH(j, ACROSS) {
                const Factor right = IS_TURNED ? stage.right.right_by_terms(16 * part, left + 16 * j) : stage.right.right_by_columns(left + 16 * j, 16 * part);
                EACH(i, DOWN) sums[i][j].add(lefts[i], right);
            }
        }
    }

    // The result goes through shared memory, so that it is stored in whole lines. It lies where the stages do, so all
    // warps must be done with those first.
    auto& result = *(Tile<TILE_ROWS, TILE_COLS>*)dynamic;
    __syncthreads();
    EACH(i, DOWN) EACH(j, ACROSS) result.put(top + 16 * i, left + 16 * j, rounded(sums[i][j]));
    __syncthreads();
    for (u32 run = threadIdx.x; run < rows * (TILE_COLS / 8); run += THREADS) {
        const u32 row = run / (TILE_COLS / 8), col = run % (TILE_COLS / 8) * 8;
        if (work.left + col < COLS) *(Words<16>*)(at.output + work.result_start() + (u64)row * COLS + col) = result.run(row, col);
    }
}
