//! One repository: its listing on the hub, and its folder in the cache.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hf_hub::{Cache, CacheRepo, Repo, RepoType};
use rushlight::{Error, ErrorKind, Result};

use super::client::{Client, Listing};
use super::{Download, OnDownload, environment};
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
    on_download: OnDownload,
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

    /// With the paths of all its files.
    pub fn open_data_set(id: &str) -> Result<(Self, Vec<String>)> {
        let (cache, repo) = (environment::cache()?, Repo::new(id.to_owned(), RepoType::Dataset));
        let (folder, locks) =
            (cache.join(repo.folder_name()), cache.join(".locks").join(repo.folder_name()));
        let cached_revision =
            fs::read_to_string(folder.join("refs/main")).ok().map(|it| it.trim().to_owned());
        // Without the hub, only this tells which files a split lacks.
        let listed =
            |revision: &str| folder.join(".rushlight").join(format!("files-v1-{revision}.json"));
        let connect = || {
            let client = Client::new(id, true)?;
            let listing = client.list(cached_revision.is_none())?;
            client.tree(&listing.sha).map(|files| ((client, listing), files))
        };
        let offline = environment::offline_switch();
        let online = offline.map_or_else(connect, |switch| {
            Err(format!("{switch} is set; unset it to download the data"))
        });
        let (revision, online, files) = match (online, cached_revision.clone()) {
            (Ok((online, files)), _) => {
                let path = listed(&online.1.sha);
                // A cache that is shared may be read-only.
                fs::create_dir_all(path.with_file_name(""))
                    .and_then(|()| fs::write(path, serde_json::json!(files).to_string()))
                    .ok();
                (online.1.sha.clone(), Some(online), files)
            }
            (Err(reason), Some(revision)) => {
                if offline.is_none() {
                    log::warn!("using the cached copy of hf:{id}, since {reason}");
                }
                let files = fs::read(listed(&revision))
                    .ok()
                    .and_then(|it| serde_json::from_slice(&it).ok());
                let files = files.unwrap_or_else(|| {
                    log::warn!("another program has cached hf:{id}, and without the hub its files are taken for all");
                    files_under(&folder.join("snapshots").join(&revision))
                });
                (revision, None, files)
            }
            (Err(reason), None) => {
                return Err(Error::new(
                    ErrorKind::Io,
                    format!("hf:{id} is not a cached data set, and {reason}"),
                ));
            }
        };
        let (blobs, snapshot) = (folder.join("blobs"), folder.join("snapshots").join(revision));
        let (id, cached, on_download) =
            (id.to_owned(), Cache::new(cache).repo(repo), Arc::new(|_: Download<'_>| {}));
        Ok((Self { id, cached, blobs, locks, snapshot, online, on_download }, files))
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
        self.fetch_reporting(file, &mut |download| (self.on_download)(download))
    }

    pub fn fetch_reporting(
        &self,
        file: &str,
        on_download: &mut dyn FnMut(Download<'_>),
    ) -> Result<PathBuf> {
        let path = self.snapshot.join(file);
        if let Some((client, listing)) = self.online.as_ref().filter(|_| !path.exists()) {
            self.download(client, &listing.sha, file, on_download).map_err(|problem| {
                Error::new(
                    ErrorKind::Io,
                    format!("cannot download {file} of {}: {problem}", self.id),
                )
            })?;
        }
        Ok(path)
    }
}

fn files_under(folder: &Path) -> Vec<String> {
    let all = glob::glob(&format!("{}/**/*", glob::Pattern::escape(&folder.to_string_lossy())));
    let files = all.into_iter().flatten().flatten().filter(|path| path.is_file());
    files
        .filter_map(|path| Some(path.strip_prefix(folder).ok()?.to_str()?.replace('\\', "/")))
        .collect()
}

/// Fails also where a cached copy serves better: the hub is busy, or will not give this user the
/// model's files.
fn connect(id: &str, is_cached: bool) -> Result<(Client, Listing), String> {
    let client = Client::new(id, false)?;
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
