//! The random numbers that are drawn on the host.

/// Number `index` of the SplitMix64 sequence from `seed`. No two indices give the same number.
///
/// It is spelled out because a library's generator may change between releases, and a seed's
/// order of data must not.
pub fn random(seed: u64, index: u64) -> u64 {
    let mut x = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}
