// The softmax is kept relative to the greatest score so far, and rescaled when that grows.
const LOWEST = -0x1p127f;

// Scores, and their slopes by the products of queries and keys.
struct Scores { value: vec4f, steepness: vec4f }

fn scores_of(products: vec4f) -> Scores {
    let scale = bitcast<f32>(args.scale);
#if $CAPPED
    let cap = bitcast<f32>(args.cap);
    let ratio = products * (scale / cap);
    let squashed = vec4f(tanh_f32(ratio.x), tanh_f32(ratio.y), tanh_f32(ratio.z), tanh_f32(ratio.w));
    return Scores(cap * squashed, scale * (1.0 - squashed * squashed));
#else
    return Scores(products * scale, vec4f(scale));
#end
}

fn exponentials(x: vec4f) -> vec4f { return vec4f(exp_f32(x.x), exp_f32(x.y), exp_f32(x.z), exp_f32(x.w)); }
