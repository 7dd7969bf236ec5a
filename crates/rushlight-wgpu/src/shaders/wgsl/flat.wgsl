// A fused kernel that reduces nothing. A workgroup takes a run of columns.
@compute @workgroup_size($THREADS)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let run = (first_group() + local_group).x * $RUNu;
    let start = run + thread * $LANESu;
    let end = min(run + $RUNu, args.cols);
    if start >= end { return; }
    let row = 0u;
$PASSES
}
