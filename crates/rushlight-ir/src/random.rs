//! Counter-based random numbers: the definition that every back end reproduces bit for bit.

/// The key of one random tensor. The host computes it and passes it in a scalar slot.
pub fn key(seed: u64, stream: u64, counter: u64) -> u64 {
    mix64(mix64(mix64(seed) ^ stream) ^ counter)
}

/// The number in `[0, 1)` at `index` of the tensor with `key`: a multiple of 2⁻²⁴.
///
/// It needs only 32-bit multiplies and no neighbouring element, so it fuses into any kernel and
/// is recomputed in the backward pass instead of being stored.
#[inline(always)]
pub fn uniform(key: u64, index: u64) -> f32 {
    let first = mix32((index as u32).wrapping_add(key as u32));
    let high = ((index >> 32) as u32).wrapping_mul(0x9e37_79b9);
    let bits = mix32(first ^ (key >> 32) as u32 ^ high);
    (bits >> 8) as i32 as f32 * (1.0 / 16_777_216.0)
}

/// A bijection in which every input bit affects every output bit (Wellons's low-bias constants).
#[inline(always)]
fn mix32(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(0x21f0_aaad);
    let x = (x ^ (x >> 15)).wrapping_mul(0x735a_2d97);
    x ^ (x >> 15)
}

/// One step of SplitMix64.
fn mix64(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Pearson's statistic for pairs in a 16 x 16 grid: 255 on average, with a deviation of 23.
    fn chi_squared(pair: impl Fn(u64) -> (f32, f32)) -> f64 {
        let mut counts = [0u32; 256];
        for index in 0..256_000 {
            let (a, b) = pair(index);
            counts[(a * 16.0) as usize * 16 + (b * 16.0) as usize] += 1;
        }
        counts.iter().map(|&count| (f64::from(count) - 1000.0).powi(2) / 1000.0).sum()
    }

    #[test]
    fn neighbouring_indices_counters_streams_and_seeds_are_independent() {
        let base = key(0, 0, 0);
        for other in [key(0, 0, 1), key(0, 1, 0), key(1, 0, 0)] {
            let statistic = chi_squared(|i| (uniform(base, i), uniform(other, i)));
            assert!((160.0..350.0).contains(&statistic), "{statistic}");
        }
        for gap in [1 << 18, 768_000, 1 << 32] {
            let statistic = chi_squared(|i| (uniform(base, i), uniform(base, i + gap)));
            assert!((160.0..350.0).contains(&statistic), "gap {gap}: {statistic}");
        }
        let statistic = chi_squared(|i| (uniform(base, 2 * i), uniform(base, 2 * i + 1)));
        assert!((160.0..350.0).contains(&statistic), "{statistic}");
    }
}
