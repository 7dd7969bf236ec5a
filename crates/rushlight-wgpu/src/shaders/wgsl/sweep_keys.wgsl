// The gradients of the keys and values. A workgroup sweeps over each query head that shares its keys.

// For each query of the span: the bits of its two terms, and its range.
var<workgroup> facts: array<vec4u, SPAN>;
var<private> fetched_facts: vec4u;

fn fetch_span(head: u32, first: u32) {
    fetch_span_0(head, first);
    fetch_span_1(head, first);
    if thread < SPAN {
        let query = vec4u(first + thread);
        let at = 2u * row_of(head, query).x;
        let ranges = ranges_of(query);
        fetched_facts = vec4u(bitcast<vec2u>(vec2f(load_terms(at), load_terms(at + 1u))), ranges.start.x, ranges.end.x);
    }
}

// One of the facts, for a quad of queries.
fn facts_of(at: vec4u, which: u32) -> vec4u { return vec4u(facts[at.x][which], facts[at.y][which], facts[at.z][which], facts[at.w][which]); }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread_number: u32, @builtin(subgroup_id) subgroup: u32) {
    let group = first_group() + local_group;
    take_place(thread_number, subgroup, group.y);
    let kv_head = group.x;
    let first_head = kv_head * args.heads_per_key;
    let last_head = first_head + args.heads_per_key - 1u;
    let first = group.z * TILE;
    let key = vec4u(first + own_row());
    let span = queries_that_see(first);
    fetch_span(first_head, span.x);
    hold_own_0(kv_head, first);
    hold_own_1(kv_head, first);

    for (var head = first_head; head <= last_head; head++) {
        for (var first_query = span.x; first_query < span.y; first_query += SPAN) {
            stage_span_0();
            stage_span_1();
            if thread < SPAN { facts[thread] = fetched_facts; }
            // The span after a head's last is the next head's first. What the very last round fetches
            // is not used.
            let ends_head = first_query + SPAN >= span.y;
            fetch_span(min(head + u32(ends_head), last_head), select(first_query + SPAN, span.x, ends_head));
            var weights = products_0();
            var slopes = products_1();
#each Q in $QUADS
            let at_$Q = own_columns($Qu);
            let seen_$Q = within(key, facts_of(at_$Q, 2u), facts_of(at_$Q, 3u));
            let scores_$Q = scores_of(weights[$Q]);
            let whole_$Q = exponentials(scores_$Q.value - bitcast<vec4f>(facts_of(at_$Q, 0u)));
            let kept_$Q = after_dropout(vec4f(1.0), row_of(head, first_query + at_$Q), key);
            let centered_$Q = slopes[$Q] * kept_$Q - bitcast<vec4f>(facts_of(at_$Q, 1u));
            weights[$Q] = select(vec4f(), whole_$Q * kept_$Q, seen_$Q);
            slopes[$Q] = select(vec4f(), whole_$Q * centered_$Q * scores_$Q.steepness, seen_$Q);
#end
            add_weighted_0(slopes);
            add_weighted_1(weights);
        }
    }
    write_result_0(kv_head, key.x, 1.0);
    write_result_1(kv_head, key.x, 1.0);
}
