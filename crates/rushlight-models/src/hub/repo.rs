//! One repository: its listing on the hub, and its folder in the cache.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hf_hub::{Cache, CacheRepo, Repo, RepoType};
use rushlight::{Error, ErrorKind, Result};

use super::client::{Client, Listing, Sibling};
use super::{Download, OnDownload, environment};
use crate::file_names::{ADAPTER_CONFIG, CONFIG, names_in_folder};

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

/// Where a repository is in the cache.
struct Place {
    cached: CacheRepo,
    folder: PathBuf,
    locks: PathBuf,
}

impl Place {
    fn of(id: &str, kind: RepoType) -> Result<Self> {
        let cache = environment::cache()?;
        let repo = Repo::new(id.to_owned(), kind);
        let name = repo.folder_name();
        Ok(Self {
            folder: cache.join(&name),
            locks: cache.join(".locks").join(&name),
            cached: Cache::new(cache).repo(repo),
        })
    }

    fn snapshot(&self, revision: &str) -> PathBuf {
        self.folder.join("snapshots").join(revision)
    }

    /// The list of a data set's files. Without the hub, only this tells which files a split lacks.
    fn file_list(&self, revision: &str) -> PathBuf {
        self.folder.join(".rushlight").join(format!("files-v1-{revision}.json"))
    }
}

impl HubRepo {
    pub fn open(id: &str, on_download: OnDownload) -> Result<Self> {
        let place = Place::of(id, RepoType::Model)?;
        let cached_config = place.cached.get(CONFIG).or_else(|| place.cached.get(ADAPTER_CONFIG));
        let online = unless_offline("the model", || connect(id, cached_config.is_some()));
        let snapshot = match (&online, cached_config) {
            (Ok((_, listing)), _) => place.snapshot(&listing.sha),
            (Err(reason), Some(config)) => {
                warn_of_cached_copy(id, reason);
                config.with_file_name("")
            }
            (Err(reason), None) => {
                let message = format!("{id} is not a folder or a cached model, and {reason}");
                return Err(Error::new(ErrorKind::Io, message));
            }
        };
        Ok(Self::new(id, place, snapshot, online.ok(), on_download))
    }

    /// With the paths of all its files.
    pub fn open_data_set(id: &str) -> Result<(Self, Vec<String>)> {
        let place = Place::of(id, RepoType::Dataset)?;
        let cached_revision = fs::read_to_string(place.folder.join("refs/main")).ok();
        let listed = unless_offline("the data", || {
            let client = Client::new(id, true)?;
            let listing = client.list(cached_revision.is_none())?;
            let files = client.tree(&listing.sha)?;
            Ok((client, listing, files))
        });
        let (snapshot, online, files) = match (listed, cached_revision.as_deref().map(str::trim)) {
            (Ok((client, listing, files)), _) => {
                let path = place.file_list(&listing.sha);
                // A cache that is shared may be read-only.
                fs::create_dir_all(path.with_file_name(""))
                    .and_then(|()| fs::write(path, serde_json::json!(files).to_string()))
                    .ok();
                (place.snapshot(&listing.sha), Some((client, listing)), files)
            }
            (Err(reason), Some(revision)) => {
                warn_of_cached_copy(&format!("hf:{id}"), &reason);
                (place.snapshot(revision), None, cached_files(id, &place, revision))
            }
            (Err(reason), None) => {
                let message = format!("hf:{id} is not a cached data set, and {reason}");
                return Err(Error::new(ErrorKind::Io, message));
            }
        };
        Ok((Self::new(id, place, snapshot, online, Arc::new(|_: Download<'_>| {})), files))
    }

    fn new(
        id: &str,
        Place { cached, folder, locks }: Place,
        snapshot: PathBuf,
        online: Option<(Client, Listing)>,
        on_download: OnDownload,
    ) -> Self {
        let blobs = folder.join("blobs");
        Self { id: id.to_owned(), cached, blobs, locks, snapshot, online, on_download }
    }

    pub fn is_offline(&self) -> bool {
        self.online.is_none()
    }

    pub fn contains(&self, file: &str) -> bool {
        match &self.online {
            Some((_, listing)) => listing.siblings.contains(&Sibling { rfilename: file.into() }),
            None => self.snapshot.join(file).exists(),
        }
    }

    /// The names of the files in one of the repository's folders.
    pub fn names_in(&self, folder: &str) -> Result<Vec<String>> {
        let Some((_, listing)) = &self.online else {
            return names_in_folder(&self.snapshot.join(folder));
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
        if let Some((client, listing)) = &self.online
            && !path.exists()
        {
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

/// Runs `ask` unless a variable forbids the network. `what` is wanted of the hub.
fn unless_offline<T>(what: &str, ask: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    match environment::offline_switch() {
        Some(switch) => Err(format!("{switch} is set; unset it to download {what}")),
        None => ask(),
    }
}

/// Whoever has switched the network off expects the cached copy.
fn warn_of_cached_copy(name: &str, reason: &str) {
    if environment::offline_switch().is_none() {
        log::warn!("using the cached copy of {name}, since {reason}");
    }
}

fn cached_files(id: &str, place: &Place, revision: &str) -> Vec<String> {
    if let Ok(bytes) = fs::read(place.file_list(revision))
        && let Ok(files) = serde_json::from_slice(&bytes)
    {
        return files;
    }
    log::warn!(
        "another program has cached hf:{id}, and without the hub its files are taken for all"
    );
    files_under(&place.snapshot(revision))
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
