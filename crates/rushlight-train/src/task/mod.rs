//! Pairs a model with data. The trainer and the evaluation see every task alike: as a [`Model`]
//! and a [`Set`] of rows.

mod batch;
mod groups;
mod model;
mod packer;
mod pass_sizes;
mod pretrained;
mod prompts;
mod reader;
mod recipe;
mod setup;
mod share;
mod split;
mod subset;

pub(crate) use self::batch::{Batch, Set, StepInput, Work};
pub(crate) use self::model::Model;
pub(crate) use self::packer::{Bounds, Division, Packer, rows_in_a_group};
pub(crate) use self::pretrained::{Preprocessor, Pretrained};
pub(crate) use self::prompts::SHOWN_PROMPTS;
pub use self::reader::Reader;
pub(crate) use self::reader::Role;
pub(crate) use self::recipe::{
    Recipe, check_fp8, check_rows, check_shape, check_trainable, for_training, fp8_layers,
};
pub(crate) use self::setup::{Setup, Unsplit};
pub(crate) use self::share::Share;
