//! Pairs a model with data. The trainer and the evaluation see every task alike: as a [`Model`]
//! and a [`Set`] of rows.

mod batch;
mod groups;
mod model;
mod prompts;
mod recipe;
mod setup;
mod split;
mod subset;

pub(crate) use self::batch::{Batch, Set, StepInput};
pub(crate) use self::model::Model;
pub(crate) use self::prompts::SHOWN_PROMPTS;
pub(crate) use self::recipe::{Recipe, check_fp8, check_trainable, for_training, fp8_layers};
pub(crate) use self::setup::{Setup, Unsplit};
