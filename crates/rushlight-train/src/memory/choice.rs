//! What a run may do to fit a device.

use rushlight::Device;
use rushlight_models::{ModelConfig, Savings};
use serde::{Deserialize, Serialize};

use crate::passes::Division;
use crate::step::OptimizerOnHost;

/// A tile's inner states have at most one element for so many bytes of the memory.
const BYTES_FOR_A_TILED_ELEMENT: u64 = 64;

/// A division, and the savings that change no bit.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Choice {
    pub division: Division,
    /// Its tiles are left to the division.
    pub savings: Savings,
    pub offloads_activations: bool,
    pub optimizer: OptimizerOnHost,
}

impl Choice {
    pub fn tile_elements(&self) -> Option<usize> {
        self.division.sized_for.map(|bytes| (bytes / BYTES_FOR_A_TILED_ELEMENT) as usize)
    }

    /// Sets `device` up, and returns the config of the model to build on it.
    pub fn apply(&self, config: &ModelConfig, device: &Device) -> ModelConfig {
        device.size_plans_for(self.division.sized_for);
        device.offload_activations(self.offloads_activations);
        let mut savings = self.savings;
        savings.tile_elements = self.tile_elements();
        config.clone().savings(savings)
    }
}
