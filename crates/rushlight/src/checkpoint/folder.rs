//! The names of the files in a checkpoint folder. Files with other names are never touched.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::manifest::Opened;
use crate::Result;
use crate::files::{PARTIAL_SUFFIX, io_error, sync_folder_of};

#[derive(Clone, Debug)]
pub(super) struct Folder(PathBuf);

fn file_name(step: usize) -> String {
    format!("step-{step:08}.safetensors")
}

fn step_of(name: &str) -> Option<usize> {
    let step = name.strip_prefix("step-")?.strip_suffix(".safetensors")?.parse().ok()?;
    (file_name(step) == name).then_some(step)
}

pub(super) fn shares_folder(step: usize, number: usize) -> String {
    format!("step-{step:08}.shares-{number}")
}

/// The step and the number of a folder of shares.
fn shares_of(name: &str) -> Option<(usize, usize)> {
    let (step, number) = name.strip_prefix("step-")?.split_once(".shares-")?;
    let (step, number) = (step.parse().ok()?, number.parse().ok()?);
    (shares_folder(step, number) == name).then_some((step, number))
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

    pub fn shares(&self, step: usize, number: usize) -> PathBuf {
        self.0.join(shares_folder(step, number))
    }

    /// Makes an empty folder for shares of `step`, and returns its number.
    pub fn create_shares(&self, step: usize) -> Result<usize> {
        self.remove_stray_shares()?;
        let number = (0..).find(|&it| !self.shares(step, it).exists()).expect("one is free");
        Folder::create(&self.shares(step, number)).map(|_| number)
    }

    /// Removes the shares that no checkpoint names. No rank may be writing any.
    pub fn remove_stray_shares(&self) -> Result<()> {
        let names = self.names()?;
        let shares = Vec::from_iter(names.iter().filter_map(|name| shares_of(name)));
        if shares.is_empty() {
            return Ok(());
        }
        // A checkpoint that was copied or renamed within the folder still needs its shares.
        let counts =
            |name: &&String| !name.ends_with(".damaged") && !name.ends_with(PARTIAL_SUFFIX);
        let files = names.iter().filter(counts).map(|name| self.0.join(name));
        let manifests = files.filter(|file| file.is_file()).filter_map(|it| Opened::open(&it).ok());
        let named = manifests.filter_map(|it| Some((it.manifest.step, it.manifest.shares?.number)));
        let named = Vec::from_iter(named);
        for (step, number) in shares.into_iter().filter(|shares| !named.contains(shares)) {
            let (file, path) = (self.file(step), self.shares(step, number));
            // One that cannot be read just now may well name them.
            if Opened::open(&file).is_ok() || file.try_exists().is_ok_and(|exists| !exists) {
                fs::remove_dir_all(&path).map_err(|error| io_error("remove", &path, &error))?;
            }
        }
        Ok(())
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
        self.steps()?.into_iter().skip(keep).try_for_each(|step| remove(&self.file(step)))?;
        self.remove_stray_shares()
    }

    /// Renames a damaged checkpoint, so that it never counts as one that is kept.
    pub fn set_aside(&self, step: usize) -> Result<()> {
        let mut paths = vec![self.file(step)];
        for name in self.names()? {
            if shares_of(&name).is_some_and(|(of_step, _)| of_step == step) {
                paths.push(self.0.join(name));
            }
        }
        for path in paths {
            let aside = path.with_added_extension("damaged");
            // A file would replace one that was set aside earlier, but a folder does not.
            let _ = fs::remove_dir_all(&aside);
            fs::rename(&path, aside).map_err(|error| io_error("rename", &path, &error))?;
        }
        Ok(())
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
