//! One repository: its listing on the hub, and its folder in the cache.

use std::path::PathBuf;

use hf_hub::{Cache, CacheRepo, Repo};
use rushlight::{Error, ErrorKind, Result};

use super::client::{Client, Listing};
use super::{OnDownload, environment};
use crate::files::CONFIG;
use crate::formats::adapter;

pub(crate) struct HubRepo {
    pub(super) id: String,
    pub(super) cached: CacheRepo,
    pub(super) blobs: PathBuf,
    pub(super) locks: PathBuf,
    /// The cache's folder for the revision in use.
    pub(super) snapshot: PathBuf,
    online: Option<(Client, Listing)>,
    pub(super) on_download: OnDownload,
}

impl HubRepo {
    pub fn open(id: &str, on_download: OnDownload) -> Result<Self> {
        let cache = environment::cache()?;
        let name = Repo::model(id.to_owned()).folder_name();
        let (folder, locks) = (cache.join(&name), cache.join(".locks").join(&name));
        let cached = Cache::new(cache).model(id.to_owned());
        let cached_config = cached.get(CONFIG).or_else(|| cached.get(adapter::CONFIG));
        let offline = environment::offline_switch();
        let online = match offline {
            Some(switch) => Err(format!("{switch} is set; unset it to download the model")),
            None => connect(id, cached_config.is_some()),
        };
        let snapshot = match &online {
            Ok((_, listing)) => folder.join("snapshots").join(&listing.sha),
            Err(reason) => {
                let config = cached_config.ok_or_else(|| {
                    let message = format!("{id} is not a folder or a cached model, and {reason}");
                    Error::new(ErrorKind::Io, message)
                })?;
                if offline.is_none() {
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

    /// The names of the files in one of the repository's folders.
    pub fn names_in(&self, folder: &str) -> Result<Vec<String>> {
        let Some((_, listing)) = &self.online else {
            return crate::files::file_names(&self.snapshot.join(folder));
        };
        let names = listing.siblings.iter().filter_map(|it| it.rfilename.strip_prefix(folder));
        Ok(names.map(str::to_owned).collect())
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

/// Fails also where a cached copy serves better: the hub is busy, or will not give this user the
/// model's files.
fn connect(id: &str, is_cached: bool) -> Result<(Client, Listing), String> {
    let client = Client::new(id)?;
    let listing = client.list(!is_cached)?;
    if is_cached {
        let mut files = listing.siblings.iter().map(|entry| entry.rfilename.as_str());
        let weights = files.find(|file| file.ends_with(".safetensors")).unwrap_or(CONFIG);
        if let Some(reason) = client.denial(&listing.sha, weights) {
            return Err(reason);
        }
    }
    Ok((client, listing))
}
