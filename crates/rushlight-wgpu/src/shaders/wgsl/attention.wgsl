// What the attention kernels share. A workgroup of 8 x 8 threads owns 32 positions of one head
// and goes over the other side's positions 32 at a time, so no score is ever written to memory.
//
// Everything is a 32 x 32 tile, of which a thread holds a mat4x4f: its vectors are the rows
// `down + 8 i`. In a tile of a head's vectors, which covers one chunk of 32 dimensions, they hold the
// dimensions from `4 across`. In a tile of scores they hold the columns `across + 8 j`.
const TILE = 32u;
const SIDE = 8u;
const CHUNKS = $CHUNKSu;
// One more than a row's vectors, so that the rows start in different banks.
const PITCH = SIDE + 1u;
const SPREAD = vec4u(0u, 8u, 16u, 24u);

var<workgroup> left: array<vec4f, TILE * PITCH>;
var<workgroup> right: array<vec4f, TILE * PITCH>;
var<private> down: u32;
var<private> across: u32;
var<private> entry: u32;
var<workgroup> shared_span: vec2u;

#each X in $HEADS
fn place_$X(head: u32, position: u32, chunk: u32) -> vec2u {
    let dimension = chunk * TILE + across * 4u;
    let index = entry * args.batch_stride_$X + head * args.head_stride_$X + position * args.position_stride_$X + dimension;
    return vec2u(index, select(0u, remaining(dimension, args.head_size), position < args.positions_$X));
}

fn fetch_$X(head: u32, first: u32, chunk: u32) -> mat4x4f {
    var tile: mat4x4f;
#each I in 4
    let place_$I = place_$X(head, first + down + SPREAD[$I], chunk);
    tile[$I] = load4_$X(place_$I.x, place_$I.y);
#end
    return tile;
}

fn put_$X(head: u32, first: u32, chunk: u32, tile: mat4x4f) {
#each I in 4
    let place_$I = place_$X(head, first + down + SPREAD[$I], chunk);
    store4_$X(place_$I.x, place_$I.y, tile[$I]);
#end
}
#end

fn stage(left_tile: mat4x4f, right_tile: mat4x4f) {
    workgroupBarrier();
#each I in 4
    left[(down + SPREAD[$I]) * PITCH + across] = left_tile[$I];
    right[(down + SPREAD[$I]) * PITCH + across] = right_tile[$I];
#end
    workgroupBarrier();
}

fn four_of_right(row: u32, vector: u32) -> mat4x4f {
    let at = row * PITCH + vector;
    return mat4x4f(right[at], right[at + SPREAD.y * PITCH], right[at + SPREAD.z * PITCH], right[at + SPREAD.w * PITCH]);
}

// Adds the dot product of each of `own` with each of `others` to a tile of scores.
fn add_products(scores: mat4x4f, own: mat4x4f, others: mat4x4f) -> mat4x4f {
    stage(own, others);
    var sums = scores;
    for (var vector = 0u; vector < SIDE; vector++) {
        let factor = transpose(four_of_right(across, vector));
#each I in 4
        sums[$I] = multiply_add(factor, left[(down + SPREAD[$I]) * PITCH + vector], sums[$I]);
#end
    }
    return sums;
}

// Adds `others` to a tile of vectors, weighted by a tile of scores.
fn add_weighted(vectors: mat4x4f, weights: mat4x4f, others: mat4x4f) -> mat4x4f {
    stage(weights, others);
    var sums = vectors;
    for (var vector = 0u; vector < SIDE; vector++) {
        let factor = four_of_right(vector, across);
#each I in 4
        sums[$I] = multiply_add(factor, left[(down + SPREAD[$I]) * PITCH + vector], sums[$I]);
#end
    }
    return sums;
}

// The sum and the maximum, for each of a thread's four rows, over the threads that share them.
struct RowTotals { sum: vec4f, greatest: vec4f }

fn across_rows(own: vec4f) -> RowTotals {
    workgroupBarrier();
    left[down * PITCH + across] = own;
    workgroupBarrier();
    var totals = RowTotals(vec4f(), own);
    for (var other = 0u; other < SIDE; other++) {
        let share = left[down * PITCH + other];
        totals = RowTotals(totals.sum + share, max(totals.greatest, share));
    }
    return totals;
}

// The keys that a query sees, from `x` up to `y`. Neither decreases from query to query.
fn range_of(query: u32) -> vec2u {
#if $RANGED
    let at = 2u * (entry * args.queries + min(query, args.queries - 1u));
    return vec2u(u32(load_ranges(at)), u32(load_ranges(at + 1u)));
#else
    return vec2u(0u, select(args.keys, min(args.keys, query + 1u), args.causal != 0u));
#end
}

// The ranges of four queries. That of a query past the end is empty.
struct Ranges { start: vec4u, end: vec4u }

fn ranges_of(query: vec4u) -> Ranges {
#each I in 4
    let range_$I = range_of(query[$I]);
#end
    let end = vec4u(range_0.y, range_1.y, range_2.y, range_3.y);
    return Ranges(vec4u(range_0.x, range_1.x, range_2.x, range_3.x), select(vec4u(), end, query < vec4u(args.queries)));
}

fn within(key: vec4u, start: vec4u, end: vec4u) -> vec4<bool> { return (key >= start) & (key < end); }

// A loop with barriers needs bounds that the compiler knows to be the same in all threads, as no
// load from a buffer is. So one thread's span goes through the workgroup's memory.
fn uniform_span(span: vec2u) -> vec2u {
    if down == 0u && across == 0u { shared_span = span; }
    return workgroupUniformLoad(&shared_span);
}

// The keys that any of a tile of queries sees.
fn keys_seen_by(first_query: u32) -> vec2u {
#if $RANGED
    return uniform_span(vec2u(range_of(first_query).x, range_of(first_query + TILE - 1u).y));
#else
    return vec2u(0u, range_of(first_query + TILE - 1u).y);
#end
}

// The queries that see any of a tile of keys: from the first whose range ends past the tile's first
// key, up to the first whose range starts past its last.
fn queries_that_see(first_key: u32) -> vec2u {
#if $RANGED
    var span = vec2u();
    for (var stride = 1u << firstLeadingBit(args.queries); stride > 0u; stride /= 2u) {
        let next = span + stride;
        if next.x <= args.queries && range_of(next.x - 1u).y <= first_key { span.x = next.x; }
        if next.y <= args.queries && range_of(next.y - 1u).x < first_key + TILE { span.y = next.y; }
    }
    return uniform_span(span);
#else
    return vec2u(first_key * args.causal, args.queries);
#end
}

// A query's number in `[batch, heads, queries]`.
fn row_of(head: u32, query: vec4u) -> vec4u {
    return (entry * args.heads + head) * args.queries + min(query, vec4u(args.queries - 1u));
}

fn after_dropout(weights: vec4f, row: vec4u, key: vec4u) -> vec4f {
#if $DROPOUT
    let seed = vec2u(args.dropout_key_low, args.dropout_key_high);
    var draws: vec4f;
#each J in 4
    draws[$J] = random_uniform(seed, add_i64(wide_product(row[$J], args.keys), vec2u(key[$J], 0u)));
#end
    return select(vec4f(), weights * bitcast<f32>(args.kept_scale), draws >= vec4f(bitcast<f32>(args.rate)));
#else
    return weights;
#end
}

// The workgroups of the last queries start first: under a causal mask they take longest.
fn first_query_of(tile: u32) -> u32 { return ((args.queries - 1u) / TILE - tile) * TILE; }

fn take_place(thread: u32, batch_entry: u32) {
    down = thread / SIDE;
    across = thread % SIDE;
    entry = batch_entry;
}
