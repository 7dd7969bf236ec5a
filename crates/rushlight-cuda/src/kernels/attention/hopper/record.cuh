// What a sweep under ranges needs to know of a block of rows. `schedule.cu` writes these for the blocks of queries and
// then for those of keys, and within each batch entry the longest sweep comes first.
struct alignas(16) Record {
    // The columns that each row sees. A row past the end passes for the last.
    Range seen[BLOCK_ROWS];
    u32 top;
};

INLINE u32 blocks_of(u32 rows) { return (rows + BLOCK_ROWS - 1) / BLOCK_ROWS; }

INLINE Record* records(const Arguments& args, bool by_key) {
    return global((Record*)args.seers) + (by_key ? args.batch * blocks_of(args.queries) : 0);
}
