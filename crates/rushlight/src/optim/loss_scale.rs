//! Keeping the gradients of a pass in f16 within its range.

use super::StepReport;
use crate::nn::{Buffer, Module};
use crate::{DType, Device, Gradients, Result, Tensor, no_grad};

const FIRST: f64 = 65_536.0;
const SMALLEST: f64 = 1.0 / 256.0;
const LARGEST: f64 = 16_777_216.0;
const STEPS_TO_DOUBLE: i32 = 2000;

/// A factor on the loss that keeps small gradients from vanishing in f16: PyTorch's `GradScaler`.
///
/// It starts at 65,536. A step whose gradients overflow changes no weight and halves it, and 2,000
/// steps in a row that do not overflow double it. It lives on the device, so the host waits for
/// nothing. Save it with the optimizer to resume exactly. A clone is the same scale.
///
/// ```
/// use rushlight::optim::LossScale;
/// use rushlight::prelude::*;
///
/// let device = Device::cpu()?;
/// let model = Linear::new(8, 1, &device)?;
/// let (mut optimizer, scale) = (AdamW::new(&model)?, LossScale::new(&device)?);
/// device.step(|| {
///     let output = autocast(DType::F16, || model.forward(&Tensor::randn([16, 8], &device)));
///     let loss = output.to(DType::F32).square().mean();
///     let report = optimizer.step(scale.backward(&loss, 1));
///     scale.update(&loss, &report);
/// })?;
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone, Debug, Module)]
pub struct LossScale {
    scale: Buffer,
    /// Since the scale last changed.
    clean_steps: Buffer,
}

impl LossScale {
    /// The scale at the start of a run.
    pub fn new(device: &Device) -> Result<LossScale> {
        LossScale::at(FIRST as f32, 0, device)
    }

    /// The scale with a [`position`](Self::position) that was read earlier.
    pub fn at(scale: f32, clean_steps: i32, device: &Device) -> Result<LossScale> {
        Ok(LossScale {
            scale: Buffer::new(&Tensor::from_vec(vec![scale], [], device))?,
            clean_steps: Buffer::new(&Tensor::from_vec(vec![clean_steps], [], device))?,
        })
    }

    /// Waits for the scale, and for the number of steps since it changed.
    pub fn position(&self) -> Result<(f32, i32)> {
        Ok((self.scale.tensor().item()?, self.clean_steps.tensor().item()?))
    }

    /// The gradients of `loss`, which are computed under the scale and returned without it.
    ///
    /// The scale is meant for a mean. If `loss` is a sum, give the number of its `terms`, and else 1.
    #[track_caller]
    pub fn backward(&self, loss: &Tensor, terms: usize) -> Gradients {
        let factor = self.scale.tensor() / terms.max(1) as f64;
        let inverse = 1.0 / &factor;
        let unscaled =
            |gradient: &Tensor| (gradient.to(DType::F32) * &inverse).to(gradient.dtype());
        let mut gradients = (loss.to(DType::F32) * &factor).backward_with(unscaled);
        gradients.set_loss(loss.detach());
        gradients
    }

    /// Records what follows from an optimizer's step on `loss`. A loss that is itself not finite
    /// leaves the scale alone, since no scale would mend it.
    #[track_caller]
    pub fn update(&self, loss: &Tensor, report: &StepReport) {
        no_grad(|| {
            let (scale, applied) = (self.scale.tensor(), report.applied());
            let overflowed = loss.sum().is_finite() & !applied;
            let clean_steps = self.clean_steps.tensor() + applied.to(DType::I32);
            let doubles = clean_steps.ge(STEPS_TO_DOUBLE);
            let raised = doubles.select((&scale * 2.0).minimum(LARGEST), &scale);
            self.scale.assign(&overflowed.select((&scale * 0.5).maximum(SMALLEST), &raised));
            self.clean_steps.assign(&(&clean_steps * (!(overflowed | doubles)).to(DType::I32)));
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Parameter;
    use crate::optim::Sgd;

    /// The position after one step on `slope * x`, in which the gradient passes through f16.
    fn after((scale, clean_steps): (f32, i32), slope: f32) -> Result<(f32, i32)> {
        let device = Device::cpu()?;
        let x = [Parameter::new(&Tensor::ones([1], DType::F32, &device))?];
        let (mut optimizer, scale) = (Sgd::new(&x)?, LossScale::at(scale, clean_steps, &device)?);
        let loss = (x[0].tensor().to(DType::F16).to(DType::F32) * slope).sum();
        let report = optimizer.step(scale.backward(&loss, 1));
        scale.update(&loss, &report);
        if report.applied().item()? {
            assert_eq!(report.grad_norm().item::<f32>()?, slope);
        }
        scale.position()
    }

    #[test]
    fn the_scale_saves_small_gradients_and_follows_overflows() -> Result<()> {
        let below_f16 = 2f32.powi(-30);
        assert_eq!(after((65_536.0, 7), below_f16)?, (65_536.0, 8));
        assert_eq!(after((65_536.0, 7), 1.0)?, (32_768.0, 0));
        assert_eq!(after((8.0, 1999), 1.0)?, (16.0, 0));
        assert_eq!(after((8.0, 7), f32::INFINITY)?, (8.0, 7));
        assert_eq!(after((16_777_216.0, 1999), below_f16)?, (16_777_216.0, 0));
        assert_eq!(after((1.0 / 256.0, 0), 1e30)?, (1.0 / 256.0, 0));
        Ok(())
    }
}
