// Conversions of f16, by the device's own instructions where those have proved exact.
#if $BY_DEVICE
fn widen_pair_f16(word: u32) -> vec2f { return unpack2x16float(word); }
fn narrow_pair_f16(pair: vec2f) -> u32 { return pack2x16float(pair); }
#else
fn widen_pair_f16(word: u32) -> vec2f { return vec2f(widen_f16_by_bits(word & 0xffffu), widen_f16_by_bits(word >> 16u)); }
fn narrow_pair_f16(pair: vec2f) -> u32 { return narrow_f16_by_bits(pair.x) | (narrow_f16_by_bits(pair.y) << 16u); }
#end
fn widen_f16(bits: u32) -> f32 { return widen_pair_f16(bits).x; }
fn narrow_f16(x: f32) -> u32 { return narrow_pair_f16(vec2f(x, 0.0)); }
