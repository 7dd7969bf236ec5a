//! A language model that is trained beside something that is not.

use rushlight::nn::{Module, Visitor};
use rushlight_models::{CausalLm, Model};
use serde_json::Value;

use crate::Trainable;

/// As a module it is its `model` alone, so the `guide` is neither trained nor saved.
pub(crate) struct Guided<G> {
    pub model: CausalLm,
    pub guide: G,
    /// What tells the guide from others.
    pub description: Value,
}

impl<G> Module for Guided<G> {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.model.visit(visitor);
    }
}

impl<G: Send + Sync + 'static> Trainable for Guided<G> {
    fn pretrained(&self) -> Option<&Model> {
        Some(&self.model)
    }

    fn language(&self) -> Option<&CausalLm> {
        Some(&self.model)
    }

    fn describe(&self) -> Value {
        self.description.clone()
    }
}
