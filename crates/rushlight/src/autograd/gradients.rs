//! The result of a backward pass.

use rustc_hash::FxHashMap;

use crate::{Parameter, Tensor, VariableId};

/// The gradient of each parameter that a loss depends on, in that parameter's shape and type.
#[derive(Clone, Debug, Default)]
pub struct Gradients {
    entries: Vec<(Parameter, Tensor)>,
    positions: FxHashMap<VariableId, usize>,
    loss: Option<Tensor>,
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

    /// The loss that these are the gradients of. Optimizers change nothing if it is not finite.
    pub fn loss(&self) -> Option<&Tensor> {
        self.loss.as_ref()
    }

    /// Says which loss these are the gradients of.
    pub fn set_loss(&mut self, loss: Tensor) {
        self.loss = Some(loss);
    }
}
