// The values of a weight in four bits.
fn scale_of(block: u32) -> f32 {
#if $NESTED
    let product = load_scale_meanings(u32(load_scale_codes(block))) * load_scales(block / args.group);
    // The compiler cannot see through this, so it must round the product before the sum.
    return bitcast<f32>(bitcast<u32>(product) | args.zero) + load_scale_meanings(256u);
#else
    return load_scales(block);
#end
}

fn decoded(code: u32, scale: f32) -> f32 {
    var value = load_meanings(code & 15u) * scale;
#each TYPE in $ROUNDINGS
    value = widen_$TYPE(narrow_$TYPE(value));
#end
    return value;
}
