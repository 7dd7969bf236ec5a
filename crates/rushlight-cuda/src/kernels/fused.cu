// A block takes one tile of the columns in BLOCK_ROWS rows. Each of its TEAMS takes a row at a time.
$signature($parameters) {
    let_next_start();
    await_earlier();
    const Block block = BLOCKS > GRID_WIDTH ? (Block)blockIdx.y * GRID_WIDTH + blockIdx.x : blockIdx.x;
    if (BLOCKS > GRID_WIDTH && block >= BLOCKS) return;
    const u32 team = TEAMS == 1 ? 0 : threadIdx.x / TEAM;
    const u32 member = TEAMS == 1 ? threadIdx.x : threadIdx.x % TEAM;
    const Row row_block = ROWS <= BLOCK_ROWS ? 0 : block / TILES;
    const Col tile_start = (Col)(ROWS <= BLOCK_ROWS && TILES > 1 ? block : block % TILES) * TILE_VECTORS;
$before_rows
#pragma unroll ROW_UNROLL
    for (Row done = 0; done < BLOCK_ROWS; done += TEAMS) {
        const Row row = row_block * BLOCK_ROWS + done + team;
        // A team without a row still runs, since its threads take part in shuffles and barriers.
        const bool active = (BLOCK_ROWS % TEAMS == 0 || done + team < BLOCK_ROWS) && (ROWS % BLOCK_ROWS == 0 || row < ROWS);
$each_row
    }
$after_rows
}
