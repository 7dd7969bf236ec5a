// A thread computes one element of a product: from the factors if the matrices are too small to
// fill a tile, or else from the sums of the slices of the depth.
@compute @workgroup_size($THREADS)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let element = (first_group() + local_group).x * $THREADSu + thread;
    if element >= args.elements { return; }
    let column = element % args.n;
    let row = element / args.n % args.m;
    let entry = element / args.n / args.m;
    var sum = 0.0;
    for (var term = 0u; term < args.terms; term++) {
#if $SLICED
        sum += load_slices(((entry * args.terms + term) * args.m + row) * args.pitch_slices + column);
#else
        let a = load_a(entry * args.batch_stride_a + row * args.row_stride_a + term * args.column_stride_a);
        let b = load_b(entry * args.batch_stride_b + term * args.row_stride_b + column * args.column_stride_b);
        sum = fma(a, b, sum);
#end
    }
#if $BIAS
    sum += load_bias(column);
#end
#if $ADDEND
    sum += load_addend(entry * args.batch_stride_addend + row * args.pitch_addend + column);
#end
    store_output(entry * args.batch_stride_output + row * args.pitch_output + column, sum);
}
