// `matrix` counts the slices of all batch entries. There is a bias or an addend only with one slice.
fn finish(matrix: u32, row: u32, column: u32, sum: vec4f) {
    let count = select(0u, remaining(column, args.lines_b), row < args.lines_a);
    var value = sum;
#if $BIAS
    value += load4_bias(column, count);
#end
#if $ADDEND
    value += load4_addend(matrix * args.batch_stride_addend + row * args.pitch_addend + column, count);
#end
    store4_output(matrix * args.batch_stride_output + row * args.pitch_output + column, count, value);
}
