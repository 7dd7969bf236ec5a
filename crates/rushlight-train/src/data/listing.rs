//! The files behind a path, before any is read.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rushlight::Result;
use tempfile::TempDir;

use super::folder::files_under;
use super::packing;
use crate::errors::cannot;

/// A file, or some of those in a folder or an archive, by sorted path.
#[derive(Clone)]
pub(crate) struct Listing {
    pub path: PathBuf,
    pub is_folder: bool,
    pub entries: Vec<Entry>,
    /// Those that it was joined from, each of which is read as it would be alone.
    pub sources: Vec<Listing>,
}

#[derive(Clone)]
pub(crate) struct Entry {
    /// What the user calls it. That of an archive's file leads through the archive.
    pub path: PathBuf,
    /// Where its bytes are.
    pub stored: PathBuf,
    /// Its path from the listed folder on.
    pub within: PathBuf,
    archive: Option<Arc<Archive>>,
}

struct Archive {
    path: PathBuf,
    files: TempDir,
}

impl Listing {
    /// An archive is listed like a folder. One that lies in a folder is only if `opens_inner` says so.
    pub fn of(path: &Path, opens_inner: bool) -> Result<Self> {
        let metadata = path.metadata().map_err(|error| {
            cannot("read", path, format_args!("{error}; check the path of the data, or write hf:OWNER/NAME for a data set on the hub"))
        })?;
        let mut entries = Vec::new();
        if metadata.is_dir() {
            for file in files_under(path)? {
                let within = file.strip_prefix(path).unwrap_or(&file).to_owned();
                if opens_inner && packing::is_archive(&file) {
                    entries.extend(members(&file, &within.with_extension(""))?);
                } else {
                    entries.push(Entry { stored: file.clone(), path: file, within, archive: None });
                }
            }
        } else if metadata.is_file() && packing::is_archive(path) {
            entries = members(path, Path::new(""))?;
        } else {
            let within = path.file_name().unwrap_or_default().into();
            entries.push(Entry { path: path.into(), stored: path.into(), within, archive: None });
        }
        let is_folder = metadata.is_dir() || entries.len() != 1;
        Ok(Self { path: path.to_owned(), is_folder, entries, sources: Vec::new() })
    }

    pub fn with(&self, entries: Vec<Entry>) -> Self {
        Self { path: self.path.clone(), is_folder: self.is_folder, entries, sources: Vec::new() }
    }

    pub fn joined(mut sources: Vec<Listing>) -> Self {
        if sources.len() == 1 {
            return sources.remove(0);
        }
        let entries = sources.iter().flat_map(|source| source.entries.clone()).collect();
        Self {
            path: shown(sources.iter().map(|source| &source.path)),
            is_folder: true,
            entries,
            sources,
        }
    }

    pub fn retain(&mut self, keeps: &dyn Fn(&Entry) -> bool) {
        self.entries.retain(keeps);
        self.sources.iter_mut().for_each(|source| source.retain(keeps));
        self.sources.retain(|source| !source.entries.is_empty());
    }
}

/// The sources as one name for messages.
pub(crate) fn shown<'a>(names: impl IntoIterator<Item = &'a PathBuf>) -> PathBuf {
    Vec::from_iter(names.into_iter().map(|name| name.as_os_str())).join(" + ".as_ref()).into()
}

fn members(path: &Path, within: &Path) -> Result<Vec<Entry>> {
    let files = packing::extract(path).map_err(|error| cannot("unpack", path, error))?;
    let archive = Arc::new(Archive { path: path.to_owned(), files });
    let (root, stored) = (archive.files.path(), files_under(archive.files.path())?);
    // Packing a folder puts that folder around everything.
    let outer = stored.first().and_then(|file| file.strip_prefix(root).ok()?.iter().next());
    let outer = root.join(outer.unwrap_or_default());
    let is_wrapped = outer.is_dir() && stored.iter().all(|file| file.starts_with(&outer));
    let top = if is_wrapped { &outer } else { root };
    let entry = |stored: PathBuf| Entry {
        path: path.join(stored.strip_prefix(root).unwrap_or(&stored)),
        within: within.join(stored.strip_prefix(top).unwrap_or(&stored)),
        stored,
        archive: Some(archive.clone()),
    };
    Ok(stored.into_iter().map(entry).collect())
}

impl Entry {
    pub fn is_in_archive(&self) -> bool {
        self.archive.is_some()
    }

    /// The first folder on the way to it, which may name its class.
    pub fn folder(&self) -> Option<String> {
        Some(self.within.parent()?.iter().next()?.to_string_lossy().into_owned())
    }

    /// The same for every spelling of a file's path, and for every link to it.
    pub fn identity(&self) -> impl Eq + std::hash::Hash + use<> {
        let (file, member) = match &self.archive {
            Some(archive) => (&archive.path, self.path.strip_prefix(&archive.path).ok()),
            None => (&self.path, None),
        };
        #[cfg(unix)]
        let found = file.metadata().map(|metadata| {
            use std::os::unix::fs::MetadataExt;
            (metadata.dev(), metadata.ino())
        });
        #[cfg(not(unix))]
        let found = file.canonicalize();
        (found.map_err(|_| file.clone()), member.map(Path::to_owned))
    }
}
