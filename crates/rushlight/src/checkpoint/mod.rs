//! Checkpoints from which a training loop resumes bit for bit.

mod checkpoints;
mod company;
mod differences;
mod folder;
mod manifest;
mod resuming;
mod saved;
mod shares;

pub use checkpoints::Checkpoints;
pub use differences::Differences;
pub use resuming::Resumed;
pub use saved::Saved;
#[doc(no_inline)]
pub use serde_json::{Value, json};
#[doc(hidden)]
pub use shares::ShareFiles;
