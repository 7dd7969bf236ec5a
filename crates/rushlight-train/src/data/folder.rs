//! Finds the files under a folder.

use std::path::{Path, PathBuf};

use rushlight::Result;
use walkdir::WalkDir;

use crate::errors::{cannot, invalid};
use crate::run_folder::is_run_folder;

/// The visible files under `folder`, by sorted path, without those of runs.
pub(crate) fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    if is_run_folder(folder) {
        return Err(invalid(format_args!(
            "{} is a run's folder, whose files would be read as data; keep --data and --out apart",
            folder.display()
        )));
    }
    let (mut files, mut hidden, mut special) = (Vec::new(), Vec::new(), Vec::new());
    let entries = WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter();
    for entry in entries.filter_entry(|entry| {
        // With `--data . --out run`, a run would otherwise read its own tokenizer files on resuming.
        if entry.depth() > 0 && entry.file_type().is_dir() && is_run_folder(entry.path()) {
            return false;
        }
        let skip = entry.depth() > 0 && is_hidden(entry.path());
        if skip {
            hidden.push(entry.path().to_owned());
        }
        !skip
    }) {
        match entry {
            Ok(entry) if entry.file_type().is_file() => files.push(entry.into_path()),
            Ok(entry) if entry.file_type().is_dir() => {}
            // Reading a pipe or a device could wait for ever.
            Ok(entry) => special.push(entry.into_path()),
            // Editors leave hidden links to nowhere as locks.
            Err(error) if error.depth() > 0 && error.path().is_some_and(is_hidden) => {}
            Err(error) => {
                let problem = format_args!("{error}; mend or remove that entry");
                return Err(cannot("read", folder, problem));
            }
        }
    }
    warn_skipped("hidden", &hidden);
    warn_skipped("not a file", &special);
    Ok(files)
}

/// Also what Office keeps beside an open document, and what macOS adds to an archive.
fn is_hidden(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(b".") || name.starts_with(b"~$") || name == b"__MACOSX"
}

pub(crate) fn warn_skipped(reason: &str, paths: &[PathBuf]) {
    if let Some(paths) = first_and_count(paths) {
        log::warn!("skipped {paths} ({reason})");
    }
}

/// Such as `a.txt and 3 more`.
pub(crate) fn first_and_count(paths: &[PathBuf]) -> Option<String> {
    Some(match paths.split_first()? {
        (only, []) => only.display().to_string(),
        (first, rest) => format!("{} and {} more", first.display(), rest.len()),
    })
}
