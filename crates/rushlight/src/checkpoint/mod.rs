//! Checkpoints from which a training loop resumes bit for bit.

mod checkpoints;
mod differences;
mod folder;
mod manifest;
mod saved;

pub use checkpoints::{Checkpoints, Resumed};
pub use differences::Differences;
pub use saved::Saved;
#[doc(no_inline)]
pub use serde_json::{Value, json};
