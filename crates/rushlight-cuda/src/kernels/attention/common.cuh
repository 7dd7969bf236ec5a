// What both families of kernels use. In either, four neighbouring threads share a row of scores, and each holds two
// neighbouring columns of every eight.

#define INFINITE __uint_as_float(0x7f800000u)
// For a lambda that is called twice, and whose arrays must stay in registers.
#define INLINED __attribute__((always_inline))

INLINE u32 lane() { return threadIdx.x % WARP; }

INLINE float half_of(u32 pair, u32 high) { return IS_BF16 ? BF16::widen(pair >> 16 * high) : F16::widen(pair >> 16 * high); }

// A query's number in [batch, heads, queries].
INLINE u64 query_number(const Arguments& args, u32 entry, u32 head, u32 query) {
    return (u64)(entry * args.heads + head) * args.queries + query;
}

INLINE u32 shared_start() {
    extern __shared__ __align__(128) u8 dynamic[];
    return (u32)__cvta_generic_to_shared(dynamic);
}

template <class T> INLINE T& shared_at(u32 address) { return *(T*)__cvta_shared_to_generic(address); }

// The four threads that share a row combine their values, and all get the same bits.
template <class Combine> INLINE float across_row(float value, Combine combine) {
    EACH(i, 2) value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, 1 << i));
    return value;
}

INLINE float row_sum(float value) { return across_row(value, [](float a, float b) { return a + b; }); }
INLINE float row_max(float value) { return across_row(value, [](float a, float b) { return fmaxf(a, b); }); }

// A value that all lanes already have. The shuffle tells the compiler so, which can then keep it, and all that follows
// from it, in the registers that a warp shares.
INLINE i32 same_in_warp(i32 value) { return __shfl_sync(WHOLE_WARP, value, 0); }
INLINE Range same_in_warp(Range range) { return {same_in_warp(range.start), same_in_warp(range.end)}; }

// The queries that see any key from `first` to `last`. No bound decreases, so they run from the first whose range ends
// past `first`, up to the first whose range starts past `last`.
INLINE Range seers_of(i32 first, i32 last, const Range* ranges, u32 queries) {
    // Both searches go in one loop, so that their loads wait side by side.
    u32 ended = 0, started = 0;
    // Each count is found bit by bit, from the highest that `queries` has.
    for (u32 step = 1u << (31 - __clz(queries)); step > 0; step /= 2) {
        if (ended + step <= queries && ranges[ended + step - 1].end <= first) ended += step;
        if (started + step <= queries && ranges[started + step - 1].start <= last) started += step;
    }
    return {(i32)ended, (i32)started};
}
