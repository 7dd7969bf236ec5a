// Finds the queries that see each key. No bound decreases, so they run from the first whose range ends past the key, up
// to the first whose range starts past it.

extern "C" __global__ void __launch_bounds__(THREADS) $name(const __grid_constant__ Arguments args) {
    const u64 index = (u64)blockIdx.x * THREADS + threadIdx.x;
    if (index >= (u64)args.batch * args.keys) return;
    const Range* const ranges = args.ranges + index / args.keys * args.queries;
    const i32 key = index % args.keys;
    // Both searches go in one loop, so that their loads wait side by side.
    u32 ended = 0, started = 0;
    for (u32 step = 1u << (31 - __clz(args.queries)); step > 0; step /= 2) {
        if (ended + step <= args.queries && ranges[ended + step - 1].end <= key) ended += step;
        if (started + step <= args.queries && ranges[started + step - 1].start <= key) started += step;
    }
    args.seers[index] = {(i32)ended, (i32)started};
}
