//! What a checkpoint says of its run, which can be read before there is a model to load it into.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::folder::Folder;
use super::manifest::{Opened, Run};
use crate::{ErrorKind, Result};

/// What was recorded with a checkpoint, without its tensors.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Saved {
    /// The checkpoint's file.
    pub path: PathBuf,
    /// As given to [`Checkpoints::settings`](super::Checkpoints::settings).
    pub settings: Value,
    /// As given to [`Checkpoints::fingerprint`](super::Checkpoints::fingerprint).
    pub fingerprint: Value,
    /// As given to [`Checkpoints::conditions`](super::Checkpoints::conditions).
    pub conditions: Value,
    /// The back end and the name of the device, such as `cuda: NVIDIA H100`.
    pub device: String,
}

impl Saved {
    /// That of the newest checkpoint in `folder` whose header is whole, if there is one. Nothing in
    /// the folder changes. A newer format is an error.
    pub fn newest(folder: impl AsRef<Path>) -> Result<Option<Saved>> {
        let Some(folder) = Folder::existing(folder.as_ref()) else { return Ok(None) };
        for step in folder.steps()? {
            let path = folder.file(step);
            match Opened::open(&path) {
                Ok(Opened { manifest, .. }) if manifest.step == step => {
                    return Ok(Some(Self::of(path, manifest.run)));
                }
                Err(error) if error.kind() != ErrorKind::Invalid => return Err(error),
                // A resume reports the damage.
                _ => {}
            }
        }
        Ok(None)
    }

    /// The checkpoints in `folder`, whole or not, newest first.
    pub fn files(folder: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let Some(folder) = Folder::existing(folder.as_ref()) else { return Ok(Vec::new()) };
        Ok(folder.steps()?.into_iter().map(|step| folder.file(step)).collect())
    }

    pub(super) fn of(path: PathBuf, run: Run) -> Saved {
        let Run { settings, fingerprint, conditions, device, .. } = run;
        Saved { path, settings, fingerprint, conditions, device }
    }
}
