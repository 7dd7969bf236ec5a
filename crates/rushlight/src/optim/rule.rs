//! What an optimizer has to say for itself.

use crate::{DType, Parameter, Tensor};

/// The arithmetic of an optimizer, in tensor ops. [`Optimizer::with_rule`](super::Optimizer::with_rule)
/// adds groups, clipping, skipping of bad steps and saving, and the compiler fuses the result.
///
/// ```
/// use rushlight::optim::{Optimizer, StepSettings, UpdateRule};
/// use rushlight::prelude::*;
///
/// struct Adagrad;
///
/// impl UpdateRule for Adagrad {
///     type Coefficients = f64;
///
///     fn state_names(&self, _parameter: &Parameter) -> &[&str] {
///         &["sum"]
///     }
///
///     fn coefficients(&self, settings: &StepSettings) -> f64 {
///         settings.lr()
///     }
///
///     fn update(&self, &lr: &f64, value: &Tensor, grad: &Tensor, state: &mut [Tensor]) -> Tensor {
///         state[0] = &state[0] + grad.square();
///         value - grad / (state[0].sqrt() + 1e-10) * lr
///     }
/// }
///
/// let model = Linear::new(4, 2, &Device::cpu()?)?;
/// let optimizer = Optimizer::with_rule(&model, Adagrad)?.lr(0.1).clip(1.0);
/// # Ok::<(), rushlight::Error>(())
/// ```
pub trait UpdateRule {
    /// What the updates of a group of parameters share in one step.
    type Coefficients;

    /// The names of the tensors to keep for `parameter`. Each is f32, has its shape and starts at 0.
    fn state_names(&self, parameter: &Parameter) -> &[&str];

    /// Computes what a group shares. Which ops this records must not depend on the settings' values,
    /// or every step compiles a new plan.
    fn coefficients(&self, settings: &StepSettings) -> Self::Coefficients;

    /// Returns the parameter's new value, and replaces each tensor of `state` with its new value.
    /// All tensors are f32, and `grad` is clipped.
    fn update(
        &self,
        coefficients: &Self::Coefficients,
        value: &Tensor,
        grad: &Tensor,
        state: &mut [Tensor],
    ) -> Tensor;

    /// Whether each element's update reads only that same element of each tensor. Under
    /// [sharding](crate::sharded), `update` is then given flat shares, and otherwise all ranks gather
    /// the tensors and each computes the whole.
    fn is_elementwise(&self) -> bool {
        false
    }
}

/// The settings of one step for a group of parameters.
#[derive(Debug)]
pub struct StepSettings {
    pub(super) lr: f64,
    pub(super) weight_decay: f64,
    pub(super) step: Tensor,
}

impl StepSettings {
    /// The group's learning rate.
    pub fn lr(&self) -> f64 {
        self.lr
    }

    /// The group's weight decay.
    pub fn weight_decay(&self) -> f64 {
        self.weight_decay
    }

    /// Which update of these parameters this is, from 1, as an f32 of rank 0. Skipped steps do not count.
    pub fn step(&self) -> &Tensor {
        &self.step
    }

    /// `value` as an f32 of rank 0, for many ops to share.
    pub(super) fn scalar(&self, value: f64) -> Tensor {
        Tensor::full([], value, DType::F32, self.step.device())
    }
}
