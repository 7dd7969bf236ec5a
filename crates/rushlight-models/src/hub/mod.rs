//! Downloads from the Hugging Face hub into its usual cache.

mod blob;
mod client;

use std::env;
use std::path::PathBuf;

use hf_hub::{Cache, CacheRepo, Repo};
use rushlight::{Error, ErrorKind, Result};

use self::client::{Client, Listing};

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

type OnDownload = Box<dyn Fn(Download<'_>) + Send + Sync>;

pub(crate) fn is_repository_id(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_part)
}

pub(crate) struct HubRepo {
    id: String,
    cached: CacheRepo,
    blobs: PathBuf,
    locks: PathBuf,
    /// The cache's folder for the revision in use.
    snapshot: PathBuf,
    online: Option<(Client, Listing)>,
    on_download: OnDownload,
}

impl HubRepo {
    pub fn open(id: &str, on_download: OnDownload) -> Result<Self> {
        let home = home()?;
        let cache = variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from);
        let name = Repo::model(id.to_owned()).folder_name();
        let (folder, locks) = (cache.join(&name), cache.join(".locks").join(&name));
        let cached = Cache::new(cache).model(id.to_owned());
        let offline = variable("HF_HUB_OFFLINE")
            .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        let online = if offline {
            Err("HF_HUB_OFFLINE is set; unset it to download the model".to_owned())
        } else {
            let token = variable("HF_TOKEN").or_else(|| Cache::new(home.join("hub")).token());
            Client::new(id, token).and_then(|client| client.list().map(|listing| (client, listing)))
        };
        let snapshot = match &online {
            Ok((_, listing)) => folder.join("snapshots").join(&listing.sha),
            Err(reason) => {
                let config = cached.get("config.json").ok_or_else(|| {
                    let message = format!("{id} is not a folder or a cached model, and {reason}");
                    Error::new(ErrorKind::Io, message)
                })?;
                if !offline {
                    log::warn!("using the cached copy of {id}, since {reason}");
                }
                config.with_file_name("")
            }
        };
        let (id, blobs, online) = (id.to_owned(), folder.join("blobs"), online.ok());
        Ok(Self { id, cached, blobs, locks, snapshot, online, on_download })
    }

    pub fn is_offline(&self) -> bool {
        self.online.is_none()
    }

    pub fn contains(&self, file: &str) -> bool {
        match &self.online {
            Some((_, listing)) => listing.siblings.iter().any(|entry| entry.rfilename == file),
            None => self.snapshot.join(file).exists(),
        }
    }

    pub fn fetch(&self, file: &str) -> Result<PathBuf> {
        let path = self.snapshot.join(file);
        if let Some((client, listing)) = self.online.as_ref().filter(|_| !path.exists()) {
            self.download(client, &listing.sha, file).map_err(|problem| {
                Error::new(
                    ErrorKind::Io,
                    format!("cannot download {file} of {}: {problem}", self.id),
                )
            })?;
        }
        Ok(path)
    }
}

fn home() -> Result<PathBuf> {
    let user_cache = || {
        let default = || env::home_dir().map(|home| home.join(".cache"));
        variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(default)
    };
    variable("HF_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(user_cache()?.join("huggingface")))
        .ok_or_else(|| {
            Error::new(ErrorKind::Io, "there is no home folder for the hub's cache; set HF_HOME")
        })
}

/// An environment variable, where empty means unset.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
