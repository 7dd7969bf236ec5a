//! Models as trees of modules, their state, and the common layers.

mod batch_norm;
mod convolution;
mod grouped;
mod handles;
pub mod init;
mod layers;
mod linear;
mod load;
mod lora;
mod mode;
mod module;
mod multihead;
mod norms;
mod outline;
mod recurrent;
mod registry;
mod sequential;
mod snapshot;
mod state_dict;
mod state_file;
mod tree;
mod visitor;

pub use batch_norm::BatchNorm;
pub use convolution::{Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d};
pub use grouped::GroupedLinear;
pub use handles::{Buffer, Counter, Flag};
pub use layers::{Dropout, Embedding, LayerNorm};
pub use linear::Linear;
pub use load::{Mismatch, Stateful};
pub use lora::Lora;
pub use mode::{EvalGuard, Mode};
pub use module::Module;
pub use multihead::MultiheadAttention;
pub use norms::{GroupNorm, RmsNorm};
pub use recurrent::{Gru, Lstm, RnnOptions};
pub use registry::Registry;
pub use rushlight_derive::Module;
pub use sequential::{Activation, Layer, Sequential};
pub use snapshot::Snapshot;
pub use state_dict::{PendingState, StateDict};
pub use tree::Tree;
pub use visitor::{Entry, Field, Visitor};

pub(crate) use load::Load;
pub(crate) use outline::Outline;
#[cfg(not(target_family = "wasm"))]
pub(crate) use state_dict::{Bytes, Slot, Value};
pub(crate) use state_file::{PARTIAL_SUFFIX, StateFile, io_error, sync_folder_of, write_whole};
pub(crate) use tree::check_name;

pub(crate) fn invalid(message: impl Into<String>) -> crate::Error {
    crate::Error::new(crate::ErrorKind::Invalid, message.into())
}
