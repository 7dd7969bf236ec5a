// A fused kernel that sums columns. A workgroup takes a tile of columns in one block of rows, and
// its teams take turns at the rows. Each of a team's WIDTH threads has LANES columns.
const WIDTH = $WIDTHu;
const TEAMS = $TEAMSu;
const LANES = $LANESu;

#if $SHARES_COLUMNS
var<workgroup> shares: array<vec4f, WIDTH * TEAMS>;

// The result is right in the first team.
fn across_teams(thread: u32, own: vec4f) -> vec4f {
    workgroupBarrier();
    shares[thread] = own;
    workgroupBarrier();
    var sum = vec4f();
    if thread < WIDTH {
        for (var team = 0u; team < TEAMS; team++) { sum += shares[team * WIDTH + thread]; }
    }
    return sum;
}
#end

@compute @workgroup_size(WIDTH * TEAMS)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = first_group() + local_group;
    let own_column = (group.x * WIDTH + thread % WIDTH) * LANES;
    let start = group.y * args.rows_per_block;
    let end = select(0u, start + min(args.rows_per_block, args.rows - start), own_column < args.cols);
#each SUM in $SUMS
    var sum_$SUM = vec4f();
#end
    for (var row = start + thread / WIDTH; row < end; row += TEAMS) {
        let column = own_column;
$COLUMNS
    }
#if $SHARES_COLUMNS
#each SUM in $SUMS
    sum_$SUM = across_teams(thread, sum_$SUM);
#end
#end
    for (var lane = 0u; lane < LANES; lane++) {
        let row = group.y;
        let column = own_column + lane;
        if thread < WIDTH && column < args.cols {
$STORE_SUMS
        }
    }
}
