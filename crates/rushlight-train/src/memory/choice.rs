//! What a run may do to fit a device.

use rushlight::Device;
use rushlight_models::{ModelConfig, Savings};
use serde::{Deserialize, Serialize};

/// A tile's inner states have at most one element for so many bytes of the memory.
const BYTES_FOR_A_TILED_ELEMENT: u64 = 64;

/// How a run's work is divided. It changes the rounding, so a checkpoint keeps it.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct Division {
    /// The most tokens in a pass, unless one row has more. An image counts as one.
    pub pass_tokens: Option<usize>,
    /// The memory by which chunks and tiles are sized, if it is not the device's.
    pub sized_for: Option<u64>,
    /// Whether gradients are added up before the update even in a step of one pass.
    pub keeps_sums: bool,
    /// What GRPO's answers may take while they are written, if that is less than they have a use for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub answer_bytes: Option<u64>,
}

/// What of the optimizer waits on the host.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, PartialOrd, Serialize)]
pub(crate) enum OptimizerOnHost {
    #[default]
    Nothing,
    Moments,
    /// The sums of the gradients too.
    All,
}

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
