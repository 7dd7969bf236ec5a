// The gradients of the keys and values. A workgroup adds up all the query heads that share its
// keys, so nothing is summed across workgroups. Its tiles of scores have a row for each key.
@compute @workgroup_size(SIDE * SIDE)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = first_group() + local_group;
    take_place(thread, group.y);
    let kv_head = group.x;
    let first = group.z * TILE;
    let key = first + down + SPREAD;

#each CHUNK in $CHUNKS
    var key_sums_$CHUNK = mat4x4f();
    var value_sums_$CHUNK = mat4x4f();
#end
    let span = queries_that_see(first);
    for (var head = kv_head * args.heads_per_key; head < (kv_head + 1u) * args.heads_per_key; head++) {
        for (var first_query = span.x; first_query < span.y; first_query += TILE) {
            let query = first_query + across + SPREAD;
            let row = row_of(head, query);
            var weights = mat4x4f();
            var slopes = mat4x4f();
            for (var chunk = 0u; chunk < CHUNKS; chunk++) {
                weights = add_products(weights, fetch_k(kv_head, first, chunk), fetch_q(head, first_query, chunk));
                slopes = add_products(slopes, fetch_v(kv_head, first, chunk), fetch_d_output(head, first_query, chunk));
            }
            let ranges = ranges_of(query);
            var log_total: vec4f;
            var mean: vec4f;
#each J in 4
            log_total[$J] = load_terms(2u * row[$J]);
            mean[$J] = load_terms(2u * row[$J] + 1u);
#end
#each I in 4
            let seen_$I = within(vec4u(key[$I]), ranges.start, ranges.end);
            let scores_$I = scores_of(weights[$I]);
            let whole_$I = exponentials(scores_$I.value - log_total);
            let kept_$I = after_dropout(vec4f(1.0), row, vec4u(key[$I]));
            weights[$I] = select(vec4f(), whole_$I * kept_$I, seen_$I);
            slopes[$I] = select(vec4f(), whole_$I * (slopes[$I] * kept_$I - mean) * scores_$I.steepness, seen_$I);
#end
#each CHUNK in $CHUNKS
            value_sums_$CHUNK = add_weighted(value_sums_$CHUNK, weights, fetch_d_output(head, first_query, $CHUNKu));
            key_sums_$CHUNK = add_weighted(key_sums_$CHUNK, slopes, fetch_q(head, first_query, $CHUNKu));
#end
        }
    }
#each CHUNK in $CHUNKS
    put_dk(kv_head, first, $CHUNKu, key_sums_$CHUNK);
    put_dv(kv_head, first, $CHUNKu, value_sums_$CHUNK);
#end
}
