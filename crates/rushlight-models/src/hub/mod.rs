//! Downloads from the Hugging Face hub into its usual cache.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{env, io, thread};

use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use hf_hub::api::{Progress, RepoInfo};
use hf_hub::{Cache, Repo};
use rushlight::{Error, ErrorKind, Result};

use crate::files::is_plain_file_name;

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
    /// The cache's folder for the revision in use.
    snapshot: PathBuf,
    online: Option<(Arc<ApiRepo>, RepoInfo)>,
    on_download: OnDownload,
}

impl HubRepo {
    pub fn open(id: &str, on_download: OnDownload) -> Result<Self> {
        let home = home()?;
        let cache = variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from);
        let snapshots = cache.join(Repo::model(id.to_owned()).folder_name()).join("snapshots");
        let cache = Cache::new(cache);
        let cached = cache.model(id.to_owned());
        let offline = variable("HF_HUB_OFFLINE")
            .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        let listing = if offline {
            Err("HF_HUB_OFFLINE is set; unset it to download the model".to_owned())
        } else {
            list(id, cache, home).map_err(|error| explain(&error))
        };
        let (snapshot, online) = match listing {
            Ok((api, info)) => (snapshots.join(&info.sha), Some((api, info))),
            Err(reason) => {
                let mut snapshot = cached.get("config.json").ok_or_else(|| {
                    let message = format!("{id} is not a folder or a cached model, and {reason}");
                    Error::new(ErrorKind::Io, message)
                })?;
                if !offline {
                    log::warn!("using the cached copy of {id}, since {reason}");
                }
                snapshot.pop();
                (snapshot, None)
            }
        };
        Ok(Self { id: id.to_owned(), snapshot, online, on_download })
    }

    pub fn is_offline(&self) -> bool {
        self.online.is_none()
    }

    pub fn contains(&self, file: &str) -> bool {
        match &self.online {
            Some((_, info)) => info.siblings.iter().any(|entry| entry.rfilename == file),
            None => self.snapshot.join(file).exists(),
        }
    }

    pub fn fetch(&self, file: &str) -> Result<PathBuf> {
        let cached = self.snapshot.join(file);
        let Some((api, _)) = self.online.as_ref().filter(|_| !cached.exists()) else {
            return Ok(cached);
        };
        let (api, name) = (Arc::clone(api), file.to_owned());
        watch(
            seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30),
            move |reporter| api.download_with_progress(&name, reporter),
            |done, total| (self.on_download)(Download { file, done, total }),
        )
        .map_err(|error| {
            let message = format!("cannot download {file} of {}: {}", self.id, explain(&error));
            Error::new(ErrorKind::Io, message)
        })
    }
}

/// Asks the hub for the repository's current revision and its files.
fn list(id: &str, cache: Cache, home: PathBuf) -> Result<(Arc<ApiRepo>, RepoInfo), ApiError> {
    let token = variable("HF_TOKEN").or_else(|| Cache::new(home.join("hub")).token());
    // The HTTP client quotes a malformed header in its error, which would print the secret.
    if token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
        return Err(io::Error::other("the token holds characters that no token has").into());
    }
    let mut builder = ApiBuilder::from_cache(cache).with_token(token);
    if let Some(endpoint) = variable("HF_ENDPOINT") {
        builder = builder.with_endpoint(endpoint.trim_end_matches('/').to_owned());
    }
    let api = Arc::new(builder.build()?.model(id.to_owned()));
    let worker = Arc::clone(&api);
    let info = watch(seconds("HF_HUB_ETAG_TIMEOUT", 10), move |_| worker.info(), |_, _| {})?;
    if !is_plain_file_name(&info.sha) {
        return Err(io::Error::other("it names no valid revision").into());
    }
    Ok((api, info))
}

fn explain(error: &ApiError) -> String {
    const NETWORK: &str = "check the network and HF_ENDPOINT, then run again";
    match error {
        ApiError::RequestError(error) => match &**error {
            ureq::Error::Status(404, _) => "the hub does not have it; check the name".to_owned(),
            ureq::Error::Status(status @ (401 | 403), _) => format!(
                "the hub refuses it (status {status}); check the name, and for a private or gated \
                 model accept its terms on the hub and set HF_TOKEN"
            ),
            other => format!("the hub cannot be reached ({other}); {NETWORK}"),
        },
        ApiError::LockAcquisition(_) => {
            "another process is downloading it; run again when that has ended".to_owned()
        }
        other => format!("the transfer from the hub failed ({other}); {NETWORK}"),
    }
}

enum Message<T> {
    Progress { done: u64, total: u64 },
    Finished(Result<T, ApiError>),
}

struct Reporter<T> {
    sender: Sender<Message<T>>,
    done: u64,
    total: u64,
}

impl<T> Progress for Reporter<T> {
    fn init(&mut self, size: usize, _file: &str) {
        (self.done, self.total) = (0, size as u64);
    }

    fn update(&mut self, size: usize) {
        self.done += size as u64;
        // Sending fails only once the watcher has given up.
        self.sender.send(Message::Progress { done: self.done, total: self.total }).ok();
    }

    fn finish(&mut self) {}
}

/// Runs `request` on a thread and gives up once it has been silent for `patience`, because
/// `hf-hub` has no time-out of its own.
fn watch<T: Send + 'static>(
    patience: Duration,
    request: impl FnOnce(Reporter<T>) -> Result<T, ApiError> + Send + 'static,
    on_progress: impl Fn(u64, u64),
) -> Result<T, ApiError> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let result = request(Reporter { sender: sender.clone(), done: 0, total: 0 });
        sender.send(Message::Finished(result)).ok();
    })?;
    let problem = loop {
        match receiver.recv_timeout(patience) {
            Ok(Message::Progress { done, total }) => on_progress(done, total),
            Ok(Message::Finished(result)) => return result,
            Err(RecvTimeoutError::Timeout) => break format!("no answer for {patience:?}"),
            Err(RecvTimeoutError::Disconnected) => break "a malformed answer".to_owned(),
        }
    };
    Err(io::Error::other(problem).into())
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

fn seconds(name: &str, default: u64) -> Duration {
    Duration::from_secs(variable(name).and_then(|value| value.parse().ok()).unwrap_or(default))
}
