// What the attention kernels on cooperative matrices share. A workgroup owns 64 rows of one head, 16
// in each team, and sweeps over the columns that they see, 32 at a time. The rows are queries and the
// columns keys, or the other way round. Whichever they are, the products are
//     scores = own_0 swept_0ᵀ, from q and k        slopes = own_1 swept_1ᵀ, from d_output and v
//     result_0 += weights swept_0                  result_1 += weights swept_1
const TILE = 64u;
const SPAN = 32u;
// The head size, rounded up to a span.
const HEAD = $HEADu;
// The padding puts neighbouring rows into different banks.
const PITCH = HEAD + 8u;
const WEIGHTS_PITCH = SPAN + 8u;
const SUMS_PITCH = SPAN + 4u;
// Both swept tiles come first in `halves`, and together they have room for an own one.
const WEIGHTS = TILE * PITCH;

// Between the products, SHARERS threads have a row of a span, and each QUADS quads of its columns.
const SHARERS = THREADS / TILE;
const QUADS = SPAN / 4u / SHARERS;
alias Quads = array<vec4f, QUADS>;

var<private> thread: u32;
var<private> team: u32;
var<workgroup> row_shares: array<f32, THREADS>;

fn take_place(thread_number: u32, subgroup: u32, batch_entry: u32) {
    thread = thread_number;
    team = subgroup;
    entry = batch_entry;
    is_first_thread = thread == 0u;
}

// These follow from the thread's number alone, so a thread's row may be one that another team
// multiplies. That is why the barriers are the whole workgroup's.
fn own_row() -> u32 { return thread / SHARERS; }
fn own_column(quad: u32) -> u32 { return (thread % SHARERS * QUADS + quad) * 4u; }
fn own_columns(quad: u32) -> vec4u { return own_column(quad) + vec4u(0u, 1u, 2u, 3u); }
fn team_row(matrix: u32) -> u32 { return team * (TILE / TEAMS) + matrix * SIZE; }

// The sum and the maximum of what the threads of a row have.
fn across_row(own: f32) -> vec2f {
    workgroupBarrier();
    row_shares[thread] = own;
    workgroupBarrier();
    var totals = vec2f(0.0, own);
    for (var other = 0u; other < SHARERS; other++) {
        let share = row_shares[own_row() * SHARERS + other];
        totals = vec2f(totals.x + share, max(totals.y, share));
    }
    return totals;
}

#each X in $HEADS
fn index_$X(head: u32, position: u32, dimension: u32) -> u32 {
    return entry * args.batch_stride_$X + head * args.head_stride_$X + position * args.position_stride_$X + dimension;
}

// The octets of a tile are counted along its rows.
fn fetch_$X(head: u32, first: u32, octet: u32) -> vec4u {
    let position = first + octet * 8u / HEAD;
    let dimension = octet * 8u % HEAD;
    return load8_$X(index_$X(head, position, dimension), position < args.positions_$X && dimension < args.head_size);
}
#end

fn stage_octet(first_row: u32, octet: u32, words: vec4u) { stage8((first_row + octet * 8u / HEAD) * PITCH + octet * 8u % HEAD, words); }

// The next span's vectors wait in registers while the present one is multiplied.
#each T in 2
#each N in $FETCHES
var<private> fetched_$T_$N: vec4u;
#end

fn fetch_span_$T(head: u32, first: u32) {
#each N in $FETCHES
    fetched_$T_$N = fetch_swept_$T(head, first, thread + $Nu * THREADS);
#end
}

fn stage_span_$T() {
#each N in $FETCHES
    if thread + $Nu * THREADS < SPAN * HEAD / 8u { stage_octet($Tu * SPAN, thread + $Nu * THREADS, fetched_$T_$N); }
#end
}
#end

// What the teams have just put into `floats`.
fn own_quads() -> Quads {
    workgroupBarrier();
    var quads: Quads;
#each Q in $QUADS
    quads[$Q] = staged_sums(own_row() * SUMS_PITCH + own_column($Qu));
#end
    return quads;
}

#each T in $OWN_TILES
#each I in $DOWN
#each D in $DEPTHS
var<private> own_$T_$I_$D: Left;
#end
#end

// Loads the own rows into the teams' matrices by way of the swept tiles' room, which the last barrier
// frees again.
fn hold_own_$T(head: u32, first: u32) {
    for (var octet = thread; octet < TILE * HEAD / 8u; octet += THREADS) { stage_octet(0u, octet, fetch_own_$T(head, first, octet)); }
    workgroupBarrier();
    if team < TEAMS {
#each I in $DOWN
#each D in $DEPTHS
        own_$T_$I_$D = left_along(team_row($Iu) * PITCH + $Du * SIZE, PITCH);
#end
#end
    }
    workgroupBarrier();
}

// The dot product of each own row with each staged vector. The first barrier makes the span whole, and
// shows that all have read their last quads from `floats`.
fn products_$T() -> Quads {
    workgroupBarrier();
#each J in $ACROSS
    if team < TEAMS {
#each I in $DOWN
        var sums_$I = Sums();
#end
#each D in $DEPTHS
        let right_$D = right_along(($Tu * SPAN + $Ju * SIZE) * PITCH + $Du * SIZE, PITCH);
#each I in $DOWN
        sums_$I = coopMultiplyAdd(own_$T_$I_$D, right_$D, sums_$I);
#end
#end
#each I in $DOWN
        stage_sums(team_row($Iu) * SUMS_PITCH + $Ju * SIZE, SUMS_PITCH, sums_$I);
#end
    }
#end
    return own_quads();
}
#end

#each T in $RESULTS
#each I in $DOWN
#each D in $DEPTHS
var<private> sums_$T_$I_$D: Sums;
#end
#end

// It ends with a barrier, so that the next span or the next weights can be staged.
fn add_weighted_$T(weights: Quads) {
#each Q in $QUADS
    stage4(WEIGHTS + own_row() * WEIGHTS_PITCH + own_column($Qu), vec2u(narrow_pair_f16(weights[$Q].xy), narrow_pair_f16(weights[$Q].zw)));
#end
    workgroupBarrier();
#each J in $ACROSS
    if team < TEAMS {
#each I in $DOWN
        let left_$I = left_along(WEIGHTS + team_row($Iu) * WEIGHTS_PITCH + $Ju * SIZE, WEIGHTS_PITCH);
#end
#each D in $DEPTHS
        let right_$D = right_across(($Tu * SPAN + $Ju * SIZE) * PITCH + $Du * SIZE, PITCH);
#each I in $DOWN
        sums_$T_$I_$D = coopMultiplyAdd(left_$I, right_$D, sums_$T_$I_$D);
#end
#end
    }
#end
    workgroupBarrier();
}

// Writes the thread's row times `factor`. The sums pass through `floats` a span of dimensions at a time.
fn write_result_$T(head: u32, position: u32, factor: f32) {
    for (var first = 0u; first < HEAD; first += SPAN) {
        workgroupBarrier();
#each D in $DEPTHS
        // Each matrix is a variable of its own, so a round cannot index those of its span and tests
        // them all.
        if team < TEAMS && $Du * SIZE / SPAN == first / SPAN {
#each I in $DOWN
            stage_sums(team_row($Iu) * SUMS_PITCH + $Du * SIZE % SPAN, SUMS_PITCH, sums_$T_$I_$D);
#end
        }
#end
        let quads = own_quads();
#each Q in $QUADS
        let dimension_$Q = first + own_column($Qu);
        let count_$Q = select(0u, remaining(dimension_$Q, args.head_size), position < args.positions_result_$T);
        store4_result_$T(index_result_$T(head, position, dimension_$Q), count_$Q, quads[$Q] * factor);
#end
    }
}
#end
