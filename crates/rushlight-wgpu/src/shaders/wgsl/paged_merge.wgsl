// A thread joins the parts of four dimensions of one query, in their order.
@compute @workgroup_size($THREADS)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let quad = (first_group() + local_group).x * $THREADSu + thread;
    let query = quad / $QUADSu;
    if query >= args.queries { return; }
    let dimension = quad % $QUADSu * 4u;
    let first = query * args.parts * PART;
#if $SINKS
    var greatest = max(load_sinks(query % args.heads), LOWEST);
#else
    var greatest = LOWEST;
#end
    for (var part = 0u; part < args.parts; part++) { greatest = max(greatest, load_parts(first + part * PART + SOFTMAX)); }
    var total = 0.0;
#if $SINKS
    total = exp_f32(load_sinks(query % args.heads) - greatest);
#end
    var sum = vec4f();
    for (var part = 0u; part < args.parts; part++) {
        let softmax = load4_parts(first + part * PART + SOFTMAX, 4u);
        if ne_f32(softmax.y, 0.0) {
            let share = exp_f32(softmax.x - greatest);
            total = fma(share, softmax.y, total);
            sum = fma(vec4f(share), load4_parts(first + part * PART + dimension, 4u), sum);
        }
    }
    // A row that sees no key keeps its zeros.
    store4_output(query * args.head_size + dimension, args.head_size - dimension, sum / select(total, 1.0, eq_f32(total, 0.0)));
}
