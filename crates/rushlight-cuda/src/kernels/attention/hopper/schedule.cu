// Writes the record of one block of rows, which are keys if `blockIdx.y` is 1. A thread takes a row.

extern "C" __global__ void __launch_bounds__(THREADS) $name(const __grid_constant__ Arguments args) {
    const bool by_key = blockIdx.y;
    const u32 rows = by_key ? args.keys : args.queries, blocks = blocks_of(rows);
    const u32 entry = blockIdx.x / blocks, block = blockIdx.x % blocks;
    if (entry >= args.batch) return;
    const Range* const ranges = global(args.ranges) + (u64)entry * args.queries;
    const auto seen_by = [&](u32 first, u32 last) {
        first = min(first, rows - 1), last = min(last, rows - 1);
        return by_key ? seers_of(first, last, ranges, args.queries) : Range{ranges[first].start, ranges[last].end};
    };
    const auto length_of = [&](u32 number) {
        const Range seen = seen_by(number * BLOCK_ROWS, (number + 1) * BLOCK_ROWS - 1);
        return seen.end - seen.start;
    };
    const u32 row = block * BLOCK_ROWS + threadIdx.x;
    const Range seen = seen_by(row, row);
    const i32 length = length_of(block);
    // Counting the blocks that come before this one sorts them all, with no block waiting for another.
    u32 rank = 0;
    for (u32 first = 0; first < blocks; first += THREADS) {
        const u32 other = first + threadIdx.x;
        const i32 other_length = length_of(other);
        rank += __syncthreads_count(other < blocks && (other_length > length || (other_length == length && other < block)));
    }
    Record& record = records(args, by_key)[entry * blocks + rank];
    record.seen[threadIdx.x] = seen;
    if (threadIdx.x == 0) record.top = block * BLOCK_ROWS;
}
