//! Keeps the tokens of large data between runs.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rushlight::Result;
use tempfile::{SpooledData, SpooledTempFile};

use super::store::{IN_MEMORY_BYTES, Store};
use crate::errors::cannot;

/// Less is tokenized again in a moment.
const CACHED_FROM_BYTES: u64 = 2 << 20;
/// What stays beside the newest entry.
const KEPT_BYTES: u64 = 16 << 30;
/// A file that is being written is not left alone for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

/// Writes a store.
pub(super) type Build<'a> = &'a mut dyn FnMut(&mut dyn Write) -> Result<()>;

/// The store that `key` stands for, from the cache or else from `build`.
pub(super) fn store(key: u128, data_bytes: u64, build: Build<'_>) -> Result<Store> {
    let chosen = std::env::var_os("RUSHLIGHT_CACHE").filter(|value| !value.is_empty());
    let root = chosen.map(PathBuf::from).or_else(|| Some(dirs::cache_dir()?.join("rushlight")));
    match root {
        Some(root) if data_bytes >= CACHED_FROM_BYTES => cached(&root.join("tokens"), key, build),
        _ => temporary(build),
    }
}

fn temporary(build: Build<'_>) -> Result<Store> {
    let mut file = SpooledTempFile::new(IN_MEMORY_BYTES);
    build(&mut file)?;
    let store = match file.into_inner() {
        SpooledData::InMemory(bytes) => Store::new(bytes.into_inner()),
        SpooledData::OnDisk(file) => Store::map(&file),
    };
    store.map_err(|error| cannot("read the tokens in", &std::env::temp_dir(), error))
}

fn cached(folder: &Path, key: u128, build: Build<'_>) -> Result<Store> {
    let [path, lock] = ["tokens", "lock"].map(|end| folder.join(format!("{key:032x}.{end}")));
    // Of the processes that want the same tokens at once, one makes them and the others wait.
    let lock = fs::create_dir_all(folder).and_then(|()| File::create(lock));
    let is_locked = lock.as_ref().is_ok_and(|lock| lock.lock().is_ok());
    match File::open(&path).and_then(|file| Store::open(&file)) {
        Ok(store) => {
            // The time of modification stands for that of the last use.
            let touch = |file: File| file.set_modified(SystemTime::now());
            File::options().write(true).open(&path).and_then(touch).ok();
            return Ok(store);
        }
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            log::warn!("{} is damaged, so the data is tokenized again", path.display());
        }
        Err(_) => {}
    }
    make_room(folder, KEPT_BYTES).ok();
    // On a shared disk, the lock may not hold between machines.
    let create = |path: &Path| File::options().read(true).write(true).create_new(true).open(path);
    let open = || tempfile::Builder::new().suffix(".partial").make_in(folder, create);
    let file = if is_locked { open().ok() } else { None };
    let Some(mut file) = file else {
        log::warn!(
            "cannot keep the tokens in {}; set RUSHLIGHT_CACHE to another folder",
            folder.display()
        );
        return temporary(build);
    };
    build(file.as_file_mut())?;
    let moved = file.persist(&path).map_err(|failed| failed.error);
    moved.and_then(|file| Store::map(&file)).map_err(|error| cannot("write", &path, error))
}

/// Removes what was abandoned, and the entries past `kept_bytes`, the least recently used first.
fn make_room(folder: &Path, mut kept_bytes: u64) -> io::Result<()> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(folder)? {
        let (path, metadata) = entry.and_then(|entry| Ok((entry.path(), entry.metadata()?)))?;
        let age = metadata.modified()?.elapsed().unwrap_or_default();
        match path.extension().and_then(|end| end.to_str()) {
            Some("tokens") => entries.push((age, metadata.len(), path)),
            Some("partial" | "lock") if age > ABANDONED_AFTER => fs::remove_file(path)?,
            _ => {}
        }
    }
    entries.sort();
    for (_, bytes, path) in entries {
        match kept_bytes.checked_sub(bytes) {
            Some(left) => kept_bytes = left,
            None => fs::remove_file(path)?,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::store::Writer;

    #[test]
    fn an_entry_is_built_once_and_again_when_it_is_damaged_or_dropped() {
        let folder = tempfile::tempdir().unwrap();
        let is_built = |key| {
            let mut is_built = false;
            let store = cached(folder.path(), key, &mut |out| {
                is_built = true;
                let mut writer = Writer::new(out).unwrap();
                for (tokens, value) in [(&[1, 2, 3][..], 7), (&[4], 8)] {
                    writer.add_tokens(tokens).and_then(|()| writer.end_row(value)).unwrap();
                }
                writer.finish().unwrap();
                Ok(())
            });
            let store = store.unwrap();
            assert!(store.tokens(1..4).eq([2, 3, 4]));
            assert_eq!([store.row(0), store.row(1)], [(0..3, 7), (3..4, 8)]);
            is_built
        };
        assert_eq!([1, 1, 2, 1].map(is_built), [true, false, true, false]);

        let path = folder.path().join(format!("{:032x}.tokens", 1));
        let whole = fs::read(&path).unwrap();
        let mut flipped = whole.clone();
        flipped[20] ^= 1;
        for damaged in [&flipped, &whole[..whole.len() - 1], &[]] {
            fs::write(&path, damaged).unwrap();
            assert_eq!([1, 1].map(is_built), [true, false]);
        }
        File::options()
            .write(true)
            .open(&path)
            .unwrap()
            .set_modified(SystemTime::UNIX_EPOCH)
            .unwrap();
        make_room(folder.path(), whole.len() as u64).unwrap();
        assert_eq!([2, 1].map(is_built), [false, true]);
    }
}
