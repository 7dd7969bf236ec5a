// A few rows times a weight whose lines run along the depth. A team of LANES threads takes four of
// those lines straight from memory, each weight once, and keeps their sums with every row.
//
// In each round a thread takes a piece of a line, which is two quads that lie half a block of 64
// apart: so neighbouring threads load neighbouring memory, and in four bits a piece is one word.
const THREADS = $THREADSu;
const ROWS = $ROWSu;
const LANES = $LANESu;
const TEAMS = THREADS / LANES;

var<workgroup> shares: array<vec4f, ROWS * THREADS>;

// Each result's shares are rotated, so that threads that add up different results hit different banks.
fn slot(result: u32, lane: u32) -> u32 { return result * LANES + (lane + result) % LANES; }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = first_group() + local_group;
    let team = thread / LANES;
    let lane = thread % LANES;
    // A line or a row past the end repeats the last, and `finish` stores nothing of it.
    let lines = min((group.x * TEAMS + team) * 4u + vec4u(0u, 1u, 2u, 3u), vec4u(args.lines_b - 1u));
#each ROW in $ROWS
    let row_$ROW = group.z * args.batch_stride_a + min(group.y * ROWS + $ROWu, args.lines_a - 1u) * args.pitch_a;
    var sums_$ROW = vec4f();
#end
    for (var piece = lane; piece < args.pieces; piece += LANES) {
        let depths = piece / 8u * 64u + piece % 8u * 4u + vec2u(0u, 32u);
#each LINE in 4
        let piece_$LINE = fetch_piece(group.z, lines[$LINE], depths);
#end
#each HALF in 2
        let weights_$HALF = transpose(mat4x4f(piece_0[$HALF], piece_1[$HALF], piece_2[$HALF], piece_3[$HALF]));
#each ROW in $ROWS
        sums_$ROW = multiply_add(weights_$HALF, load4_a(row_$ROW + depths[$HALF], remaining(depths[$HALF], args.k)), sums_$ROW);
#end
#end
    }

#each ROW in $ROWS
    shares[slot($ROWu * TEAMS + team, lane)] = sums_$ROW;
#end
    workgroupBarrier();
    for (var result = thread; result < ROWS * TEAMS; result += THREADS) {
        var sum = vec4f();
        for (var other = 0u; other < LANES; other++) { sum += shares[slot(result, other)]; }
        finish(group.z, group.y * ROWS + result / TEAMS, (group.x * TEAMS + result % TEAMS) * 4u, sum);
    }
}
