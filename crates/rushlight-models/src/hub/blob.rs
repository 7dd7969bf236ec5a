//! Brings one file into the cache, as the hub's Python client lays it out: the bytes under their
//! ETag, and a link to them in the revision's folder.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use ring::digest::{Context, SHA256};

use super::client::{Client, RemoteFile, broken};
use super::{Download, HubRepo};

const CHUNK_BYTES: usize = 1 << 18;

impl HubRepo {
    pub(super) fn download(
        &self,
        client: &Client,
        revision: &str,
        file: &str,
    ) -> Result<(), String> {
        let remote = client.describe(revision, file)?;
        let unwritable = |error| self.unwritable(error);
        for folder in [&self.blobs, &self.locks, &self.snapshot] {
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
            self.transfer(client, &remote, file, &partial)?;
            if !has_checksum(&partial, &remote.etag).map_err(unwritable)? {
                fs::remove_file(&partial).map_err(unwritable)?;
                return Err("it arrived damaged; run again".into());
            }
            fs::rename(partial, &blob).map_err(unwritable)?;
        }
        // A link whose blob was deleted may be in the way.
        fs::remove_file(&path).ok();
        link(&remote.etag, &path).or_else(|_| fs::rename(blob, &path)).map_err(unwritable)?;
        self.cached.create_ref(revision).map_err(unwritable)
    }

    /// Completes `partial`, which may hold the start of the file from an earlier try.
    fn transfer(
        &self,
        client: &Client,
        remote: &RemoteFile,
        file: &str,
        partial: &Path,
    ) -> Result<(), String> {
        let unwritable = |error| self.unwritable(error);
        let present = partial.metadata().map_or(0, |metadata| metadata.len());
        let (mut body, mut done) =
            client.read(remote, if present < remote.size { present } else { 0 })?;
        let output = if done > 0 {
            File::options().append(true).open(partial)
        } else {
            File::create(partial)
        };
        let (mut output, mut chunk) = (output.map_err(unwritable)?, vec![0; CHUNK_BYTES]);
        loop {
            (self.on_download)(Download { file, done, total: remote.size });
            if done == remote.size {
                return output.sync_all().map_err(unwritable);
            }
            let count = body.read(&mut chunk).map_err(broken)?;
            if count == 0 {
                return Err(broken(io::ErrorKind::UnexpectedEof.into()));
            }
            output.write_all(&chunk[..count]).map_err(unwritable)?;
            done += count as u64;
        }
    }

    fn unwritable(&self, cause: io::Error) -> String {
        let folder = self.blobs.with_file_name("");
        format!("{} cannot be written ({cause}); make room, or set HF_HOME", folder.display())
    }
}

/// Whether the file matches its ETag, where that is a SHA-256.
fn has_checksum(path: &Path, etag: &str) -> io::Result<bool> {
    if etag.len() != 2 * SHA256.output_len() {
        return Ok(true);
    }
    let (mut file, mut chunk, mut digest) =
        (File::open(path)?, vec![0; CHUNK_BYTES], Context::new(&SHA256));
    while let count @ 1.. = file.read(&mut chunk)? {
        digest.update(&chunk[..count]);
    }
    let found: String = digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok(found.eq_ignore_ascii_case(etag))
}

#[cfg(unix)]
fn link(etag: &str, path: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(Path::new("../../blobs").join(etag), path)
}

/// Links take a privilege on Windows.
#[cfg(not(unix))]
fn link(_: &str, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
