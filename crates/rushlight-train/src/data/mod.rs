//! Turns data files into tokens, and finds images.
//!
//! A [`Listing`] finds the files, and [`Sets`] tells those to train on from the others. A [`Source`]
//! works out what their columns mean. [`tokenize`] streams them through the tokenizer into a
//! [`Store`], which for large data is a file in the user's cache.

mod cache;
mod columns;
mod documents;
mod encoding;
mod exchange;
mod file;
mod folder;
pub(crate) mod images;
mod item;
pub(crate) mod labels;
mod limits;
mod listing;
mod mixture;
mod names;
mod other_columns;
mod packing;
mod python;
mod reading;
mod record;
mod remarks;
mod sets;
mod sniff;
mod source;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod tokenize;
mod unused;
mod version_1;

pub use self::columns::Columns;
pub(crate) use self::columns::Purpose;
pub(crate) use self::listing::{Entry, Listing};
pub use self::reading::{Reading, Task};
pub(crate) use self::sets::Sets;
pub(crate) use self::source::Source;
pub(crate) use self::store::{SCORED, STARTS, Store};
pub(crate) use self::tokenize::{Encoding, tokenize};
