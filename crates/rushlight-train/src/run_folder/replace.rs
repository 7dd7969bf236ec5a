//! Replaces a folder, so that it is never seen half old and half new.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use rushlight::Result;

use crate::errors::cannot;

/// Lets `save` create a folder inside `staging`, and moves it to `target`. A target that already has
/// the same files stays as it is, with whatever its owner has added.
pub(super) fn folder(
    target: &Path,
    staging: &Path,
    save: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let clear = || match fs::remove_dir_all(staging) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(cannot("remove", staging, error))
        }
        _ => Ok(()),
    };
    clear()?;
    let (new, old) = (staging.join("new"), staging.join("old"));
    let replaced = save(&new).and_then(|()| {
        move_over(&new, target, &old).map_err(|error| cannot("write", target, error))
    });
    replaced.and(clear())
}

fn move_over(new: &Path, target: &Path, old: &Path) -> io::Result<()> {
    if target.symlink_metadata().is_err() {
        return fs::rename(new, target);
    }
    if has_files_of(target, new).unwrap_or(false) || exchange(new, target).is_ok() {
        return Ok(());
    }
    fs::rename(target, old)?;
    fs::rename(new, target).inspect_err(|_| drop(fs::rename(old, target)))
}

#[cfg(any(target_os = "linux", target_os = "macos"))]
fn exchange(one: &Path, other: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    Ok(renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE)?)
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
fn exchange(_: &Path, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

fn has_files_of(folder: &Path, other: &Path) -> io::Result<bool> {
    for entry in fs::read_dir(other)? {
        let entry = entry?;
        if !have_same_bytes(&entry.path(), &folder.join(entry.file_name()))? {
            return Ok(false);
        }
    }
    Ok(true)
}

fn have_same_bytes(one: &Path, other: &Path) -> io::Result<bool> {
    let open = |path| File::open(path).map(|file| BufReader::with_capacity(1 << 20, file));
    let (mut one, mut other) = (open(one)?, open(other)?);
    loop {
        let (left, right) = (one.fill_buf()?, other.fill_buf()?);
        let count = left.len().min(right.len());
        if count == 0 || left[..count] != right[..count] {
            return Ok(left.is_empty() && right.is_empty());
        }
        one.consume(count);
        other.consume(count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::errors::invalid;

    #[test]
    fn the_target_changes_only_for_a_whole_folder_that_differs() {
        let root = tempfile::tempdir().unwrap();
        let [target, staging] = ["model", "staging"].map(|name| root.path().join(name));
        let replace = |text: &str, outcome: Result<()>| {
            let result = folder(&target, &staging, |new| {
                fs::create_dir_all(new)
                    .and_then(|()| fs::write(new.join("weights"), text))
                    .unwrap();
                outcome
            });
            assert!(!staging.exists());
            (
                result.is_ok(),
                fs::read_to_string(target.join("weights")).unwrap(),
                target.join("notes").exists(),
            )
        };
        assert_eq!(replace("one", Ok(())), (true, "one".into(), false));
        fs::write(target.join("notes"), "").unwrap();
        assert_eq!(replace("two", Err(invalid("the disk is full"))), (false, "one".into(), true));
        assert_eq!(replace("one", Ok(())), (true, "one".into(), true));
        assert_eq!(replace("one more", Ok(())), (true, "one more".into(), false));
    }
}
