// A workgroup computes a tile of an f16 product, over one slice of the depth. It stages DEPTH steps
// of both factors as they lie in memory. The teams take turns at the tile's matrices, both down and
// across, so that one matrix of each team makes a block.
const DEPTH = $DEPTHu;
const TEAMS_ACROSS = $TEAMS_ACROSSu;
const BLOCK_ROWS = TEAMS / TEAMS_ACROSS * SIZE;
const BLOCK_COLS = TEAMS_ACROSS * SIZE;
const LINES_a = $DOWNu * BLOCK_ROWS;
const LINES_b = $ACROSSu * BLOCK_COLS;
const START_a = 0u;
const START_b = RUNS_a * PITCH_a;
const SUMS_PITCH = LINES_b + 4u;

// The first `count` of eight halves, and zeros. Word `w` has half `2 w` in its low bits and the next in
// its high ones.
fn first_halves(words: vec4u, count: u32) -> vec4u {
    let starts = vec4u(0u, 2u, 4u, 6u);
    return words & (select(vec4u(), vec4u(0xffffu), starts < vec4u(count)) | select(vec4u(), vec4u(0xffff0000u), starts + 1u < vec4u(count)));
}

// A line is a row of `a` or a column of `b`. Each factor is staged as RUNS runs of LENGTH halves
// that are neighbours in memory. An octet's place is its line and its depth within the tile.
#each F in a b
#if $F in $ALONG_DEPTH
const RUNS_$F = LINES_$F;
const LENGTH_$F = DEPTH;
fn place_$F(octet: u32) -> vec2u { return vec2u(octet * 8u / DEPTH, octet * 8u % DEPTH); }
fn offset_$F(place: vec2u, pitch: u32) -> u32 { return place.x * pitch + place.y; }
#else
const RUNS_$F = DEPTH;
const LENGTH_$F = LINES_$F;
fn place_$F(octet: u32) -> vec2u { return vec2u(octet * 8u % LINES_$F, octet * 8u / LINES_$F); }
fn offset_$F(place: vec2u, pitch: u32) -> u32 { return place.y * pitch + place.x; }
#end
// With the padding, neighbouring runs start in different banks.
const PITCH_$F = LENGTH_$F + 8u;

// An octet that starts within the matrix is loaded whole. The pitch is a multiple of 8, so it stays
// within its run's padding.
fn fetch_$F(entry: u32, corner: vec2u, octet: u32, end: u32) -> vec4u {
    let place = corner + place_$F(octet);
    return load8_$F(entry * args.batch_stride_$F + offset_$F(place, args.pitch_$F), place.x < args.lines_$F && place.y < end);
}

// What lies past a run's end must be cleared only if it would enter a sum.
fn stage_$F(words: vec4u, octet: u32, depths: u32) {
    let place = place_$F(octet);
#if $F in $RAGGED
    stage8(START_$F + offset_$F(place, PITCH_$F), first_halves(words, remaining(place.y, depths)));
#else
    stage8(START_$F + offset_$F(place, PITCH_$F), words);
#end
}
#end

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32, @builtin(subgroup_id) team: u32) {
    let group = first_group() + local_group;
    let entry = group.z / args.slices;
    let start = group.z % args.slices * args.slice_depth;
    let end = min(start + args.slice_depth, args.k);
    let first_line_a = group.y * LINES_a;
    let first_line_b = group.x * LINES_b;
    let own_row = team / TEAMS_ACROSS * SIZE;
    let own_col = team % TEAMS_ACROSS * SIZE;

#each I in $DOWN
#each J in $ACROSS
    var sums_$I_$J = Sums();
#end
#end
#each N in $FETCHES_A
    var a_$N = fetch_a(entry, vec2u(first_line_a, start), thread + $Nu * THREADS, end);
#end
#each N in $FETCHES_B
    var b_$N = fetch_b(entry, vec2u(first_line_b, start), thread + $Nu * THREADS, end);
#end
    // The loads for the next round are on their way while this one multiplies.
    for (var depth = start; depth < end; depth += DEPTH) {
#each N in $FETCHES_A
        stage_a(a_$N, thread + $Nu * THREADS, end - depth);
#end
#each N in $FETCHES_B
        stage_b(b_$N, thread + $Nu * THREADS, end - depth);
#end
        workgroupBarrier();
#each N in $FETCHES_A
        a_$N = fetch_a(entry, vec2u(first_line_a, depth + DEPTH), thread + $Nu * THREADS, end);
#end
#each N in $FETCHES_B
        b_$N = fetch_b(entry, vec2u(first_line_b, depth + DEPTH), thread + $Nu * THREADS, end);
#end
#each STEP in $STEPS
        if team < TEAMS {
#each J in $ACROSS
            let right_$J = right_$WAY_B(START_b + offset_b(vec2u(own_col + $Ju * BLOCK_COLS, $STEPu * SIZE), PITCH_b), PITCH_b);
#end
#each I in $DOWN
            let left_$I = left_$WAY_A(START_a + offset_a(vec2u(own_row + $Iu * BLOCK_ROWS, $STEPu * SIZE), PITCH_a), PITCH_a);
#each J in $ACROSS
            sums_$I_$J = coopMultiplyAdd(left_$I, right_$J, sums_$I_$J);
#end
#end
        }
#end
        // All teams must be done with the stage before the next round overwrites it.
        workgroupBarrier();
    }

    // The sums leave a strip of blocks at a time, and neighbouring threads take neighbouring quads.
#each I in $DOWN
    if team < TEAMS {
#each J in $ACROSS
        stage_sums(own_row * SUMS_PITCH + own_col + $Ju * BLOCK_COLS, SUMS_PITCH, sums_$I_$J);
#end
    }
    workgroupBarrier();
    for (var quad = 0u; quad < BLOCK_ROWS * LINES_b / 4u; quad += THREADS) {
        let row = (quad + thread) * 4u / LINES_b;
        let col = (quad + thread) * 4u % LINES_b;
        finish(group.z, first_line_a + $Iu * BLOCK_ROWS + row, first_line_b + col, staged_sums(row * SUMS_PITCH + col));
    }
    // The next strip overwrites `floats`.
    workgroupBarrier();
#end
}
