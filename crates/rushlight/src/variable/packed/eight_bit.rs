//! Frozen matrices in FP8, as products under `autocast_fp8` read them.

use half::{bf16, f16};
use rushlight_ir::graph::{Composite, Op};

use crate::error::invalid;
use crate::variable::Placement;
use crate::{DType, Device, Result, Tensor, Variable};

/// The largest E4M3, and its code. The code above it stands for NaN.
const LARGEST: f32 = 448.0;
const LARGEST_CODE: u8 = 0x7e;
const SIGN: u8 = 0x80;
/// Drawn values have this many magnitudes, which span four powers of two.
const DRAWN_CODES: u8 = 32;

/// A matrix of E4M3 codes with one scale.
pub(crate) struct EightBit {
    pub shape: Vec<usize>,
    codes: Variable,
    /// What each code stands for, with the scale.
    table: Variable,
}

impl EightBit {
    pub fn zeros(shape: &[usize], placement: Option<Placement>, device: &Device) -> Result<Self> {
        Ok(EightBit {
            shape: shape.to_vec(),
            codes: Variable::placed(&Tensor::zeros(shape, DType::U8, device), placement)?,
            // It is too small to be worth a trip from the host.
            table: crate::on_host(false, || {
                Variable::new(&Tensor::zeros([256], DType::F32, device))
            })?,
        })
    }

    /// Rounds little-endian floats of `dtype` to bf16 and then to 8 bits, exactly as a step would.
    pub fn load(&self, bytes: &[u8], dtype: DType) -> Result<()> {
        let (codes, scale) = match dtype {
            DType::BF16 => round(bytes, bf16::from_le_bytes),
            DType::F16 => round(bytes, |it| bf16::from_f32(f16::from_le_bytes(it).to_f32())),
            _ => round(bytes, |it| bf16::from_f32(f32::from_le_bytes(it))),
        }?;
        let device = &self.codes.device();
        self.codes.load(&Tensor::from_bytes(codes, &self.shape[..], DType::U8, device))?;
        self.table.load(&table(scale, device))
    }

    /// Has the device draw the codes, under a scale that gives the values this `spread`.
    #[track_caller]
    pub fn draw(&self, spread: f64) {
        let (device, least) = (&self.codes.device(), LARGEST_CODE + 1 - DRAWN_CODES);
        let squares: f32 = (least..=LARGEST_CODE).map(|code| value_of(code).powi(2)).sum();
        let drawn = (Tensor::rand(&self.shape[..], device) * f64::from(2 * DRAWN_CODES)).floor();
        let is_negative = drawn.ge(f64::from(DRAWN_CODES)).to(DType::F32);
        let codes = drawn + is_negative * f64::from(SIGN - DRAWN_CODES) + f64::from(least);
        self.codes.assign(&codes.to(DType::U8));
        self.table
            .assign(&table(spread as f32 / (squares / f32::from(DRAWN_CODES)).sqrt(), device));
    }

    pub fn variables(&self) -> [&Variable; 2] {
        [&self.codes, &self.table]
    }

    /// Records the values in bf16. A product that takes 8-bit factors never computes them.
    #[track_caller]
    pub fn decode(&self) -> Tensor {
        let args = [&self.table.tensor(), &self.codes.tensor()];
        Tensor::record(Op::Composite(Composite::FromFp8), &args, self.shape[..].into(), DType::BF16)
    }
}

fn table(scale: f32, device: &Device) -> Tensor {
    Tensor::from_vec((0..=u8::MAX).map(|code| value_of(code) * scale).collect(), [256], device)
}

/// A code has a sign, four bits of exponent and three of mantissa.
fn value_of(code: u8) -> f32 {
    let (exponent, mantissa) = (i32::from(code >> 3 & 15), f32::from(code & 7));
    let size = match exponent {
        0 => mantissa * 2f32.powi(-9),
        _ => (8.0 + mantissa) * 2f32.powi(exponent - 10),
    };
    if code & SIGN == 0 { size } else { -size }
}

/// The nearest, or at a tie the even one.
fn code_of(value: f32) -> u8 {
    let size = value.abs().min(LARGEST);
    // Below 2⁻⁶ the steps stay those of that power.
    let power = ((size.to_bits() >> 23) as i32 - 127).max(-6);
    let steps = (size * 2f32.powi(3 - power)).round_ties_even() as i32;
    ((power + 6) * 8 + steps) as u8 | if value.is_sign_negative() { SIGN } else { 0 }
}

/// The codes, and their scale.
fn round<const N: usize>(bytes: &[u8], read: impl Fn([u8; N]) -> bf16) -> Result<(Vec<u8>, f32)> {
    let values = || bytes.as_chunks().0.iter().map(|&value| read(value).to_bits());
    let largest = bf16::from_bits(values().map(|bits| bits & 0x7fff).max().unwrap_or(0));
    if !largest.is_finite() {
        return Err(invalid("a value that is not finite cannot be rounded to 8 bits"));
    }
    let factor = LARGEST / largest.to_f32().max(1e-30);
    let codes: [u8; 1 << 16] =
        std::array::from_fn(|bits| code_of(bf16::from_bits(bits as u16).to_f32() * factor));
    Ok((values().map(|bits| codes[usize::from(bits)]).collect(), factor.recip()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_value_has_its_own_code_and_a_tie_goes_to_the_even_one() {
        assert_eq!([0x38, LARGEST_CODE, 0x81].map(value_of), [1.0, LARGEST, -1.0 / 512.0]);
        for code in (0..LARGEST_CODE).flat_map(|code| [code, code | SIGN]) {
            let tie = (value_of(code) + value_of(code + 1)) / 2.0;
            let found = [value_of(code), tie * 0.999, tie, tie * 1.001].map(code_of);
            assert_eq!(found, [code, code, code + code % 2, code + 1]);
        }
        assert_eq!(code_of(470.0), LARGEST_CODE);
    }
}
