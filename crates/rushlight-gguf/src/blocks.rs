//! The formats of a tensor's values.

use std::array::from_fn;

use half::{bf16, f16};
use rayon::prelude::*;

use crate::fit::{self, extreme, importance, level, ratio};

/// The values that a thread takes at once.
const SHARE: usize = 1 << 14;

/// Each has its number in files.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(non_camel_case_types, reason = "these are their usual names")]
pub enum Format {
    /// As they are.
    F32 = 0,
    /// Half precision.
    F16 = 1,
    /// Five bits, with a step for each 32.
    Q5_0 = 6,
    /// Eight bits, with a step for each 32.
    Q8_0 = 8,
    /// Four bits, with a step and a start of six bits for each 32, and their units for each 256.
    Q4_K = 12,
    /// Six bits, with a step of eight bits for each 16, and its unit for each 256.
    Q6_K = 14,
    /// The high half of an f32.
    BF16 = 30,
}

impl Format {
    /// The values in a block, which may not reach across rows.
    pub fn block(self) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::BF16 => 1,
            Self::Q5_0 | Self::Q8_0 => 32,
            Self::Q4_K | Self::Q6_K => 256,
        }
    }

    pub(crate) fn bytes_of(self, count: usize) -> usize {
        let of_block = match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::Q5_0 => 22,
            Self::Q8_0 => 34,
            Self::Q4_K => 144,
            Self::Q6_K => 210,
        };
        count / self.block() * of_block
    }

    /// Whether `value` is finite and within its range. The steps of blocks are f16.
    pub fn holds(self, value: f32) -> bool {
        value.abs()
            <= if matches!(self, Self::F32 | Self::BF16) {
                bf16::MAX.to_f32()
            } else {
                f16::MAX.to_f32()
            }
    }

    /// The bytes of `values`, which are whole blocks that it [holds](Self::holds).
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        assert!(values.len().is_multiple_of(self.block()), "{} values in {self:?}", values.len());
        let mut bytes = vec![0; self.bytes_of(values.len())];
        let shares = values.par_chunks(SHARE).zip(bytes.par_chunks_mut(self.bytes_of(SHARE)));
        shares.for_each(|(values, bytes)| match self {
            Self::F32 => each(values, bytes, |&[value]| value.to_le_bytes()),
            Self::F16 => each(values, bytes, |&[value]| f16::from_f32(value).to_le_bytes()),
            Self::BF16 => each(values, bytes, |&[value]| bf16::from_f32(value).to_le_bytes()),
            Self::Q5_0 => each(values, bytes, q5_0),
            Self::Q8_0 => each(values, bytes, q8_0),
            Self::Q4_K => each(values, bytes, q4_k),
            Self::Q6_K => each(values, bytes, q6_k),
        });
        bytes
    }
}

fn each<const N: usize, const BYTES: usize>(
    values: &[f32],
    bytes: &mut [u8],
    encode: impl Fn(&[f32; N]) -> [u8; BYTES],
) {
    for (block, place) in values.as_chunks().0.iter().zip(bytes.as_chunks_mut().0) {
        *place = encode(block);
    }
}

/// Stores `value` as an f16, and returns what that reads as.
fn put_half(value: f32, place: &mut [u8]) -> f32 {
    let narrow = f16::from_f32(value);
    place.copy_from_slice(&narrow.to_le_bytes());
    narrow.to_f32()
}

fn q8_0(values: &[f32; 32]) -> [u8; 34] {
    let (mut block, step) = ([0; 34], extreme(values).abs() / 127.0);
    put_half(step, &mut block[..2]);
    let density = ratio(1.0, step);
    for (place, value) in block[2..].iter_mut().zip(values) {
        *place = level(value * density, -127.0, 127.0) as i8 as u8;
    }
    block
}

/// The step, the fifth bits, and the first half's nibbles below the second's.
fn q5_0(values: &[f32; 32]) -> [u8; 22] {
    let (mut block, step) = ([0; 22], extreme(values) / -16.0);
    put_half(step, &mut block[..2]);
    let density = ratio(1.0, step);
    for (at, value) in values.iter().enumerate() {
        // Halves go up, as in llama.cpp. Values of bf16 often lie just there.
        let code = ((value * density + 16.5) as u8).min(31);
        block[2 + at / 8] |= (code >> 4) << (at % 8);
        block[6 + at % 16] |= (code & 15) << (4 * (at / 16));
    }
    block
}

/// The two units, 12 bytes of steps and starts, and each even group's nibbles below the next group's.
fn q4_k(values: &[f32; 256]) -> [u8; 144] {
    let (mut block, groups) = ([0; 144], values.as_chunks::<32>().0);
    let grids: [[f32; 2]; 8] = from_fn(|group| fit::from_below(&groups[group], 15.0));
    let units: [f32; 2] = from_fn(|part| {
        put_half(extreme(&grids.map(|grid| grid[part])) / 63.0, &mut block[2 * part..][..2])
    });
    for (number, (group, grid)) in groups.iter().zip(grids).enumerate() {
        let weights = importance(group);
        let rounded = |[steps, depths]: [f32; 2]| {
            let (step, depth) = (steps * units[0], depths * units[1]);
            let density = ratio(1.0, step);
            let codes = group.map(|value| level((value + depth) * density, 0.0, 15.0));
            let errors: [f32; 32] =
                from_fn(|at| weights[at] * (codes[at] * step - depth - group[at]).powi(2));
            (errors.iter().sum::<f32>(), [steps as u8, depths as u8], codes)
        };
        // Each of the two may be rounded either way.
        let corners = [[-0.5, -0.5], [-0.5, 0.5], [0.5, -0.5], [0.5, 0.5]].map(|shift| {
            rounded(from_fn(|part| level(ratio(grid[part], units[part]) + shift[part], 0.0, 63.0)))
        });
        let (_, sixes, codes) = corners
            .into_iter()
            .min_by(|one, other| one.0.total_cmp(&other.0))
            .expect("there are four");
        for (part, six) in sixes.into_iter().enumerate() {
            let own = 4 + 4 * part + number % 4;
            if number < 4 {
                block[own] |= six;
            } else {
                block[own] |= (six >> 4) << 6;
                block[12 + number % 4] |= (six & 15) << (4 * part);
            }
        }
        for (place, code) in block[16 + 32 * (number / 2)..].iter_mut().zip(codes) {
            *place |= (code as u8) << (4 * (number % 2));
        }
    }
    block
}

/// The low nibbles, the high pairs of bits, the steps and their unit. In each half of the values,
/// the quarters lie above each other.
fn q6_k(values: &[f32; 256]) -> [u8; 210] {
    let (mut block, groups) = ([0; 210], values.as_chunks::<16>().0);
    let steps: [f32; 16] = from_fn(|group| fit::around_zero(&groups[group], 32.0));
    let unit = put_half(extreme(&steps) / -128.0, &mut block[208..]);
    for (number, (group, step)) in groups.iter().zip(steps).enumerate() {
        let units = level(ratio(step, unit), -128.0, 127.0);
        block[192 + number] = units as i8 as u8;
        let density = ratio(1.0, units * unit);
        for (at, value) in (16 * number..).zip(group) {
            let code = (level(value * density, -32.0, 31.0) + 32.0) as u8;
            let (half, within) = (at / 128, at % 128);
            block[64 * half + within % 64] |= (code & 15) << (4 * (within / 64));
            block[128 + 32 * half + within % 32] |= (code >> 4) << (2 * (within / 32));
        }
    }
    block
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The value `at` in one block, as llama.cpp reads it.
    fn decode(format: Format, block: &[u8], at: usize) -> f32 {
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
        let bits = |byte: usize, shift: usize, count: u8| {
            f32::from((block[byte] >> shift) & ((1 << count) - 1))
        };
        match format {
            Format::Q8_0 => half(0) * f32::from(block[2 + at] as i8),
            Format::Q5_0 => {
                half(0)
                    * (bits(6 + at % 16, at / 16 * 4, 4) + 16.0 * bits(2 + at / 8, at % 8, 1)
                        - 16.0)
            }
            Format::Q4_K => {
                let six = |part: usize| match at / 32 {
                    group @ ..4 => bits(4 + 4 * part + group, 0, 6),
                    group => bits(8 + group, 4 * part, 4) + 16.0 * bits(4 * part + group, 6, 2),
                };
                half(0) * six(0) * bits(16 + at / 64 * 32 + at % 32, at / 32 % 2 * 4, 4)
                    - half(2) * six(1)
            }
            _ => {
                let low = bits(at / 128 * 64 + at % 64, at / 64 % 2 * 4, 4);
                let high = bits(128 + at / 128 * 32 + at % 32, at / 32 % 4 * 2, 2);
                half(208) * f32::from(block[192 + at / 16] as i8) * (low + 16.0 * high - 32.0)
            }
        }
    }

    fn relative_error(format: Format, values: &[f32]) -> f32 {
        let (bytes, size) = (format.encode(values), format.block());
        let read =
            |at: usize| decode(format, &bytes[format.bytes_of(at / size * size)..], at % size);
        let squares = (0..values.len()).map(|at| (read(at) - values[at]).powi(2));
        (squares.sum::<f32>() / values.iter().map(|it| it * it).sum::<f32>().max(1e-12)).sqrt()
    }

    #[test]
    fn each_format_has_the_error_of_its_bits() {
        let mut state = 1u64;
        let mut uniform = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 40) as f32 / (1 << 24) as f32 - 0.5
        };
        let normal = Vec::from_iter(
            (0..2 * SHARE + 256).map(|_| 0.02 * (0..12).map(|_| uniform()).sum::<f32>()),
        );
        for (format, most) in [
            (Format::Q8_0, 0.0055),
            (Format::Q6_K, 0.018),
            (Format::Q5_0, 0.043),
            (Format::Q4_K, 0.072),
        ] {
            let error = relative_error(format, &normal);
            assert!(error < most, "{format:?}: {error}");
            for even in [0.0, 3.0, -60_000.0] {
                assert!(relative_error(format, &[even; 256]) < 0.002, "{format:?} of {even}");
            }
        }
    }
}
