//! Downloads from the Hugging Face hub into its usual cache.

#[cfg(feature = "hub")]
mod blob;
#[cfg(feature = "hub")]
mod client;
mod data_set;
#[cfg(feature = "hub")]
mod environment;
#[cfg(feature = "hub")]
mod proxy;
#[cfg_attr(not(feature = "hub"), path = "absent.rs")]
mod repo;
#[cfg(feature = "hub")]
mod token;

use std::sync::Arc;

pub use self::data_set::HubDataSet;
pub(crate) use self::repo::HubRepo;

/// How far the download of one file has come.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Download<'a> {
    /// The file's name in its repository.
    pub file: &'a str,
    /// The bytes on disk so far.
    pub done: u64,
    /// The file's size in bytes.
    pub total: u64,
}

pub(crate) type OnDownload = Arc<dyn Fn(Download<'_>) + Send + Sync>;

pub(crate) fn is_repository_id(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_part)
}
