//! Replaces a folder, so that it is never seen half old and half new.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use rushlight::Result;
use rushlight_models::ModelCard;
use walkdir::WalkDir;

use crate::errors::cannot;

/// Lets `save` create a folder inside `staging`, and moves it to `target`. What the target's owner
/// has added is kept. A target that lacks no file and has the same weights stays as it is.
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

/// The same for a model or an adapter, which gets the `card` unless its owner has written or edited one.
pub(super) fn result(
    target: &Path,
    staging: &Path,
    card: Option<&ModelCard>,
    save: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let old = target.join(ModelCard::FILE);
    let is_free = old.symlink_metadata().is_err()
        || fs::read_to_string(old).is_ok_and(|it| ModelCard::is_untouched(&it));
    folder(target, staging, |new| {
        save(new)?;
        if is_free && let Some(card) = card {
            let path = new.join(ModelCard::FILE);
            fs::write(&path, card.to_markdown()).map_err(|error| cannot("write", &path, error))?;
        }
        Ok(())
    })
}

fn move_over(new: &Path, target: &Path, old: &Path) -> io::Result<()> {
    if target.symlink_metadata().is_err() {
        return fs::rename(new, target);
    }
    if is_current(target, new).unwrap_or(false) {
        return Ok(());
    }
    if target.is_dir() {
        link_additions(target, new)?;
    }
    if exchange(new, target).is_ok() {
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

fn is_current(folder: &Path, new: &Path) -> io::Result<bool> {
    for entry in fs::read_dir(new)? {
        let entry = entry?;
        let (new, old) = (entry.path(), folder.join(entry.file_name()));
        let is_weights = new.extension().is_some_and(|end| end == "safetensors");
        let is_missing = !old.exists() && !old.ends_with(ModelCard::FILE);
        if is_missing || (is_weights && !have_same_bytes(&new, &old)?) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Gives `new` what only `old` has. Linking, not moving, loses nothing if the process is killed.
fn link_additions(old: &Path, new: &Path) -> io::Result<()> {
    for entry in WalkDir::new(old).min_depth(1) {
        let entry = entry?;
        let path = new.join(entry.path().strip_prefix(old).expect("the walk stays in the folder"));
        if entry.file_type().is_dir() {
            fs::create_dir_all(path)?;
        } else if !path.exists() && fs::hard_link(entry.path(), &path).is_err() {
            fs::copy(entry.path(), path)?;
        }
    }
    Ok(())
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
    fn the_target_changes_only_for_whole_new_weights_and_keeps_additions() {
        let root = tempfile::tempdir().unwrap();
        let [target, staging] = ["model", "staging"].map(|name| root.path().join(name));
        let replace = |text: &str, outcome: Result<()>| {
            let result = folder(&target, &staging, |new| {
                fs::create_dir_all(new)
                    .and_then(|()| fs::write(new.join("a.safetensors"), text))
                    .unwrap();
                outcome
            });
            assert!(!staging.exists());
            (
                result.is_ok(),
                fs::read_to_string(target.join("a.safetensors")).unwrap(),
                target.join("notes/mine").exists(),
            )
        };
        assert_eq!(replace("one", Ok(())), (true, "one".into(), false));
        fs::create_dir(target.join("notes")).unwrap();
        fs::write(target.join("notes/mine"), "").unwrap();
        assert_eq!(replace("two", Err(invalid("the disk is full"))), (false, "one".into(), true));
        assert_eq!(replace("one", Ok(())), (true, "one".into(), true));
        assert_eq!(replace("one more", Ok(())), (true, "one more".into(), true));
    }
}
