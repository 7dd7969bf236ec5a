//! The names of the files in a checkpoint folder. Files with other names are never touched.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::nn::{PARTIAL_SUFFIX, io_error, sync_folder_of};

#[derive(Clone, Debug)]
pub(super) struct Folder(PathBuf);

fn file_name(step: usize) -> String {
    format!("step-{step:08}.safetensors")
}

fn step_of(name: &str) -> Option<usize> {
    let step = name.strip_prefix("step-")?.strip_suffix(".safetensors")?.parse().ok()?;
    (file_name(step) == name).then_some(step)
}

impl Folder {
    pub fn create(path: &Path) -> Result<Folder> {
        let create = || {
            // The writer's thread must not depend on the working directory.
            let path = std::path::absolute(path)?;
            if !path.is_dir() {
                fs::create_dir_all(&path)?;
                sync_folder_of(&path)?;
            }
            Ok(Folder(path))
        };
        create().map_err(|error| io_error("create the folder", path, &error))
    }

    pub fn existing(path: &Path) -> Option<Folder> {
        path.is_dir().then(|| Folder(path.to_owned()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn file(&self, step: usize) -> PathBuf {
        self.0.join(file_name(step))
    }

    /// The steps that have a checkpoint, newest first.
    pub fn steps(&self) -> Result<Vec<usize>> {
        let mut steps: Vec<usize> = self.names()?.iter().filter_map(|name| step_of(name)).collect();
        steps.sort_unstable_by(|a, b| b.cmp(a));
        Ok(steps)
    }

    /// Removes what a killed process was writing.
    pub fn remove_partial_files(&self) -> Result<()> {
        let names = self.names()?;
        let mut partial = names
            .iter()
            .filter(|name| name.strip_suffix(PARTIAL_SUFFIX).and_then(step_of).is_some());
        partial.try_for_each(|name| remove(&self.0.join(name)))
    }

    /// Removes all checkpoints but the newest `keep`.
    pub fn prune(&self, keep: usize) -> Result<()> {
        self.steps()?.into_iter().skip(keep).try_for_each(|step| remove(&self.file(step)))
    }

    /// Renames a damaged checkpoint, so that it never counts as one that is kept.
    pub fn set_aside(&self, step: usize) -> Result<()> {
        let path = self.file(step);
        fs::rename(&path, path.with_added_extension("damaged"))
            .map_err(|error| io_error("rename", &path, &error))
    }

    fn names(&self) -> Result<Vec<String>> {
        let list = || -> std::io::Result<Vec<String>> {
            let names = fs::read_dir(&self.0)?.map(|entry| Ok(entry?.file_name()));
            names.filter_map(|name| name.map(|name| name.into_string().ok()).transpose()).collect()
        };
        list().map_err(|error| io_error("list", &self.0, &error))
    }
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(io_error("remove", path, &error)),
        _ => Ok(()),
    }
}
