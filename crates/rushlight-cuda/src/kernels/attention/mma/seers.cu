// Finds the queries that see each key.

extern "C" __global__ void __launch_bounds__(THREADS) $name(const __grid_constant__ Arguments args) {
    const u64 index = (u64)blockIdx.x * THREADS + threadIdx.x;
    if (index >= (u64)args.batch * args.keys) return;
    const i32 key = index % args.keys;
    args.seers[index] = seers_of(key, key, args.ranges + index / args.keys * args.queries, args.queries);
}
