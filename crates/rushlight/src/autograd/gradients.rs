//! The result of a backward pass.

use rustc_hash::FxHashMap;

use crate::{Parameter, Tensor, VariableId};

/// The gradient of each parameter that a loss depends on, in that parameter's shape and type.
///
/// That of a [sharded](crate::sharded) parameter is the sum over all ranks. Each holds a share of it,
/// which is all that an optimizer reads. Any other use gathers it.
#[derive(Clone, Debug, Default)]
pub struct Gradients {
    entries: Vec<(Parameter, Tensor)>,
    positions: FxHashMap<VariableId, usize>,
    loss: Option<Tensor>,
    /// Whether some are sums over the ranks, while the others and the loss are still this rank's.
    pub(crate) lack_sums: bool,
}

impl Gradients {
    /// No gradients.
    pub fn new() -> Gradients {
        Gradients::default()
    }

    /// The gradient of `parameter`, unless it is frozen or the loss does not depend on it.
    pub fn get(&self, parameter: &Parameter) -> Option<&Tensor> {
        self.positions.get(&parameter.id()).map(|&position| &self.entries[position].1)
    }

    /// Each parameter with its gradient, in an order that is the same on every run.
    pub fn iter(&self) -> impl Iterator<Item = (&Parameter, &Tensor)> {
        self.entries.iter().map(|(parameter, gradient)| (parameter, gradient))
    }

    /// Sets the gradient of `parameter`.
    ///
    /// # Panics
    /// If the shapes differ.
    #[track_caller]
    pub fn insert(&mut self, parameter: &Parameter, gradient: Tensor) {
        let shape = parameter.shape();
        assert!(shape == gradient.shape(), "a parameter of {shape:?} cannot take {gradient:?}");
        let position = *self.positions.entry(parameter.id()).or_insert(self.entries.len());
        match self.entries.get_mut(position) {
            Some(entry) => entry.1 = gradient,
            None => self.entries.push((parameter.clone(), gradient)),
        }
    }

    /// What this rank holds of the gradient of `parameter`.
    pub(crate) fn own_part(&self, parameter: &Parameter) -> Option<Tensor> {
        self.get(parameter).map(|gradient| parameter.own_part(gradient))
    }

    pub(crate) fn insert_own_part(&mut self, parameter: &Parameter, own: Tensor) {
        self.insert(parameter, parameter.whole_of(own));
    }

    /// The loss that these are the gradients of. Optimizers change nothing if it is not finite.
    pub fn loss(&self) -> Option<&Tensor> {
        self.loss.as_ref()
    }

    /// Says which loss these are the gradients of.
    pub fn set_loss(&mut self, loss: Tensor) {
        self.loss = Some(loss);
    }
}
