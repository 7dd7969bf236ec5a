//! The checkpoint format: a safetensors file whose header describes the run and checks the values.
//!
//! Format 2 adds [`Shares`]. A checkpoint without those is still written in format 1.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::invalid;
use crate::nn::{self, StateDict, StateFile};
use crate::{Error, ErrorKind, Result};

const FORMAT: u64 = 2;
const FORMAT_KEY: &str = "rushlight.format";
const MANIFEST_KEY: &str = "rushlight.manifest";
const CHECKSUM_KEY: &str = "rushlight.manifest_crc32";

/// All of a checkpoint but its tensors.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub step: usize,
    pub position: Value,
    pub random: Random,
    pub run: Run,
    /// Always empty, since no choice among kernels changes a bit. Format 1 requires the field.
    pub tuning: BTreeMap<String, Value>,
    pub checksums: BTreeMap<String, u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shares: Option<Shares>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Random {
    pub seed: u64,
    pub stream: u64,
    pub counter: u64,
}

/// What a checkpoint says of its shares.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Shares {
    /// Tells the folders of one step apart.
    pub number: usize,
    /// That of each rank's manifest.
    pub checksums: Vec<u32>,
    pub shapes: BTreeMap<String, Vec<usize>>,
}

/// What is compared between the run that saved and the run that resumes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Run {
    pub settings: Value,
    pub fingerprint: Value,
    pub schedule: Value,
    pub schedule_steps: Option<usize>,
    pub conditions: Value,
    pub device: String,
}

/// Returns the manifest's checksum.
pub(super) fn write(path: &Path, mut manifest: Manifest, state: &StateDict) -> Result<u32> {
    manifest.checksums = state.checksums()?;
    let unwritable = |error| invalid(format!("cannot write {}: {error}", path.display()));
    let text = serde_json::to_string(&manifest).map_err(unwritable)?;
    // JSON can be nested too deeply to be read again, and older checkpoints go once this is written.
    serde_json::from_str::<Manifest>(&text).map_err(unwritable)?;
    let checksum = crc32fast::hash(text.as_bytes());
    let notes = HashMap::from([
        (FORMAT_KEY.to_owned(), if manifest.shares.is_some() { FORMAT } else { 1 }.to_string()),
        (CHECKSUM_KEY.to_owned(), checksum.to_string()),
        (MANIFEST_KEY.to_owned(), text),
    ]);
    state.save_with_notes(path, notes).map(|()| checksum)
}

/// An open checkpoint, or one rank's share of it. Damage, and nothing else, is an error of kind `Invalid`.
pub(super) struct Opened {
    pub file: StateFile,
    pub manifest: Manifest,
    /// That of the manifest, which covers the values through theirs.
    pub checksum: u32,
}

impl Opened {
    pub fn open(path: &Path) -> Result<Opened> {
        let file = StateFile::open(path)?;
        let (manifest, checksum) = parse(&file, path)?;
        Ok(Opened { file, manifest, checksum })
    }

    /// Those that it holds, or should.
    pub fn names(&self) -> BTreeSet<String> {
        self.file.names().into_iter().chain(self.manifest.checksums.keys().cloned()).collect()
    }

    pub fn checked(&mut self, name: &str) -> Result<nn::Value> {
        if self.file.numel(name).is_some() {
            let value = self.file.value(name)?;
            if self.manifest.checksums.get(name) == Some(&value.checksum()?) {
                return Ok(value);
            }
        }
        Err(damaged(&self.file.path, &format!("`{name}` does not match its checksum")))
    }
}

pub(super) fn damaged(path: &Path, cause: &str) -> Error {
    invalid(format!("{} is damaged: {cause}", path.display()))
}

fn parse(file: &StateFile, path: &Path) -> Result<(Manifest, u32)> {
    let number = |key| file.note(key).and_then(|text| text.parse::<u64>().ok());
    match number(FORMAT_KEY) {
        Some(1..=FORMAT) => {}
        Some(newer) if newer > FORMAT => {
            let message = format!(
                "{} has checkpoint format {newer}, and this version of Rushlight reads up to \
                 format {FORMAT}: upgrade Rushlight, or remove the file if no newer version wrote it",
                path.display()
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        _ => return Err(damaged(path, "it has no checkpoint format")),
    }
    let text = file.note(MANIFEST_KEY).unwrap_or_default();
    let checksum = crc32fast::hash(text.as_bytes());
    if number(CHECKSUM_KEY) != Some(checksum.into()) {
        return Err(damaged(path, "its manifest does not match its checksum"));
    }
    serde_json::from_str(text)
        .map(|manifest| (manifest, checksum))
        .map_err(|error| damaged(path, &format!("its manifest is invalid ({error})")))
}
