// What the gradient's kernels need of each query, side by side so that they bind one buffer for it:
// its log-sum-exp, and the mean gradient of its weights, which is the dot product of its output with
// that output's gradient.
@compute @workgroup_size(SIDE * SIDE)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = first_group() + local_group;
    take_place(thread, group.y);
    let head = group.x;
    let first = group.z * TILE;
    let query = first + down + SPREAD;
    let row = row_of(head, query);

    var own_mean = vec4f();
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        let results = fetch_output(head, first, chunk);
        let gradients = fetch_d_output(head, first, chunk);
#each I in 4
        own_mean[$I] += dot(results[$I], gradients[$I]);
#end
    }
    let mean = across_rows(own_mean).sum;
#each I in 4
    if across == 0u && query[$I] < args.queries {
        store_terms(2u * row[$I], load_log_sum_exp(row[$I]));
        store_terms(2u * row[$I] + 1u, mean[$I]);
    }
#end
}
