// 64-bit integers on pairs of words, and random numbers.

// A low word that has wrapped around is less than it was, which gives the carry.
fn add_i64(a: vec2u, b: vec2u) -> vec2u {
    let sum = a + b;
    return vec2u(sum.x, sum.y + u32(sum.x < a.x));
}

fn sub_i64(a: vec2u, b: vec2u) -> vec2u { return vec2u(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }

fn neg_i64(x: vec2u) -> vec2u { return sub_i64(vec2u(), x); }

fn abs_i64(x: vec2u) -> vec2u { return select(x, neg_i64(x), x.y >= 0x80000000u); }

// WGSL has no upper half of a product, so it is put together from halves of 16 bits, whose sums fit a
// word.
fn wide_product(a: u32, b: u32) -> vec2u {
    let low = vec2u(a, b) & vec2u(0xffffu);
    let high = vec2u(a, b) >> vec2u(16u);
    let first = high.x * low.y + ((low.x * low.y) >> 16u);
    let second = low.x * high.y + (first & 0xffffu);
    return vec2u(a * b, high.x * high.y + (first >> 16u) + (second >> 16u));
}

fn mul_i64(a: vec2u, b: vec2u) -> vec2u {
    return wide_product(a.x, b.x) + vec2u(0u, a.x * b.y + a.y * b.x);
}

fn eq_i64(a: vec2u, b: vec2u) -> bool { return all(a == b); }

fn ne_i64(a: vec2u, b: vec2u) -> bool { return any(a != b); }

fn lt_i64(a: vec2u, b: vec2u) -> bool {
    return select(bitcast<i32>(a.y) < bitcast<i32>(b.y), a.x < b.x, a.y == b.y);
}

fn le_i64(a: vec2u, b: vec2u) -> bool { return !lt_i64(b, a); }

fn max_i64(a: vec2u, b: vec2u) -> vec2u { return select(a, b, lt_i64(a, b)); }

fn min_i64(a: vec2u, b: vec2u) -> vec2u { return select(b, a, lt_i64(a, b)); }

fn scramble(x: u32) -> u32 {
    let first = (x ^ (x >> 16u)) * 0x21f0aaadu;
    let second = (first ^ (first >> 15u)) * 0x735a2d97u;
    return second ^ (second >> 15u);
}

// Bit for bit `rushlight_ir::random::uniform`.
fn random_uniform(key: vec2u, index: vec2u) -> f32 {
    let bits = scramble(scramble(index.x + key.x) ^ key.y ^ (index.y * 0x9e3779b9u));
    return f32(bits >> 8u) * 0x1p-24f;
}
