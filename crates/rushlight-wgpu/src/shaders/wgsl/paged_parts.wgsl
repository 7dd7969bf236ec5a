// A workgroup attends with up to four query heads of one row, which share a key head, to one part
// of the keys that the row sees. A vec4f of scores holds one for each of these heads.
//
// It takes a tile of keys at a time. First each thread scores one key. Then teams of LANES threads
// share the values, of which a thread takes four dimensions in each chunk.
const TILE = $TILEu;
const SIDE = $SIDEu;
const LANES = $LANESu;
const QUADS = $QUADSu;
const UNSEEN = 0xffffffffu;

// Each column holds one dimension of the four heads.
var<workgroup> queries: array<mat4x4f, QUADS>;
var<workgroup> shares: array<vec4f, TILE>;
var<workgroup> maxima: array<vec4f, SIDE>;
var<workgroup> keys: array<u32, TILE>;
var<workgroup> shared_span: vec2u;
var<private> member: u32;

// The positions in one of the even splits of what a row sees.
fn span_of(row: u32, split: u32) -> vec2u {
    let end = checked_index(i64_from_i32(load_lengths(row)), args.positions + 1u);
    let start = remaining(args.window, end);
    let tiles = (end - start + TILE - 1u) / TILE;
    let share = (tiles + args.splits - 1u) / args.splits * TILE;
    return min(start + vec2u(split, split + 1u) * share, vec2u(end));
}

// Where the token at `position` starts in the cache, if it lies in this band.
fn token_at(row: u32, position: u32, band: u32) -> u32 {
    let listed = load_pages(row * args.width + position / args.page_size);
    let token = checked_index(i64_from_i32(listed), args.pages) * args.page_size + position % args.page_size;
    return select(UNSEEN, token * args.token_size, token / args.band == band);
}

fn scores_of_key(key: u32) -> vec4f {
    var products = vec4f();
    for (var quad = 0u; quad < QUADS; quad++) {
        products = multiply_add(queries[quad], load4_cache(key + 4u * quad, args.head_size - 4u * quad), products);
    }
    return scores_of(products).value;
}

// SIDE threads each take every SIDE-th score, and then all take the greatest of theirs. The first
// barrier keeps the last tile's weights and keys until all have used them, and the last frees `shares`
// for the next.
fn greatest_of_tile(own: vec4f) -> vec4f {
    workgroupBarrier();
    shares[member] = own;
    workgroupBarrier();
    var greatest = own;
    if member < SIDE {
        for (var other = member + SIDE; other < TILE; other += SIDE) { greatest = max(greatest, shares[other]); }
        maxima[member] = greatest;
    }
    workgroupBarrier();
    for (var other = 0u; other < SIDE; other++) { greatest = max(greatest, maxima[other]); }
    return greatest;
}

// The sum over the threads that are `stride` apart. Only the first of them gets it.
fn sum_across(own: vec4f, stride: u32) -> vec4f {
    workgroupBarrier();
    shares[member] = own;
    workgroupBarrier();
    var sum = own;
    if member < stride {
        for (var other = member + stride; other < TILE; other += stride) { sum += shares[other]; }
    }
    return sum;
}

@compute @workgroup_size(TILE)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = first_group() + local_group;
    member = thread;
    let row = group.y;
    let kv_head = group.x / args.groups_per_key;
    let heads_before = group.x % args.groups_per_key * 4u;
    let heads = min(args.heads_per_key - heads_before, 4u);
    let first_query = row * args.heads + kv_head * args.heads_per_key + heads_before;
    let first_part = (first_query * args.parts + group.z) * PART;

    // A loop with barriers needs bounds that the compiler knows to be the same in all threads.
    if thread == 0u { shared_span = span_of(row, group.z % args.splits); }
    let span = workgroupUniformLoad(&shared_span);
    if span.x == span.y {
        if thread < heads { store4_parts(first_part + thread * args.parts * PART + SOFTMAX, 4u, vec4f(LOWEST, 0.0, 0.0, 0.0)); }
        return;
    }
    for (var quad = thread; quad < QUADS; quad += TILE) {
        var by_head: mat4x4f;
#each HEAD in 4
        by_head[$HEAD] = load4_queries((first_query + min($HEADu, heads - 1u)) * args.head_size + 4u * quad, args.head_size - 4u * quad);
#end
        queries[quad] = transpose(by_head);
    }
    workgroupBarrier();

    var greatest = vec4f(LOWEST);
    var own_total = vec4f();
#each CHUNK in $CHUNKS
    let dimension_$CHUNK = 4u * ($CHUNKu * LANES + thread % LANES);
    var sums_$CHUNK = mat4x4f();
#end
    for (var first = span.x; first < span.y; first += TILE) {
        var key = UNSEEN;
        var scores = vec4f(LOWEST);
        if first + thread < span.y { key = token_at(row, first + thread, group.z / args.splits); }
        if key != UNSEEN {
            key += kv_head * args.head_size;
            scores = scores_of_key(key);
        }
        let raised = max(greatest, greatest_of_tile(scores));
        let fading = exponentials(greatest - raised);
        let weights = select(vec4f(), exponentials(scores - raised), key != UNSEEN);
        greatest = raised;
        own_total = own_total * fading + weights;
        shares[thread] = weights;
        keys[thread] = key;
        workgroupBarrier();
#each CHUNK in $CHUNKS
#each HEAD in 4
        sums_$CHUNK[$HEAD] *= fading[$HEAD];
#end
#end
        for (var other = thread / LANES; other < TILE; other += TILE / LANES) {
            if keys[other] != UNSEEN {
                let values = keys[other] + args.token_size / 2u;
#each CHUNK in $CHUNKS
                let value_$CHUNK = load4_cache(values + dimension_$CHUNK, remaining(dimension_$CHUNK, args.head_size));
#each HEAD in 4
                sums_$CHUNK[$HEAD] = fma(vec4f(shares[other][$HEAD]), value_$CHUNK, sums_$CHUNK[$HEAD]);
#end
#end
            }
        }
    }

    let total = sum_across(own_total, 1u);
#each HEAD in 4
    if $HEADu < heads {
        let part = first_part + $HEADu * args.parts * PART;
        if thread == 0u { store4_parts(part + SOFTMAX, 4u, vec4f(greatest[$HEAD], total[$HEAD], 0.0, 0.0)); }
#each CHUNK in $CHUNKS
        let sum_$CHUNK = sum_across(sums_$CHUNK[$HEAD], LANES);
        if thread < LANES { store4_parts(part + dimension_$CHUNK, remaining(dimension_$CHUNK, SOFTMAX), sum_$CHUNK); }
#end
    }
#end
}
