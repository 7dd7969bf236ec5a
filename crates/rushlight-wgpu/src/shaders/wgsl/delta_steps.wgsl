// The gated delta rule on states that it updates. A thread holds one column of the state of one head and piece.
@compute @workgroup_size($THREADS)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = first_group() + local_group;
    let column = group.x * $THREADSu + thread;
    let head = group.y;
    let piece = group.z;
    if column >= args.value_size { return; }
    let start = select(0u, min(u32(load_ends(max(piece, 1u) - 1u)), args.tokens), piece > 0u);
    let end = clamp(u32(load_ends(piece)), start, args.tokens);
    let first = (piece * args.heads + head) * $KEY_SIZEu * args.value_size + column;
#each LINE in $KEY_SIZE
    var state_$LINE = load_states(first + $LINEu * args.value_size);
#end
    for (var token = start; token < end; token++) {
        let own = token * args.heads + head;
        let key = (token * args.key_heads + head / (args.heads / args.key_heads)) * $KEY_SIZEu;
        let decay = exp(load_decays(own));
        var known = 0.0;
#each LINE in $KEY_SIZE
        known += state_$LINE * load_keys(key + $LINEu);
#end
        let change = exp(load_strengths(own)) * (load_values(own * args.value_size + column) - decay * known);
        var sum = 0.0;
#each LINE in $KEY_SIZE
        state_$LINE = decay * state_$LINE + change * load_keys(key + $LINEu);
        sum += state_$LINE * load_queries(key + $LINEu);
#end
        store_output(own * args.value_size + column, sum);
    }
#each LINE in $KEY_SIZE
    store_states(first + $LINEu * args.value_size, state_$LINE);
#end
    for (var token = end; token < args.tokens && piece + 1u == args.pieces; token++) {
        store_output((token * args.heads + head) * args.value_size + column, 0.0);
    }
}
