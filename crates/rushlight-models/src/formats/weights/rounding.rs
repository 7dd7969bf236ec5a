//! Rounds a weight that an adapter has been added to.

use rushlight::{DType, Result, Tensor};

use crate::random::random;

/// `sum` in `dtype`, with each value rounded up or down at random so that its mean is exact.
///
/// An adapter changes most weights by less than half a step of bf16, so rounding to the nearest
/// value would undo it. A value that `dtype` holds stays as it is. The draws depend only on `name`
/// and on each value's place, so the same sum always gives the same bits.
pub(crate) fn round_unbiased(sum: &Tensor, dtype: DType, name: &str) -> Result<Tensor> {
    let dropped_bits: u32 = match dtype {
        DType::BF16 => 0xffff,
        DType::F16 => 0x1fff,
        _ => return Ok(sum.to(dtype)),
    };
    let seed = crc32fast::hash(name.as_bytes()).into();
    let mut bytes = sum.to_bytes()?;
    for (place, value) in (0..).zip(bytes.as_chunks_mut::<4>().0) {
        if f32::from_le_bytes(*value).is_finite() {
            let draw = random(seed, place) as u32 & dropped_bits;
            *value = ((u32::from_le_bytes(*value) + draw) & !dropped_bits).to_le_bytes();
        }
    }
    Ok(Tensor::from_bytes(bytes, sum.shape(), DType::F32, sum.device()).to(dtype))
}

#[cfg(test)]
mod tests {
    use rushlight::Device;

    use super::*;

    #[test]
    fn a_change_far_below_one_step_survives_on_average() -> Result<()> {
        let device = Device::cpu()?;
        for (dtype, step) in [(DType::BF16, 2f32.powi(-7)), (DType::F16, 2f32.powi(-10))] {
            for (sign, share) in [(1.0, 0.0), (1.0, 0.125), (-1.0, 0.125), (-1.0, 0.875)] {
                let sum = vec![sign * (1.0 + share * step); 10_000];
                let rounded =
                    round_unbiased(&Tensor::from_vec(sum, [10_000], &device), dtype, "w")?;
                let rounded = rounded.to(DType::F32).to_vec::<f32>()?;
                assert!(rounded.iter().all(|it| [sign, sign * (1.0 + step)].contains(it)));
                let raised = rounded.iter().filter(|&&it| it != sign).count() as f32 / 10_000.0;
                assert!((raised - share).abs() <= share.min(0.01), "{dtype}: {raised} for {share}");
            }
        }
        Ok(())
    }
}
