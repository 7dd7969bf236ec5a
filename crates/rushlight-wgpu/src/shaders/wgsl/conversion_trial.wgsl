// A thread compares the device's conversions with the exact ones, on one f16 and on floats around the
// tie between it and the next. Past the largest, those must round to infinity.
fn differ(a: f32, b: f32) -> bool { return bitcast<u32>(a) != bitcast<u32>(b) && !(is_nan(a) && is_nan(b)); }

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) local_group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let bits = (first_group() + local_group).x * 256u + thread;
    let exact = widen_f16_by_bits(bits);
    var is_wrong = differ(unpack2x16float(bits).x, exact) || differ(unpack2x16float(bits << 16u).y, exact);
    // The mask leaves the power of two below the value. An f16 has ten bits under that, and subnormals
    // have the step of 2^-14's.
    let half_step = max(float_of(bitcast<u32>(exact) & 0x7f800000u), 0x1p-14f) * 0x1p-11f;
    let tie = bitcast<u32>(with_sign_of(abs(exact) + half_step, exact));
    var trials = array(exact, float_of(tie - 1u), float_of(tie), float_of(tie + 1u), exact * 3.0);
    for (var trial = 0u; trial < 5u; trial++) {
        let x = trials[trial];
        let rounded = widen_f16_by_bits(narrow_f16_by_bits(x));
        let packed = pack2x16float(vec2f(x));
        is_wrong |= differ(widen_f16_by_bits(packed & 0xffffu), rounded) || differ(widen_f16_by_bits(packed >> 16u), rounded);
        // A compiler may take a way there and back for no change.
        is_wrong |= differ(unpack2x16float(pack2x16float(vec2f(x, 0.0))).x, rounded);
    }
    if is_wrong { store_verdict(0u, 1i); }
}
