//! Brings one file into the cache, as the hub's Python client lays it out: the bytes under their
//! ETag, and a link to them in the revision's folder.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::thread;
use std::time::Duration;

use ring::digest::{Context, SHA256};

use super::client::{Client, RemoteFile, broken};
use super::{Download, HubRepo};

const CHUNK_BYTES: usize = 1 << 18;
/// A download is given up after this many tries in a row that bring nothing new.
const MOST_FRUITLESS_TRIES: u64 = 3;

impl HubRepo {
    pub(super) fn download(
        &self,
        client: &Client,
        revision: &str,
        file: &str,
        on_download: &mut dyn FnMut(Download<'_>),
    ) -> Result<(), String> {
        let remote = client.describe(revision, file)?;
        let unwritable = |error| self.unwritable(error);
        let beside = self.snapshot.join(file).with_file_name("");
        for folder in [&self.blobs, &self.locks, &beside] {
            fs::create_dir_all(folder).map_err(unwritable)?;
        }
        let lock =
            File::create(self.locks.join(format!("{}.lock", remote.etag))).map_err(unwritable)?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            log::warn!("waiting for another process that is downloading {file}");
            lock.lock().map_err(unwritable)?;
        }
        let (blob, path) = (self.blobs.join(&remote.etag), self.snapshot.join(file));
        if path.exists() {
            return Ok(());
        }
        if !blob.exists() {
            let partial = blob.with_added_extension("incomplete");
            self.transfer(client, &remote, &partial, &mut |done| {
                on_download(Download { file, done, total: remote.size })
            })?;
            if !has_checksum(&partial, &remote.etag).map_err(unwritable)? {
                fs::remove_file(&partial).map_err(unwritable)?;
                return Err("it arrived damaged; run again".into());
            }
            fs::rename(partial, &blob).map_err(unwritable)?;
        }
        // A link whose blob was deleted may be in the way.
        fs::remove_file(&path).ok();
        let target = Path::new(&"../".repeat(2 + file.matches('/').count())).join("blobs");
        link(&target.join(&remote.etag), &path)
            .or_else(|_| fs::rename(blob, &path))
            .map_err(unwritable)?;
        self.cached.create_ref(revision).map_err(unwritable)
    }

    /// Completes `partial`, which may hold the start of the file from an earlier run.
    fn transfer(
        &self,
        client: &Client,
        remote: &RemoteFile,
        partial: &Path,
        report: &mut dyn FnMut(u64),
    ) -> Result<(), String> {
        let (mut furthest, mut fruitless) = (length(partial), 0);
        loop {
            let outcome = self.try_transfer(client, remote, partial, report);
            let Err(problem) = outcome.map_err(|error| self.unwritable(error))? else {
                return Ok(());
            };
            let done = length(partial);
            fruitless = if done > furthest { 0 } else { fruitless + 1 };
            furthest = furthest.max(done);
            if fruitless == MOST_FRUITLESS_TRIES {
                return Err(problem);
            }
            log::warn!("the download of {} stopped after {done} bytes; trying again", remote.name);
            thread::sleep(Duration::from_secs(fruitless));
        }
    }

    /// The outer error is the disk's, and the inner one the network's.
    fn try_transfer(
        &self,
        client: &Client,
        remote: &RemoteFile,
        partial: &Path,
        report: &mut dyn FnMut(u64),
    ) -> io::Result<Result<(), String>> {
        let present = length(partial);
        let offset = if present < remote.size { present } else { 0 };
        let (mut body, mut done) = match client.read(remote, offset) {
            Ok(started) => started,
            Err(problem) => return Ok(Err(problem)),
        };
        let mut output = if done > 0 {
            File::options().append(true).open(partial)
        } else {
            File::create(partial)
        }?;
        let mut chunk = vec![0; CHUNK_BYTES];
        loop {
            report(done);
            if done == remote.size {
                return output.sync_all().map(Ok);
            }
            let count = match body.read(&mut chunk) {
                Ok(0) => return Ok(Err(broken(io::ErrorKind::UnexpectedEof.into()))),
                Ok(count) => count,
                Err(cause) => return Ok(Err(broken(cause))),
            };
            output.write_all(&chunk[..count])?;
            done += count as u64;
        }
    }

    fn unwritable(&self, cause: io::Error) -> String {
        let folder = self.blobs.with_file_name("");
        format!("{} cannot be written ({cause}); make room, or set HF_HOME", folder.display())
    }
}

fn length(path: &Path) -> u64 {
    path.metadata().map_or(0, |metadata| metadata.len())
}

/// Whether the file matches its ETag, where that is a SHA-256.
fn has_checksum(path: &Path, etag: &str) -> io::Result<bool> {
    if etag.len() != 2 * SHA256.output_len() {
        return Ok(true);
    }
    let mut file = File::open(path)?;
    let mut chunk = vec![0; CHUNK_BYTES];
    let mut digest = Context::new(&SHA256);
    while let count @ 1.. = file.read(&mut chunk)? {
        digest.update(&chunk[..count]);
    }
    let found: String = digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(found.eq_ignore_ascii_case(etag))
}

#[cfg(unix)]
fn link(target: &Path, path: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, path)
}

/// Links take a privilege on Windows.
#[cfg(not(unix))]
fn link(_: &Path, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
