@compute @workgroup_size(SIDE * SIDE)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = first_group() + local_group;
    take_place(thread, group.y);
    let head = group.x;
    let kv_head = head / args.heads_per_key;
    let first = first_query_of(group.z);
    let query = first + down + SPREAD;
    let row = row_of(head, query);

    var greatest = vec4f(LOWEST);
    var own_total = vec4f();
#each CHUNK in $CHUNKS
    var sums_$CHUNK = mat4x4f();
#end
    let ranges = ranges_of(query);
    let span = keys_seen_by(first);
    for (var first_key = span.x; first_key < span.y; first_key += TILE) {
        let key = first_key + across + SPREAD;
        var weights = mat4x4f();
        for (var chunk = 0u; chunk < CHUNKS; chunk++) {
            weights = add_products(weights, fetch_q(head, first, chunk), fetch_k(kv_head, first_key, chunk));
        }
        var own_greatest: vec4f;
#each I in 4
        let seen_$I = within(key, vec4u(ranges.start[$I]), vec4u(ranges.end[$I]));
        let scores_$I = select(vec4f(LOWEST), scores_of(weights[$I]).value, seen_$I);
        own_greatest[$I] = max(max(scores_$I.x, scores_$I.y), max(scores_$I.z, scores_$I.w));
#end
        let raised = max(greatest, across_rows(own_greatest).greatest);
        let fading = exponentials(greatest - raised);
        greatest = raised;
#each I in 4
        weights[$I] = select(vec4f(), exponentials(scores_$I - greatest[$I]), seen_$I);
        own_total[$I] = own_total[$I] * fading[$I] + dot(weights[$I], vec4f(1.0));
        weights[$I] = after_dropout(weights[$I], vec4u(row[$I]), key);
#each CHUNK in $CHUNKS
        sums_$CHUNK[$I] *= fading[$I];
#end
#end
#each CHUNK in $CHUNKS
        sums_$CHUNK = add_weighted(sums_$CHUNK, weights, fetch_v(kv_head, first_key, $CHUNKu));
#end
    }

    var total = across_rows(own_total).sum;
    var share_of_keys = vec4f(1.0);
#if $SINKS
    let sink = vec4f(load_sinks(head));
    let with_sink = max(greatest, sink);
    share_of_keys = exponentials(greatest - with_sink);
    total = total * share_of_keys + exponentials(sink - with_sink);
    greatest = with_sink;
#end
    // A query that sees no key keeps its zeros.
    total = select(total, vec4f(1.0), total == vec4f());
#each I in 4
#each CHUNK in $CHUNKS
    sums_$CHUNK[$I] = sums_$CHUNK[$I] * share_of_keys[$I] / total[$I];
#end
    if across == 0u && query[$I] < args.queries { store_log_sum_exp(row[$I], greatest[$I] + log_f32(total[$I])); }
#end
#each CHUNK in $CHUNKS
    put_output(head, first, $CHUNKu, sums_$CHUNK);
#end
}
