//! Finds a model's files, in a folder or on the hub.

use std::fs;
use std::path::{Path, PathBuf};

use rushlight::{Error, ErrorKind, Result};
use serde::de::DeserializeOwned;
use serde_json::error::Category;

use crate::errors::{cannot_read, damaged, invalid};
use crate::hub::{self, Download, HubRepo};

/// Where a model's files are: a Hugging Face folder, or a repository on the hub.
///
/// A repository's files are downloaded when first needed, so a model that cannot be used is
/// refused before its weights are fetched.
pub struct ModelFiles {
    name: PathBuf,
    hub: Option<HubRepo>,
}

impl ModelFiles {
    /// Opens the folder `model` if there is one, and otherwise the hub's repository of that name.
    ///
    /// The hub's cache is shared with the Python tools, and is used alone when the hub cannot be
    /// reached. `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`, `HF_ENDPOINT`, `HF_HUB_OFFLINE`,
    /// `HF_HUB_ETAG_TIMEOUT` and `HF_HUB_DOWNLOAD_TIMEOUT` have their usual meanings.
    pub fn open(
        model: impl AsRef<Path>,
        on_download: impl Fn(Download<'_>) + Send + Sync + 'static,
    ) -> Result<Self> {
        let name = model.as_ref();
        match name.to_str() {
            Some(id) if !name.exists() && hub::is_repository_id(id) => {
                let hub = HubRepo::open(id, Box::new(on_download))?;
                Ok(Self { name: name.to_owned(), hub: Some(hub) })
            }
            _ => Self::folder(name),
        }
    }

    /// Opens a folder, and never uses the network.
    pub fn folder(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.is_file() {
            return Err(invalid(path, "this is a file; give the folder that holds config.json"));
        }
        if !path.is_dir() {
            let advice = "give a folder with config.json, or a hub id like distilbert/distilgpt2";
            return Err(cannot_read(path, format_args!("there is no such folder; {advice}")));
        }
        let trained = path.join("model");
        if !path.join("config.json").exists() && trained.join("config.json").exists() {
            let problem = format_args!("this is a run; its model is {}", trained.display());
            return Err(invalid(path, problem));
        }
        Ok(Self { name: path.to_owned(), hub: None })
    }

    /// The folder's path or the repository's id.
    pub(crate) fn name(&self) -> &Path {
        &self.name
    }

    /// Whether the model has `file`. Downloads nothing.
    pub(crate) fn contains(&self, file: &str) -> bool {
        match &self.hub {
            Some(hub) => hub.contains(file),
            // A broken link counts, so that it is reported instead of passed over.
            None => self.name.join(file).symlink_metadata().is_ok(),
        }
    }

    /// The path of `file` on disk, downloading it if need be.
    pub(crate) fn path(&self, file: &str) -> Result<PathBuf> {
        if !self.contains(file) {
            return Err(self.missing(file));
        }
        self.hub.as_ref().map_or_else(|| Ok(self.name.join(file)), |hub| hub.fetch(file))
    }

    pub(crate) fn read(&self, file: &'static str) -> Result<SmallFile> {
        let path = self.path(file)?;
        let bytes = fs::read(&path).map_err(|error| cannot_read(&path, error))?;
        Ok(SmallFile { name: file, path, bytes })
    }

    pub(crate) fn read_optional(&self, file: &'static str) -> Result<Option<SmallFile>> {
        self.contains(file).then(|| self.read(file)).transpose()
    }

    /// The error for a model that lacks `what`.
    pub(crate) fn missing(&self, what: &str) -> Error {
        let name = self.name.display();
        let message = if self.hub.as_ref().is_some_and(HubRepo::is_offline) {
            format!("the cached copy of {name} has no {what}; run once with access to the hub")
        } else {
            format!("{name} has no {what}; give a complete Hugging Face model")
        };
        Error::new(ErrorKind::Io, message)
    }
}

/// A model's config or tokenizer file, held in memory so that it can be saved again.
#[derive(Clone)]
pub(crate) struct SmallFile {
    pub name: &'static str,
    pub path: PathBuf,
    pub bytes: Vec<u8>,
}

impl SmallFile {
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        let text = self.bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.bytes);
        serde_json::from_slice(text).map_err(|error| match error.classify() {
            Category::Data => invalid(&self.path, error),
            Category::Syntax => invalid(&self.path, format_args!("not valid JSON: {error}")),
            _ => damaged(&self.path, error),
        })
    }
}

/// Whether joining `name` to a folder gives an entry of that very folder, on every platform.
pub(crate) fn is_plain_file_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\\', ':'])
}
