//! What a run stores of itself, so that it can be taken up again.

use rushlight::checkpoint::Saved;
use rushlight::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::TrainSettings;
use crate::errors::invalid;

/// Version 1 named no version.
const VERSION: u64 = 2;

#[derive(Deserialize, Serialize)]
pub(super) struct Description {
    version: u64,
    is_version_1: bool,
}

impl Description {
    pub fn of(settings: &TrainSettings) -> Self {
        Self { version: VERSION, is_version_1: settings.reading.is_version_1 }
    }

    pub fn read(saved: &Saved) -> Result<Self> {
        let (stored, path) = (&saved.position["description"], saved.path.display());
        match stored["version"].as_u64() {
            None => Ok(Self { version: VERSION, is_version_1: true }),
            Some(newer) if newer > VERSION => Err(Error::new(
                ErrorKind::Unsupported,
                format!(
                    "{path} describes its run in version {newer}, and this version of Rushlight reads up to version {VERSION}: upgrade Rushlight"
                ),
            )),
            Some(_) => Self::deserialize(stored).map_err(|error| {
                invalid(format_args!("{path} was not saved by this trainer: {error}"))
            }),
        }
    }

    pub fn fill_in(&self, settings: &mut TrainSettings) {
        settings.reading.is_version_1 = self.is_version_1;
    }
}
