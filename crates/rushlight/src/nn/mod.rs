//! Models as trees of modules, their state, and the common layers.

mod handles;
mod layers;
mod load;
mod mode;
mod module;
mod outline;
mod registry;
mod state_dict;
mod state_file;
mod tree;
mod visitor;

pub use handles::{Buffer, Counter, Flag};
pub use layers::{Dropout, Embedding, LayerNorm, Linear};
pub use load::{Mismatch, Stateful};
pub use mode::{EvalGuard, Mode};
pub use module::Module;
pub use registry::Registry;
pub use rushlight_derive::Module;
pub use state_dict::StateDict;
pub use tree::Tree;
pub use visitor::{Entry, Field, Visitor};

pub(crate) use load::Load;
pub(crate) use outline::Outline;
pub(crate) use state_dict::PendingState;
pub(crate) use state_file::{PARTIAL_SUFFIX, StateFile, io_error, sync_folder_of};
pub(crate) use tree::check_name;

pub(crate) fn invalid(message: impl Into<String>) -> crate::Error {
    crate::Error::new(crate::ErrorKind::Invalid, message.into())
}
