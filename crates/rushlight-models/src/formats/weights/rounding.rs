//! Rounds a weight that an adapter has been added to.

use rushlight::{DType, RandomState, Tensor};

/// `sum` in `dtype`, with each value rounded up or down at random so that its mean is exact.
///
/// An adapter changes most weights by less than half a step of bf16, so rounding to the nearest
/// value would undo it. A value that `dtype` holds stays as it is. The draws depend only on `name`
/// and on each value's place, so the same sum always gives the same bits.
pub(crate) fn round_unbiased(sum: &Tensor, dtype: DType, name: &str) -> Tensor {
    // Half of the type's relative step, and its least step.
    let (half_step, least_step) = match dtype {
        DType::BF16 => (2f64.powi(-8), f64::from(f32::MIN_POSITIVE)),
        DType::F16 => (2f64.powi(-11), 2f64.powi(-24)),
        _ => return sum.to(dtype),
    };
    let (sum, device) = (sum.to(DType::F32), sum.device());
    let random = device.random_state();
    device.set_random_state(RandomState::new(crc32fast::hash(name.as_bytes()).into(), 0, 0));
    let draw = Tensor::rand(sum.shape(), device);
    device.set_random_state(random);

    let nearest = sum.to(dtype).to(DType::F32);
    let error = &sum - &nearest;
    // This is from 0.625 to 1.25 steps wherever a value lies, so it rounds to the next one.
    let stride = (nearest.abs() * (1.25 * half_step)).maximum(least_step);
    let other = (&nearest + error.gt(0.0).select(&stride, -&stride)).to(dtype).to(DType::F32);
    (draw * (&other - &nearest).abs()).lt(error.abs()).select(&other, &nearest).to(dtype)
}

#[cfg(test)]
mod tests {
    use rushlight::{Device, Result};

    use super::*;

    #[test]
    fn a_value_goes_to_one_of_its_two_neighbours_at_any_size() -> Result<()> {
        let device = Device::cpu()?;
        for (dtype, bits) in [(DType::BF16, 7), (DType::F16, 10)] {
            let sizes = (-26..15).flat_map(|power| (0..500).map(move |it| (power, it)));
            let sum = sizes.map(|(power, it)| 2f32.powi(power) * (1.0 + it as f32 / 499.1));
            let sum = Vec::from_iter(sum.flat_map(|it| [it, -it]).chain([0.0]));
            let wide = Tensor::from_vec(sum.clone(), [sum.len()], &device);
            let rounded = round_unbiased(&wide, dtype, "w").to(DType::F32).to_vec::<f32>()?;
            for (exact, rounded) in sum.into_iter().zip(rounded) {
                let least = if dtype == DType::F16 { -14 } else { -100 };
                let step =
                    2f32.powi(((exact.to_bits() >> 23 & 0xff) as i32 - 127).max(least) - bits);
                let around = [(exact / step).floor() * step, (exact / step).ceil() * step];
                assert!(around.contains(&rounded), "{dtype}: {exact} became {rounded}");
            }
        }
        Ok(())
    }

    #[test]
    fn a_change_far_below_one_step_survives_on_average() -> Result<()> {
        let device = Device::cpu()?;
        for (dtype, step) in [(DType::BF16, 2f32.powi(-7)), (DType::F16, 2f32.powi(-10))] {
            for (sign, share) in [(1.0, 0.0), (1.0, 0.125), (-1.0, 0.125), (-1.0, 0.875)] {
                let sum = vec![sign * (1.0 + share * step); 10_000];
                let rounded = round_unbiased(&Tensor::from_vec(sum, [10_000], &device), dtype, "w");
                let rounded = rounded.to(DType::F32).to_vec::<f32>()?;
                assert!(rounded.iter().all(|it| [sign, sign * (1.0 + step)].contains(it)));
                let raised = rounded.iter().filter(|&&it| it != sign).count() as f32 / 10_000.0;
                assert!((raised - share).abs() <= share.min(0.01), "{dtype}: {raised} for {share}");
            }
        }
        Ok(())
    }
}
