// What the plain attention kernels share. A workgroup of 8 x 8 threads owns 32 positions of one head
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

// The first barrier keeps the tiles before until all have read them, and the second makes these whole.
fn stage(left_tile: mat4x4f, right_tile: mat4x4f) {
    workgroupBarrier();
#each I in 4
    left[(down + SPREAD[$I]) * PITCH + across] = left_tile[$I];
    right[(down + SPREAD[$I]) * PITCH + across] = right_tile[$I];
#end
    workgroupBarrier();
}

// One vector of each of the rows `row + 8 j`, which are those of a thread's four scores.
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

fn take_place(thread: u32, batch_entry: u32) {
    down = thread / SIDE;
    across = thread % SIDE;
    entry = batch_entry;
    is_first_thread = thread == 0u;
}
