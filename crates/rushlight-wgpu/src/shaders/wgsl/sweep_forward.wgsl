// The rows of a cooperative matrix cannot be rescaled one by one, as a running softmax would. So a
// first sweep finds each row's greatest score.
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
    fetch_span_0(kv_head, span.x);
    hold_own_0(head, first);

    var own_greatest = vec4f(LOWEST);
    for (var first_key = span.x; first_key < span.y; first_key += SPAN) {
        stage_span_0();
        // The last round fetches the first span again, for the second sweep.
        fetch_span_0(kv_head, select(span.x, first_key + SPAN, first_key + SPAN < span.y));
        let products = products_0();
#each Q in $QUADS
        let seen_$Q = within(first_key + own_columns($Qu), ranges.start, ranges.end);
        own_greatest = max(own_greatest, select(vec4f(LOWEST), scores_of(products[$Q]).value, seen_$Q));
#end
    }
    fetch_span_1(kv_head, span.x);
    var greatest = across_row(max(max(own_greatest.x, own_greatest.y), max(own_greatest.z, own_greatest.w))).y;

    var own_total = vec4f();
    for (var first_key = span.x; first_key < span.y; first_key += SPAN) {
#each T in 2
        stage_span_$T();
        fetch_span_$T(kv_head, first_key + SPAN);
#end
        var weights = products_0();
#each Q in $QUADS
        let key_$Q = first_key + own_columns($Qu);
        let whole_$Q = select(vec4f(), exponentials(scores_of(weights[$Q]).value - greatest), within(key_$Q, ranges.start, ranges.end));
        own_total += whole_$Q;
        weights[$Q] = after_dropout(whole_$Q, row, key_$Q);
#end
        add_weighted_1(weights);
    }

    var total = across_row(dot(own_total, vec4f(1.0))).x;
    var share_of_keys = 1.0;
#if $SINKS
    let sink = load_sinks(head);
    let with_sink = max(greatest, sink);
    share_of_keys = exp_f32(greatest - with_sink);
    total = total * share_of_keys + exp_f32(sink - with_sink);
    greatest = with_sink;
#end
    // A query that sees no key keeps its zeros.
    total = select(total, 1.0, total == 0.0);
    if thread % SHARERS == 0u && query < args.queries { store_log_sum_exp(row.x, greatest + log_f32(total)); }
    write_result_1(head, query, share_of_keys / total);
}
