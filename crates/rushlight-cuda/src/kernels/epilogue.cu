// One kernel behind a fused matmul, which takes the columns from FIRST up to END. With two PRODUCTS it reads them in pairs
// that lie RUN apart, so a row needs half a warp.
namespace $epilogue {
$constants
constexpr u32 ROW_LANES = WARP / PRODUCTS, BATCH = WARP_ROWS / PRODUCTS, RUN_VECTORS = RUN / LANES;

INLINE void finish(Memory memory, u32 tile, u32 warp, u32 parity,$parameters) {
    const u32 top = top_of(tile), left = left_of(tile);
    if ((FIRST > 0 && left + TILE_COLS <= FIRST) || (END < COLS && left >= END)) return;
    const u32 lane = threadIdx.x % WARP, member = lane % ROW_LANES, first_row = warp * WARP_ROWS + lane / ROW_LANES * BATCH;
    // The thread's first vector of a row in the tile, and the column of the kernel's own grid that this stands for.
    const u32 vector = PRODUCTS == 1 ? member : member + member / RUN_VECTORS * RUN_VECTORS, start = left + vector * LANES;
    const Col col = PRODUCTS == 1 ? start - FIRST : (start - FIRST) / (2 * RUN) * RUN + start % RUN;
    const bool has_columns = (FIRST % TILE_COLS == 0 || start >= FIRST) && (END % TILE_COLS == 0 || start < END);
$before_rows
    EACH_ROW(top + first_row)
$load_ahead
    END_ROW
    wait_for(memory.written(), parity);
#pragma unroll 1
    for (u32 done = first_row; done < TILE_ROWS; done += ROUND) {
$take_loads
        if (done + ROUND < TILE_ROWS) {
            EACH_ROW(top + done + ROUND)
$load_ahead
            END_ROW
        } else if (END == COLS || left + TILE_COLS <= END) {
            // The tile's last kernel has the warp's last rows in its registers, so the buffer is free before their
            // arithmetic is done.
            arrive(memory.taken());
        }
        EACH_ROW(top + done)
$each_row
        END_ROW
    }
$after_rows
}
}
