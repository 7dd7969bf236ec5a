//! Stochastic gradient descent.

use super::{Optimizer, StepSettings, UpdateRule, below_one};
use crate::nn::Module;
use crate::{Parameter, Result, Tensor};

/// Stochastic gradient descent as in PyTorch, where weight decay is added to the gradient.
/// It starts with a learning rate of 1e-3 and no decay.
pub type Sgd = Optimizer<SgdRule>;

/// The rule of [`Sgd`].
#[derive(Clone, Debug)]
pub struct SgdRule {
    momentum: Option<f64>,
    nesterov: bool,
}

impl Optimizer<SgdRule> {
    /// Plain descent, which keeps no tensor per parameter.
    pub fn new(model: &(impl Module + ?Sized)) -> Result<Sgd> {
        Optimizer::with_rule(model, SgdRule { momentum: None, nesterov: false })
    }

    /// Descent with momentum.
    #[track_caller]
    pub fn with_momentum(model: &(impl Module + ?Sized), momentum: f64) -> Result<Sgd> {
        let momentum = Some(below_one("momentum", momentum));
        Optimizer::with_rule(model, SgdRule { momentum, nesterov: false })
    }

    /// Descent with Nesterov's momentum.
    #[track_caller]
    pub fn with_nesterov(model: &(impl Module + ?Sized), momentum: f64) -> Result<Sgd> {
        let mut optimizer = Sgd::with_momentum(model, momentum)?;
        optimizer.rule.nesterov = true;
        Ok(optimizer)
    }
}

pub struct SgdCoefficients {
    lr: Tensor,
    penalty: Tensor,
    momentum: Option<Tensor>,
}

impl UpdateRule for SgdRule {
    type Coefficients = SgdCoefficients;

    fn is_elementwise(&self) -> bool {
        true
    }

    fn state_names(&self, _: &Parameter) -> &[&str] {
        if self.momentum.is_some() { &["momentum_buffer"] } else { &[] }
    }

    fn coefficients(&self, settings: &StepSettings) -> SgdCoefficients {
        SgdCoefficients {
            lr: settings.scalar(settings.lr),
            penalty: settings.scalar(settings.weight_decay),
            momentum: self.momentum.map(|momentum| settings.scalar(momentum)),
        }
    }

    fn update(
        &self,
        c: &SgdCoefficients,
        value: &Tensor,
        grad: &Tensor,
        state: &mut [Tensor],
    ) -> Tensor {
        let mut direction = grad + value * &c.penalty;
        if let (Some(momentum), [velocity]) = (&c.momentum, state) {
            *velocity = &*velocity * momentum + &direction;
            direction =
                if self.nesterov { direction + &*velocity * momentum } else { velocity.clone() };
        }
        value - direction * &c.lr
    }
}
