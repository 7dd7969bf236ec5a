// The first parameter of every kernel of both families, as `Arguments` in attention/own.rs lays it out.

struct Heads {
    u16* start;
    u64 entry_stride, head_stride, position_stride;
    INLINE u16* at(u32 entry, u32 head, u32 position) const {
        return global(start) + entry * entry_stride + head * head_stride + position * position_stride;
    }
};

// From `start` up to `end`. It is empty unless `start < end`.
struct alignas(8) Range { i32 start, end; };

// What the gradient needs of a query: its log-sum-exp to base 2, and `d_output · output`.
struct alignas(8) Terms { float log_sum, mean; };

struct Arguments {
    Heads q, k, v, output, d_output, dq, dk, dv;
    const float *scale, *cap, *sinks;
    const u64* dropout_key;
    // The keys that each query sees.
    const Range* ranges;
    float* log_sum_exp;
    // These six lie in the workspace.
    Terms* terms;
    // The queries that see each key, or on Hopper the records of the blocks.
    Range* seers;
    // [dk or dv, entry, key head, part, key, element]
    float* part_sums;
    // For dq in fixed point on Hopper: whether it is given up, and the `Peaks` and `Totals` of `terms.cuh`.
    u32* sweeps_twice;
    void *peaks, *totals;
    u32 batch, heads, kv_heads, queries, keys;
    // Into how many parts the query heads of a key head are cut.
    u32 parts;
};
