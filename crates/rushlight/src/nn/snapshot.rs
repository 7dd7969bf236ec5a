//! A model as it once was.

use std::collections::HashMap;

use super::Module;
use crate::variable::{Substitutes, substituting};
use crate::{Parameter, Result, sharded};

/// Frozen copies of a model's trainable parameters. Its frozen ones are not copied, so with
/// [LoRA](super::Lora) this takes only the adapters' memory.
///
/// ```
/// use rushlight::nn::Snapshot;
/// use rushlight::prelude::*;
///
/// let device = Device::cpu()?;
/// let (model, x) = (Linear::without_bias(2, 1, &device)?, Tensor::ones([2], DType::F32, &device));
/// let (first, start) = (model.forward(&x).item::<f32>()?, Snapshot::of(&model)?);
/// model.weight().assign(&Tensor::ones([1, 2], DType::F32, &device));
/// assert_eq!(start.recall(|| model.forward(&x)).item::<f32>()?, first);
/// assert_eq!(model.forward(&x).item::<f32>()?, 2.0);
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Snapshot(Substitutes);

impl Snapshot {
    /// Copies the values that `model` has now.
    pub fn of(model: &(impl Module + ?Sized)) -> Result<Snapshot> {
        let mut copies = HashMap::new();
        for (_, parameter) in model.named_parameters()? {
            if parameter.is_trainable() {
                let copy = sharded(parameter.sharding().as_ref(), || {
                    Parameter::new(&parameter.tensor().detach())
                })?;
                copy.set_trainable(false);
                copies.insert(parameter.id(), copy);
            }
        }
        Ok(Snapshot(copies.into()))
    }

    /// Runs `record` with the copies in the place of their parameters, on this thread alone.
    pub fn recall<T>(&self, record: impl FnOnce() -> T) -> T {
        substituting(&self.0, record)
    }
}
