//! Turns data files into tokens, and finds images.
//!
//! A [`Listing`] finds the files, and [`Sets`] tells those to train on from the others. A [`Source`]
//! works out what their columns mean. [`tokenize`] streams them through the tokenizer into a
//! [`Store`], which for large data is a file in the user's cache.

mod answers;
mod cache;
mod columns;
mod documents;
mod encoded;
mod encoding;
mod exchange;
mod file;
mod folder;
pub(crate) mod images;
mod item;
pub(crate) mod labels;
pub(crate) mod limits;
mod listing;
mod mixture;
mod names;
mod origin;
mod other_columns;
mod packing;
mod preferred;
mod prompts;
mod python;
mod reading;
mod record;
mod remarks;
mod rows;
mod sets;
mod shape;
mod sniff;
mod source;
mod store;
mod table;
mod tally;
mod targets;
#[cfg(test)]
mod tests;
mod tokenize;
mod unused;
mod version_1;

pub(crate) use self::columns::{Asked, Purpose};
pub(crate) use self::encoded::Encoding;
pub(crate) use self::listing::{Entry, Listing, shown};
pub(crate) use self::origin::{HubName, Use, check_sources};
pub(crate) use self::prompts::{Picked, Prompt};
pub use self::reading::{Columns, Reading};
pub use self::rows::Record;
pub(crate) use self::sets::Sets;
pub(crate) use self::source::Source;
#[cfg(test)]
pub(crate) use self::store::STARTS;
pub(crate) use self::store::{ID_BITS, LABEL, SCORED, SECOND, Store, Summing};
pub(crate) use self::tokenize::tokenize;
use crate::Task;
