// Functions of floats. WGSL's own are undefined at infinities and NaN, and some are coarse.

fn either_is_nan(a: f32, b: f32) -> bool { return max(magnitude_bits(a), magnitude_bits(b)) > 0x7f800000u; }

fn eq_f32(a: f32, b: f32) -> bool { return (a == b) & !either_is_nan(a, b); }

fn ne_f32(a: f32, b: f32) -> bool { return !eq_f32(a, b); }

fn lt_f32(a: f32, b: f32) -> bool { return (a < b) & !either_is_nan(a, b); }

fn le_f32(a: f32, b: f32) -> bool { return (a <= b) & !either_is_nan(a, b); }

fn max_f32(a: f32, b: f32) -> f32 { return select(max(a, b), not_a_number(), either_is_nan(a, b)); }

fn min_f32(a: f32, b: f32) -> f32 { return select(min(a, b), not_a_number(), either_is_nan(a, b)); }

// A GPU multiplies by a rounded reciprocal. After one correction, exact quotients come out exact.
fn corrected_quotient(a: f32, b: f32) -> f32 {
    let rough = a / b;
    let corrected = rough + fma(-rough, b, a) / b;
    return select(rough, with_sign_of(corrected, rough), is_finite(corrected));
}

fn exp_f32(x: f32) -> f32 {
    return select(select(select(exp(x), 0.0, x < -104.0), infinity(), x > 88.7229), x, is_nan(x));
}

fn log_f32(x: f32) -> f32 {
    let positive = select(x, log(x), is_finite(x));
    return select(select(positive, not_a_number(), x < 0.0), -infinity(), eq_f32(x, 0.0));
}

fn sqrt_f32(x: f32) -> f32 { return select(sqrt(x), not_a_number(), x < 0.0); }

fn tanh_f32(x: f32) -> f32 {
    let square = x * x;
    let series = fma(fma(fma(62.0 / 2835.0, square, -17.0 / 315.0), square, 2.0 / 15.0), square, -1.0 / 3.0);
    let near = fma(series * square, x, x);
    let far = select(1.0 - 2.0 / (exp(2.0 * abs(x)) + 1.0), 1.0, abs(x) > 10.0);
    return select(select(with_sign_of(far, x), near, abs(x) < 0.25), x, is_nan(x));
}

// Least-squares fits: of `erf(x) / x - 1` up to 1, and of `ln erfc(x)` from 1 to 4.
fn erf_f32(x: f32) -> f32 {
    let size = min(abs(x), 4.0);
    let s = size * size;
    let near_tail = fma(fma(fma(7.8824974e-5, s, -8.018855e-4), s, 0.005189312), s, -0.026854329);
    let near = fma(fma(fma(near_tail, s, 0.11283597), s, -0.37612626), s, 0.12837917);
    let t = size - 1.0;
    let far_tail = fma(fma(fma(1.5327828e-4, t, -0.0017085726), t, 0.009741133), t, -0.041419223);
    let far = fma(fma(fma(far_tail, t, -0.8431367), t, -2.6389654), t, -1.8496056);
    return select(with_sign_of(select(1.0 - exp(far), fma(size, near, size), size < 1.0), x), x, is_nan(x));
}

// The sine of `x` plus some quarter turns. π/2 is taken in parts that are short enough for their
// products with `turns` to be exact.
fn shifted_sine(x: f32, quarters: u32) -> f32 {
    let turns = round(x * 0.63661977);
    let rough = fma(turns, -0x1.fap-12f, fma(turns, -0x1.92p0f, x));
    let r = clamp(fma(turns, -0x1.10b46p-30f, fma(turns, -0x1.54p-20f, rough)), -1.0, 1.0);
    let s = r * r;
    let sine = fma(r * s, fma(fma(fma(1.0 / 362880.0, s, -1.0 / 5040.0), s, 1.0 / 120.0), s, -1.0 / 6.0), r);
    let cosine = fma(fma(fma(fma(1.0 / 40320.0, s, -1.0 / 720.0), s, 1.0 / 24.0), s, -0.5), s, 1.0);
    let quadrant = bitcast<u32>(i32(turns)) + quarters;
    let value = select(sine, cosine, (quadrant & 1u) != 0u);
    return select(not_a_number(), select(value, -value, (quadrant & 2u) != 0u), is_finite(x));
}

fn sin_f32(x: f32) -> f32 { return shifted_sine(x, 0u); }

fn cos_f32(x: f32) -> f32 { return shifted_sine(x, 1u); }

// `x` to a power below 8. Unlike a logarithm, products give exact results exactly.
fn small_power(x: f32, power: u32) -> f32 {
    let factors = select(vec3f(1.0), vec3f(x, x * x, (x * x) * (x * x)), (vec3u(power) & vec3u(1u, 2u, 4u)) != vec3u());
    return factors.x * factors.y * factors.z;
}

// C's `powf`.
fn pow_f32(base: f32, power: f32) -> f32 {
    let size = abs(base);
    let is_whole = floor(power) == power;
    let is_odd = is_whole & (floor(power * 0.5) * 2.0 != power);
    let is_extreme = (size == 0.0) | !is_finite(size) | !is_finite(power);
    let extreme = select(0.0, infinity(), (size > 1.0) == (power > 0.0));
    let is_small = is_whole & (power > 0.0) & (power < 8.0);
    let ordinary = select(exp2(power * log2(size)), small_power(size, u32(power)), is_small);
    let magnitude = select(select(ordinary, extreme, is_extreme), 1.0, size == 1.0);
    let signed = select(magnitude, with_sign_of(magnitude, base), is_odd);
    let has_no_value = either_is_nan(base, power) | ((base < 0.0) & is_finite(base) & !is_whole);
    return select(select(signed, not_a_number(), has_no_value), 1.0, eq_f32(base, 1.0) | eq_f32(power, 0.0));
}
