// A piece of a weight of floats, for `few_rows.wgsl`.
fn fetch_piece(entry: u32, line: u32, depths: vec2u) -> array<vec4f, 2> {
    let at = entry * args.batch_stride_b + line * args.pitch_b + depths;
    return array(load4_b(at.x, remaining(depths.x, args.k)), load4_b(at.y, remaining(depths.y, args.k)));
}
