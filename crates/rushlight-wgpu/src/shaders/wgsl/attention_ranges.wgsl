// Which keys the queries of an attention see, and which weights dropout keeps. A workgroup owns TILE
// positions of one head in the batch's `entry`.
var<private> entry: u32;
var<private> is_first_thread: bool;
var<workgroup> shared_span: vec2u;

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
    if is_first_thread { shared_span = span; }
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
    // No bound decreases, so each count is found bit by bit, from the highest.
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
