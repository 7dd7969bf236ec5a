//! Adam and AdamW.

use super::{Optimizer, StepSettings, UpdateRule, below_one, non_negative};
use crate::nn::Module;
use crate::{Parameter, Result, Tensor};

/// Adam with decoupled weight decay, as in PyTorch.
///
/// ```
/// use rushlight::prelude::*;
///
/// let device = Device::cpu()?;
/// let model = Linear::new(4, 3, &device)?;
/// let mut optimizer = AdamW::new(&model)?.lr(3e-4).clip(1.0);
/// let inputs = Tensor::randn([2, 4], &device);
/// let labels = Tensor::from_vec(vec![0_i64, 2], [2], &device);
/// let loss = device.step(|| {
///     let loss = model.forward(&inputs).cross_entropy(&labels);
///     optimizer.step(loss.backward());
///     loss
/// })?;
/// assert!(loss.item::<f32>()? > 0.0);
/// # Ok::<(), rushlight::Error>(())
/// ```
pub type AdamW = Optimizer<AdamRule<true>>;

/// Adam as in PyTorch, where weight decay is added to the gradient.
pub type Adam = Optimizer<AdamRule<false>>;

/// The rule of [`AdamW`] if `DECOUPLED`, else of [`Adam`].
#[derive(Clone, Debug)]
pub struct AdamRule<const DECOUPLED: bool> {
    betas: (f64, f64),
    eps: f64,
}

impl<const DECOUPLED: bool> AdamRule<DECOUPLED> {
    pub(super) const DEFAULT: Self = AdamRule { betas: (0.9, 0.999), eps: 1e-8 };
}

impl<const DECOUPLED: bool> Optimizer<AdamRule<DECOUPLED>> {
    /// An optimizer with PyTorch's defaults: a learning rate of 1e-3, betas of 0.9 and 0.999, an
    /// epsilon of 1e-8, and a weight decay of 0.01 for AdamW and 0 for Adam.
    pub fn new(model: &(impl Module + ?Sized)) -> Result<Self> {
        let decay = if DECOUPLED { 0.01 } else { 0.0 };
        Ok(Optimizer::with_rule(model, AdamRule::DEFAULT)?.weight_decay(decay))
    }

    /// Sets how much of the means of the gradient and of its square each step keeps.
    #[must_use]
    #[track_caller]
    pub fn betas(mut self, first: f64, second: f64) -> Self {
        self.rule.betas = (below_one("a beta", first), below_one("a beta", second));
        self
    }

    /// Sets the number that is added to the denominator.
    #[must_use]
    #[track_caller]
    pub fn eps(mut self, eps: f64) -> Self {
        self.rule.eps = non_negative("epsilon", eps);
        self
    }
}

/// Tensors of rank 0, so that all parameters of a group share their nodes.
pub struct AdamCoefficients {
    /// The share of the value that is added to the gradient, in Adam.
    penalty: Option<Tensor>,
    decay: Tensor,
    first_weight: Tensor,
    second_weight: Tensor,
    step_size: Tensor,
    correction: Tensor,
    eps: Tensor,
}

impl<const DECOUPLED: bool> UpdateRule for AdamRule<DECOUPLED> {
    type Coefficients = AdamCoefficients;

    fn is_elementwise(&self) -> bool {
        true
    }

    fn state_names(&self, _: &Parameter) -> &[&str] {
        &["exp_avg", "exp_avg_sq"]
    }

    fn coefficients(&self, settings: &StepSettings) -> AdamCoefficients {
        let StepSettings { lr, weight_decay, step } = settings;
        let (first, second) = self.betas;
        AdamCoefficients {
            penalty: (!DECOUPLED).then(|| settings.scalar(*weight_decay)),
            decay: settings.scalar(if DECOUPLED { 1.0 - lr * weight_decay } else { 1.0 }),
            first_weight: settings.scalar(1.0 - first),
            second_weight: settings.scalar(1.0 - second),
            step_size: *lr / one_minus_power(first, step),
            correction: one_minus_power(second, step).rsqrt(),
            eps: settings.scalar(self.eps),
        }
    }

    fn update(
        &self,
        c: &AdamCoefficients,
        value: &Tensor,
        grad: &Tensor,
        state: &mut [Tensor],
    ) -> Tensor {
        let grad = match &c.penalty {
            Some(penalty) => grad + value * penalty,
            None => grad.clone(),
        };
        state[0] = state[0].lerp(&grad, &c.first_weight);
        state[1] = state[1].lerp(&grad.square(), &c.second_weight);
        value.adam_update(&state[0], &state[1], &c.decay, &c.step_size, &c.correction, &c.eps)
    }
}

/// `1 - beta^step`, to about 1e-6 of its value.
///
/// In f32 the subtraction cancels while the power is near 1 (`1 - 0.999` keeps four digits), so
/// there the series of `1 - e^-x` takes over.
fn one_minus_power(beta: f64, step: &Tensor) -> Tensor {
    let x = step * -beta.ln();
    let series = &x * (1.0 - &x * (0.5 - &x * (1.0 / 6.0 - &x * (1.0 / 24.0))));
    x.lt(0.1).select(&series, &(1.0 - (-&x).exp()))
}
