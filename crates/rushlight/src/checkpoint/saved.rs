//! What a checkpoint says of its run, which can be read before there is a model to load it into.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::folder::Folder;
use super::manifest::{self, Manifest};
use crate::{ErrorKind, Result};

/// What was recorded with a checkpoint, without its tensors.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Saved {
    /// The checkpoint's file.
    pub path: PathBuf,
    /// As given to [`Checkpoints::save`](super::Checkpoints::save).
    pub position: Value,
    /// As given to [`Checkpoints::settings`](super::Checkpoints::settings).
    pub settings: Value,
    /// As given to [`Checkpoints::fingerprint`](super::Checkpoints::fingerprint).
    pub fingerprint: Value,
    /// As given to [`Checkpoints::conditions`](super::Checkpoints::conditions).
    pub conditions: Value,
}

impl Saved {
    /// That of the newest checkpoint in `folder` whose header is whole, if there is one. Nothing in
    /// the folder changes. A newer format is an error.
    pub fn newest(folder: impl AsRef<Path>) -> Result<Option<Saved>> {
        let Some(folder) = Folder::existing(folder.as_ref()) else { return Ok(None) };
        for step in folder.steps()? {
            let path = folder.file(step);
            match manifest::read_header(&path) {
                Ok(manifest) if manifest.step == step => return Ok(Some(Self::of(path, manifest))),
                Err(error) if error.kind() != ErrorKind::Invalid => return Err(error),
                // A resume reports the damage.
                _ => {}
            }
        }
        Ok(None)
    }

    fn of(path: PathBuf, Manifest { position, run, .. }: Manifest) -> Saved {
        let (settings, fingerprint, conditions) = (run.settings, run.fingerprint, run.conditions);
        Saved { path, position, settings, fingerprint, conditions }
    }
}
