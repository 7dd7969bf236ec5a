// Element types and conversions. An i64 is a vec2u, low word first. Narrow types are rounded with
// integer arithmetic, since WGSL leaves the rounding of f16 to the device: see also `halves.wgsl`.

// As a constant expression, a bitcast to infinity or NaN would not compile.
fn float_of(bits: u32) -> f32 { return bitcast<f32>(bits); }

fn infinity() -> f32 { return float_of(0x7f800000u); }

fn not_a_number() -> f32 { return float_of(0x7fc00000u); }

fn magnitude_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }

// Shader compilers may assume that no float is NaN, so this looks at the bits.
fn is_nan(x: f32) -> bool { return magnitude_bits(x) > 0x7f800000u; }

fn is_finite(x: f32) -> bool { return magnitude_bits(x) < 0x7f800000u; }

fn with_sign_of(magnitude: f32, x: f32) -> f32 {
    return bitcast<f32>(magnitude_bits(magnitude) | (bitcast<u32>(x) & 0x80000000u));
}

fn widen_f32(bits: u32) -> f32 { return bitcast<f32>(bits); }

fn narrow_f32(x: f32) -> u32 { return bitcast<u32>(x); }

fn widen_bf16(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }

// Adding just under half a step, and the lowest bit that is kept, rounds a tie to even.
fn narrow_bf16(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fc0u, is_nan(x));
}

fn widen_pair_bf16(word: u32) -> vec2f { return vec2f(widen_bf16(word), bitcast<f32>(word & 0xffff0000u)); }

fn narrow_pair_bf16(pair: vec2f) -> u32 { return narrow_bf16(pair.x) | (narrow_bf16(pair.y) << 16u); }

// The shift puts the exponent and the mantissa in a float's place. The exponent then grows by 112,
// which is the difference of the biases, or by 224 to take that of infinity and NaN from 31 to 255. A
// subnormal counts steps of 2^-24.
fn widen_f16_by_bits(bits: u32) -> f32 {
    let size = bits & 0x7fffu;
    let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
    let wide = select(normal, bitcast<u32>(f32(size) * 0x1p-24f), size < 0x400u);
    return bitcast<f32>(wide | ((bits & 0x8000u) << 16u));
}

// The exponent shrinks by 112, and 13 bits are rounded off as for bf16. What is too large stops at
// infinity. Below 2^-14, which is 0x38800000, the result counts steps of 2^-24.
fn narrow_f16_by_bits(x: f32) -> u32 {
    let size = magnitude_bits(x);
    let normal = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
    let narrow = select(normal, u32(round(abs(x) * 0x1p24f)), size < 0x38800000u);
    return select(narrow | ((bitcast<u32>(x) >> 16u) & 0x8000u), 0x7e00u, is_nan(x));
}

fn widen_i32(bits: u32) -> i32 { return bitcast<i32>(bits); }

fn narrow_i32(x: i32) -> u32 { return bitcast<u32>(x); }

fn widen_u32(bits: u32) -> vec2u { return vec2u(bits, 0u); }

fn narrow_u32(x: vec2u) -> u32 { return x.x; }

fn widen_u8(bits: u32) -> i32 { return i32(bits); }

fn narrow_u8(x: i32) -> u32 { return bitcast<u32>(x) & 0xffu; }

fn widen_bool(bits: u32) -> bool { return bits != 0u; }

fn narrow_bool(x: bool) -> u32 { return u32(x); }

fn f32_from_i32(x: i32) -> f32 { return f32(x); }

fn f32_from_bool(x: bool) -> f32 { return f32(x); }

// `top` is the 32 bits from the highest that is set, and is scaled by 2^(32 - spare), whose exponent
// field is 159 - spare. The bits that are shifted out survive in the lowest one, so that there is only
// one rounding. The low word is shifted in two steps, since a shift by 32 would be one by 0.
fn f32_from_i64(x: vec2u) -> f32 {
    let size = abs_i64(x);
    let spare = countLeadingZeros(size.y) & 31u;
    let top = (size.y << spare) | ((size.x >> 1u) >> (31u - spare)) | u32((size.x << spare) != 0u);
    let large = f32(top) * bitcast<f32>((159u - spare) << 23u);
    return with_sign_of(select(large, f32(size.x), size.y == 0u), bitcast<f32>(x.y));
}

// From 2^31 on, which is 0x4f000000, it saturates. Adding the sign bit turns the largest i32 into the
// least.
fn i32_from_f32(x: f32) -> i32 {
    let extreme = bitcast<i32>(0x7fffffffu + (bitcast<u32>(x) >> 31u));
    return select(select(extreme, i32(x), magnitude_bits(x) < 0x4f000000u), 0i, is_nan(x));
}

fn i32_from_i64(x: vec2u) -> i32 { return bitcast<i32>(x.x); }

fn i32_from_bool(x: bool) -> i32 { return i32(x); }

// From 2^63 on, which is 0x5f000000, it saturates.
fn i64_from_f32(x: f32) -> vec2u {
    let negative = bitcast<i32>(x) < 0i;
    let high = floor(abs(x) * 0x1p-32f);
    let size = vec2u(u32(abs(x) - high * 0x1p32f), u32(high));
    let extreme = select(vec2u(0xffffffffu, 0x7fffffffu), vec2u(0u, 0x80000000u), negative);
    let whole = select(extreme, select(size, neg_i64(size), negative), magnitude_bits(x) < 0x5f000000u);
    return select(whole, vec2u(), is_nan(x));
}

fn i64_from_i32(x: i32) -> vec2u { return bitcast<vec2u>(vec2i(x, x >> 31u)); }

fn i64_from_bool(x: bool) -> vec2u { return vec2u(u32(x), 0u); }

fn bool_from_f32(x: f32) -> bool { return magnitude_bits(x) != 0u; }

fn bool_from_i32(x: i32) -> bool { return x != 0i; }

fn bool_from_i64(x: vec2u) -> bool { return (x.x | x.y) != 0u; }

// How far `at` lies before `end`, or 0.
fn remaining(at: u32, end: u32) -> u32 { return end - min(at, end); }

// A matrix times a vector, plus `sum`, in multiply-adds alone.
fn multiply_add(m: mat4x4f, v: vec4f, sum: vec4f) -> vec4f {
    return fma(m[3], v.wwww, fma(m[2], v.zzzz, fma(m[1], v.yyyy, fma(m[0], v.xxxx, sum))));
}
