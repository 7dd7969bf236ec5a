//! What a run tells of the plan that `memory/` has made for it.

use std::fmt;

/// How a run fits its device. It displays as one line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// What the process needs on the device, as its driver counts it.
    pub device_bytes: u64,
    /// What it may take there.
    pub budget_bytes: u64,
    /// What waits in the host's memory, with the copy that a checkpoint is written from.
    pub host_bytes: u64,
    /// The tokens, or images, of the largest pass.
    pub pass_tokens: usize,
    /// How many blocks that pass computes again. A smaller pass may need fewer.
    pub recomputed_blocks: usize,
    /// What a rank sends to the others in a step of the largest passes, and what it receives.
    pub traffic_bytes: u64,
    pub(crate) choices: String,
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}; {}", size(self.device_bytes), size(self.budget_bytes), self.choices)?;
        match self.traffic_bytes {
            0 => Ok(()),
            bytes => write!(f, "; each rank sends {} a step", size(bytes)),
        }
    }
}

/// In the unit of `--memory`, rounded up to three digits.
fn gigabytes(bytes: u64) -> f64 {
    let unit = 10u64.pow(bytes.max(1).ilog10().saturating_sub(2));
    (bytes.div_ceil(unit) as f64 * unit as f64) / 1e9
}

pub(crate) fn size(bytes: u64) -> String {
    format!("{} GB", gigabytes(bytes))
}
