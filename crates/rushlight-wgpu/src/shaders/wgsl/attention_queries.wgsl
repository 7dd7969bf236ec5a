// The gradient of the queries.
@compute @workgroup_size(SIDE * SIDE)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = first_group() + local_group;
    take_place(thread, group.y);
    let head = group.x;
    let kv_head = head / args.heads_per_key;
    let first = first_query_of(group.z);
    let query = first + down + SPREAD;
    let row = row_of(head, query);

#each I in 4
    let log_total_$I = load_terms(2u * row[$I]);
    let mean_$I = load_terms(2u * row[$I] + 1u);
#end

#each CHUNK in $CHUNKS
    var sums_$CHUNK = mat4x4f();
#end
    let ranges = ranges_of(query);
    let span = keys_seen_by(first);
    for (var first_key = span.x; first_key < span.y; first_key += TILE) {
        let key = first_key + across + SPREAD;
        var products = mat4x4f();
        var slopes = mat4x4f();
        for (var chunk = 0u; chunk < CHUNKS; chunk++) {
            products = add_products(products, fetch_q(head, first, chunk), fetch_k(kv_head, first_key, chunk));
            slopes = add_products(slopes, fetch_d_output(head, first, chunk), fetch_v(kv_head, first_key, chunk));
        }
#each I in 4
        let scores_$I = scores_of(products[$I]);
        let weights_$I = exponentials(scores_$I.value - log_total_$I);
        let centered_$I = after_dropout(slopes[$I], vec4u(row[$I]), key) - mean_$I;
        slopes[$I] = select(vec4f(), weights_$I * centered_$I * scores_$I.steepness, within(key, vec4u(ranges.start[$I]), vec4u(ranges.end[$I])));
#end
#each CHUNK in $CHUNKS
        sums_$CHUNK = add_weighted(sums_$CHUNK, slopes, fetch_k(kv_head, first_key, $CHUNKu));
#end
    }
#each CHUNK in $CHUNKS
    put_dq(head, first, $CHUNKu, sums_$CHUNK);
#end
}
