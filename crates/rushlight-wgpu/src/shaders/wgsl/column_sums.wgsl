// A fused kernel that sums columns. A workgroup takes a tile of columns in one block of rows, and
// its teams take turns at the rows.
const WIDTH = $WIDTHu;
const TEAMS = $TEAMSu;

#if $SHARES_COLUMNS
var<workgroup> shares: array<f32, WIDTH * TEAMS>;

// The result is right in the first team.
fn across_teams(thread: u32, own: f32) -> f32 {
    workgroupBarrier();
    shares[thread] = own;
    workgroupBarrier();
    var sum = 0.0;
    if thread < WIDTH {
        for (var team = 0u; team < TEAMS; team++) { sum += shares[team * WIDTH + thread]; }
    }
    return sum;
}
#end

@compute @workgroup_size(WIDTH * TEAMS)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = first_group() + local_group;
    let column = group.x * WIDTH + thread % WIDTH;
    let start = group.y * args.rows_per_block;
    let end = select(0u, start + min(args.rows_per_block, args.rows - start), column < args.cols);
#each SUM in $SUMS
    var sum_$SUM = 0.0;
#end
    for (var row = start + thread / WIDTH; row < end; row += TEAMS) {
$BODY
    }
#if $SHARES_COLUMNS
#each SUM in $SUMS
    sum_$SUM = across_teams(thread, sum_$SUM);
#end
#end
    if thread < WIDTH && column < args.cols {
        let row = group.y;
$STORE_SUMS
    }
}
