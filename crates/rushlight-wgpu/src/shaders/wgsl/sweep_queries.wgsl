// The gradient of the queries.
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread_number: u32, @builtin(subgroup_id) subgroup: u32) {
    let group = first_group() + local_group;
    take_place(thread_number, subgroup, group.y);
    let head = group.x;
    let kv_head = head / args.heads_per_key;
    let first = first_query_of(group.z);
    let query = first + own_row();
    let row = row_of(head, vec4u(query));
    let ranges = ranges_of(vec4u(query));
    let span = keys_seen_by(first);
    let log_total = load_terms(2u * row.x);
    let mean = load_terms(2u * row.x + 1u);
#each T in 2
    fetch_span_$T(kv_head, span.x);
    hold_own_$T(head, first);
#end

    for (var first_key = span.x; first_key < span.y; first_key += SPAN) {
#each T in 2
        stage_span_$T();
        fetch_span_$T(kv_head, first_key + SPAN);
#end
        let products = products_0();
        var slopes = products_1();
#each Q in $QUADS
        let key_$Q = first_key + own_columns($Qu);
        let scores_$Q = scores_of(products[$Q]);
        let centered_$Q = after_dropout(slopes[$Q], row, key_$Q) - mean;
        let slopes_$Q = exponentials(scores_$Q.value - log_total) * centered_$Q * scores_$Q.steepness;
        slopes[$Q] = select(vec4f(), slopes_$Q, within(key_$Q, ranges.start, ranges.end));
#end
        add_weighted_0(slopes);
    }
    write_result_0(head, query, 1.0);
}
