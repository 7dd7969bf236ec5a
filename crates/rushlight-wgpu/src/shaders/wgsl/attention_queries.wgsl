// The gradient of the queries. It also stores each query's mean gradient of its weights, which is
// the dot product of its output with that output's gradient.
@compute @workgroup_size(SIDE * SIDE)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = first_group() + local_group;
    take_place(thread, group.y);
    let head = group.x;
    let kv_head = head / args.heads_per_key;
    let first = first_query_of(group.z);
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
    if across == 0u && query[$I] < args.queries { store_means(row[$I], mean[$I]); }
    let log_total_$I = load_log_sum_exp(row[$I]);
#end

#each CHUNK in $CHUNKS
    var sums_$CHUNK = mat4x4f();
#end
    for (var first_key = 0u; first_key < end_of_keys(first); first_key += TILE) {
        let key = first_key + across + SPREAD;
        var scores = mat4x4f();
        var slopes = mat4x4f();
        for (var chunk = 0u; chunk < CHUNKS; chunk++) {
            scores = add_products(scores, fetch_q(head, first, chunk), fetch_k(kv_head, first_key, chunk));
            slopes = add_products(slopes, fetch_d_output(head, first, chunk), fetch_v(kv_head, first_key, chunk));
        }
#each I in 4
        let weights_$I = exponentials(scores[$I] * score_scale() - log_total_$I);
        let centered_$I = after_dropout(slopes[$I], vec4u(row[$I]), key) - mean[$I];
        slopes[$I] = select(vec4f(), weights_$I * centered_$I * score_scale(), sees(vec4u(query[$I]), key));
#end
#each CHUNK in $CHUNKS
        sums_$CHUNK = add_weighted(sums_$CHUNK, slopes, fetch_k(kv_head, first_key, $CHUNKu));
#end
    }
#each CHUNK in $CHUNKS
    put_dq(head, first, $CHUNKu, sums_$CHUNK);
#end
}
