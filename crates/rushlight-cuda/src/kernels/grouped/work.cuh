// What one block of a grouped product has to do: a tile of TILE_ROWS x TILE_COLS of a result that is COLS wide.
//
// In a product, each group's rows are cut into tiles of their own, and the grid has as many as any groups could need.
// In an outer product, each group has a result of HEIGHT rows, and its rows are the terms.

typedef typename T::Bits Bits;

struct Arguments {
    const i32* ends;
    const Bits *input, *weight, *further_input, *further_weight;
    Bits* output;
    const float *meanings, *scales;
    const u8* scale_codes;
    const float* scale_meanings;
};

constexpr u32 TILES_ACROSS = (COLS + TILE_COLS - 1) / TILE_COLS, TILES_DOWN = (HEIGHT + TILE_ROWS - 1) / TILE_ROWS;

struct Work {
    u32 group;
    // The rows of the input.
    u32 first, count;
    // The tile's corner in its group's result, of which a product uses only the column.
    u32 top, left;

    INLINE u32 result_rows() const { return IS_OUTER ? min(TILE_ROWS, HEIGHT - top) : count; }
    INLINE u64 result_start() const { return (IS_OUTER ? (u64)group * HEIGHT + top : first) * COLS + left; }
};

// A whole warp calls it. A product's block that is not needed gets no rows.
INLINE Work work_of_block(const i32* ends) {
    u32 tile = blockIdx.x / TILES_ACROSS;
    const u32 left = blockIdx.x % TILES_ACROSS * TILE_COLS;
    const auto start_of = [&](u32 group) -> u32 { return group == 0 ? 0 : ends[min(group, GROUPS) - 1]; };
    if constexpr (IS_OUTER) {
        const u32 group = tile / TILES_DOWN;
        return {group, start_of(group), ends[group] - start_of(group), tile % TILES_DOWN * TILE_ROWS, left};
    }
    // Each lane takes one of 32 groups, and adds up the tiles of those up to its own.
    for (u32 base = 0; base < GROUPS; base += WARP) {
        const u32 own = threadIdx.x % WARP, start = start_of(base + own), end = start_of(base + own + 1);
        const u32 tiles = (end - start + TILE_ROWS - 1) / TILE_ROWS;
        u32 so_far = tiles;
        EACH(bit, 5) {
            const u32 earlier = __shfl_up_sync(WHOLE_WARP, so_far, 1 << bit);
            if (own >= 1 << bit) so_far += earlier;
        }
        // The lowest lane whose sum has passed the tile has its group.
        if (const u32 reached = __ballot_sync(WHOLE_WARP, tile < so_far)) {
            const u32 owner = __ffs(reached) - 1, first = __shfl_sync(WHOLE_WARP, start + (tile - (so_far - tiles)) * TILE_ROWS, owner);
            return {base + owner, first, min(TILE_ROWS, __shfl_sync(WHOLE_WARP, end, owner) - first), 0, left};
        }
        tile -= __shfl_sync(WHOLE_WARP, so_far, WARP - 1);
    }
    return {};
}

// The scale of a block in four bits, in the two steps between which its loads have time to arrive.
struct Scale {
    float factor = 0.0f;
    u32 code = 0;

    INLINE void load(const Arguments& at, u64 block) {
        factor = global(at.scales)[block / max(SCALE_GROUP, 1u)];
        if (SCALE_GROUP > 0) code = global(at.scale_codes)[block];
    }
    INLINE float value(const float* meanings) const { return SCALE_GROUP > 0 ? multiply(meanings[code], factor) + meanings[256] : factor; }
};
