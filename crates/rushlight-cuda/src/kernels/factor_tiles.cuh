// Brings the factors of a matmul into shared memory, for tiles of 128 x 256 of its result.
//
// The two blocks of a cluster take tiles one above the other, and each fetches half of b for both.
constexpr u32 DEPTH = LINE / 2, STEPS = (TERMS + DEPTH - 1) / DEPTH;
constexpr u32 A_BYTES = TILE_ROWS * LINE, B_PART_BYTES = 64 * LINE;
static_assert(STAGE_BYTES == A_BYTES + 4 * B_PART_BYTES);
constexpr u32 TILES_ACROSS = (COLS + TILE_COLS - 1) / TILE_COLS, PAIRS_DOWN = (ROWS + 2 * TILE_ROWS - 1) / (2 * TILE_ROWS);

// The ring of factors, the RESULT_BYTES that the kernel has for itself, and the ring's barriers.
struct Stages {
    u32 start;
    INLINE Stages() {
        extern __shared__ u8 dynamic[];
        start = ((u32)__cvta_generic_to_shared(dynamic) + 1023) & ~1023u;
    }
    INLINE u32 a(u32 stage) const { return start + stage * STAGE_BYTES; }
    INLINE u32 b(u32 stage) const { return a(stage) + A_BYTES; }
    INLINE u32 results() const { return a(STAGES); }
    INLINE u32 filled(u32 stage) const { return results() + RESULT_BYTES + 8 * stage; }
    INLINE u32 emptied(u32 stage) const { return filled(STAGES + stage); }

    // The last barriers that a thread makes. A stage is emptied by the eight warps that multiply in each of two blocks.
    INLINE void start_barriers() const {
        EACH(stage, STAGES) start_barrier(filled(stage), 1), start_barrier(emptied(stage), 2 * 8);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }

    // Both blocks copy into a stage, so each warp tells both that it is done with it.
    INLINE void release(u32 stage) const {
        if (threadIdx.x % WARP < 2) arrive_in_block(emptied(stage), threadIdx.x % WARP);
    }
};

// The blocks of a cluster count the same tiles, even where the lower one lies past the last row: each needs the other's
// half of b.
#define EACH_TILE for (u32 tile = blockIdx.x / 2; tile < PAIRS_DOWN * TILES_ACROSS; tile += gridDim.x / 2)
// Tiles are counted down a band of BAND pairs, and then across. The band's part of a stays in the cache, while b passes
// through once for each band. The last band may be short.
constexpr u32 BAND_TILES = BAND * TILES_ACROSS, WHOLE_BANDS = PAIRS_DOWN / BAND, LAST_BAND = (PAIRS_DOWN - 1) % BAND + 1;
INLINE bool is_in_short_band(u32 tile) { return LAST_BAND != BAND && tile >= WHOLE_BANDS * BAND_TILES; }
INLINE u32 left_of(u32 tile) { return (is_in_short_band(tile) ? tile % BAND_TILES / LAST_BAND : tile % BAND_TILES / BAND) * TILE_COLS; }
INLINE u32 top_of(u32 tile) {
    const u32 down = is_in_short_band(tile) ? tile % BAND_TILES % LAST_BAND : tile % BAND;
    return ((tile / BAND_TILES * BAND + down) * 2 + blockIdx.x % 2) * TILE_ROWS;
}

INLINE void fetch_factors(Stages stages, const TensorMap& a, const TensorMap& b) {
    Ring<STAGES> ring;
    EACH_TILE for (u32 term = 0; term < TERMS; term += DEPTH, ring.advance()) {
        const u32 filled = stages.filled(ring.stage);
        wait_for(stages.emptied(ring.stage), ring.parity ^ 1);
        // This counts the half of b that the other block sends. That may land first, but the phase cannot end before
        // this arrival.
        arrive_and_expect(filled, STAGE_BYTES);
        copy_tile(stages.a(ring.stage), a, term, top_of(tile), filled);
        EACH(i, 2) {
            const u32 part = blockIdx.x % 2 * 2 + i, col = left_of(tile) + part * 64;
            copy_tile_to_both(stages.b(ring.stage) + part * B_PART_BYTES, b, B_BY_ROW ? col : term, B_BY_ROW ? term : col, filled);
        }
    }
}
