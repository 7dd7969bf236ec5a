//! Compiled kernels on disk. Any failure here only costs a compilation.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use xxhash_rust::xxh3::xxh3_128;

/// What an entry starts with, ending in the format's version. A checksum and the payload follow.
const MAGIC: &[u8] = b"rushlight-cubin1";
/// What the names of entries, and of those being written, end with. Other files are left alone.
const SUFFIX: &str = ".kernel";
const DEFAULT_LIMIT_BYTES: u64 = 256 << 20;

pub(crate) struct DiskCache {
    folder: PathBuf,
    limit_bytes: u64,
}

impl DiskCache {
    /// The user's cache, if there is a place for one.
    pub fn of_user() -> Option<DiskCache> {
        let chosen = std::env::var_os("RUSHLIGHT_CACHE").filter(|value| !value.is_empty());
        let root = chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("rushlight")));
        Some(DiskCache { folder: root?.join("cuda"), limit_bytes: DEFAULT_LIMIT_BYTES })
    }

    fn path(&self, key: u128) -> PathBuf {
        self.folder.join(format!("{key:032x}{SUFFIX}"))
    }

    pub fn read(&self, key: u128) -> Option<Vec<u8>> {
        let path = self.path(key);
        let entry = fs::read(&path).ok()?;
        let (stored, payload) = entry.strip_prefix(MAGIC)?.split_first_chunk()?;
        // The time of modification stands for that of the last use.
        let touch = |file: File| file.set_modified(SystemTime::now());
        let _ = File::options().write(true).open(&path).and_then(touch);
        (*stored == checksum(key, payload)).then(|| payload.to_vec())
    }

    pub fn write(&self, key: u128, payload: &[u8]) {
        let write = || -> io::Result<()> {
            fs::create_dir_all(&self.folder)?;
            let mut file = tempfile::Builder::new().suffix(SUFFIX).tempfile_in(&self.folder)?;
            file.write_all(&[MAGIC, &checksum(key, payload), payload].concat())?;
            file.persist(self.path(key))?;
            Ok(())
        };
        if let Err(error) = write() {
            log::debug!("could not cache a kernel in {}: {error}", self.folder.display());
        }
    }

    /// Removes the entries that were used longest ago until the rest fit the limit.
    pub fn prune(&self) {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let mut entries: Vec<_> = files
            .filter(|file| file.file_name().to_string_lossy().ends_with(SUFFIX))
            .filter_map(|file| {
                let metadata = file.metadata().ok()?;
                Some((metadata.modified().ok()?, metadata.len(), file.path()))
            })
            .collect();
        entries.sort();
        let mut total = 0;
        for (_, bytes, path) in entries.iter().rev() {
            total += bytes;
            if total > self.limit_bytes {
                let _ = fs::remove_file(path);
            }
        }
    }
}

fn checksum(key: u128, payload: &[u8]) -> [u8; 16] {
    (xxh3_128(payload) ^ key).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_damaged_entry_is_a_miss_and_can_be_replaced() {
        let root = tempfile::tempdir().unwrap();
        let cache = DiskCache { folder: root.path().join("new"), limit_bytes: 1000 };
        assert_eq!(cache.read(1), None);
        cache.write(1, b"code");
        let whole = fs::read(cache.path(1)).unwrap();
        for position in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[position] ^= 1;
            for damaged in [&flipped, &whole[..position]] {
                fs::write(cache.path(1), damaged).unwrap();
                assert_eq!(cache.read(1), None);
            }
        }
        cache.write(1, b"code");
        assert_eq!(cache.read(1).unwrap(), b"code");
        fs::copy(cache.path(1), cache.path(2)).unwrap();
        assert_eq!(cache.read(2), None);
    }

    #[test]
    fn a_folder_that_cannot_be_made_is_harmless() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cache = DiskCache { folder: file.path().join("under-a-file"), limit_bytes: 1000 };
        cache.write(1, b"code");
        cache.prune();
        assert_eq!(cache.read(1), None);
    }

    #[test]
    fn pruning_keeps_the_last_used_entries_and_other_files() {
        let root = tempfile::tempdir().unwrap();
        let cache = DiskCache { folder: root.path().into(), limit_bytes: 300 };
        fs::write(root.path().join("notes"), [0; 1000]).unwrap();
        for key in 0..4 {
            cache.write(key, &[7; 100]);
            let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000 + key as u64);
            File::options().write(true).open(cache.path(key)).unwrap().set_modified(time).unwrap();
        }
        assert!(cache.read(0).is_some());
        cache.prune();
        assert_eq!([0, 1, 2, 3].map(|key| cache.path(key).exists()), [true, false, false, true]);
        assert!(root.path().join("notes").exists());
    }
}
