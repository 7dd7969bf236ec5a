//! A model as it once was.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use super::Module;
use crate::variable::VariableId;
use crate::{Parameter, Result, Tensor, sharded};

thread_local! {
    static RECALLED: RefCell<Option<Snapshot>> = const { RefCell::new(None) };
}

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
pub struct Snapshot(Arc<HashMap<VariableId, Parameter>>);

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
        struct Restore(Option<Snapshot>);
        impl Drop for Restore {
            fn drop(&mut self) {
                RECALLED.set(self.0.take());
            }
        }
        let _restore = Restore(RECALLED.replace(Some(self.clone())));
        record()
    }

    /// The value that stands in for `parameter` now, if any does.
    #[track_caller]
    pub(crate) fn recalled(parameter: &Parameter) -> Option<Tensor> {
        let copy = RECALLED.with_borrow(|it| it.as_ref()?.0.get(&parameter.id()).cloned())?;
        Some(copy.tensor())
    }
}
