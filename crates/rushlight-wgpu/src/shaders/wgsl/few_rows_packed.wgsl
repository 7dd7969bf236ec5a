// A piece of a weight in four bits, for `few_rows.wgsl`.

// The codes are the low four bits of each byte.
fn decoded_quad(codes: u32, scale: f32) -> vec4f {
    return vec4f(decoded(codes, scale), decoded(codes >> 8u, scale), decoded(codes >> 16u, scale), decoded(codes >> 24u, scale));
}

// A block of 64 values is eight words. The high bits of its bytes are its first half, and the low bits
// its second.
fn fetch_piece(entry: u32, line: u32, depths: vec2u) -> array<vec4f, 2> {
    let block = line * (args.k / 64u) + depths.x / 64u;
    let codes = bitcast<u32>(load_codes(block * 8u + depths.x % 64u / 4u));
    let scale = scale_of(block);
    return array(decoded_quad(codes >> 4u, scale), decoded_quad(codes, scale));
}
