//! The checkpoint format: a safetensors file whose header describes the run and checks the values.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::nn::{StateDict, StateFile, invalid};
use crate::{Error, ErrorKind, Result};

const FORMAT: u64 = 1;
const FORMAT_KEY: &str = "rushlight.format";
const MANIFEST_KEY: &str = "rushlight.manifest";
const CHECKSUM_KEY: &str = "rushlight.manifest_crc32";

/// All of a checkpoint but its tensors.
#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub step: usize,
    pub position: Value,
    pub random: Random,
    pub run: Run,
    /// The choices among kernels that each back end made by timing them, by its name.
    pub tuning: BTreeMap<String, Value>,
    pub checksums: BTreeMap<String, u32>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Random {
    pub seed: u64,
    pub stream: u64,
    pub counter: u64,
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

pub(super) fn write(path: &Path, mut manifest: Manifest, state: &StateDict) -> Result<()> {
    manifest.checksums = state.checksums();
    let unwritable = |error| invalid(format!("cannot write {}: {error}", path.display()));
    let text = serde_json::to_string(&manifest).map_err(unwritable)?;
    // JSON can be nested too deeply to be read again, and older checkpoints go once this is written.
    serde_json::from_str::<Manifest>(&text).map_err(unwritable)?;
    let notes = HashMap::from([
        (FORMAT_KEY.to_owned(), FORMAT.to_string()),
        (CHECKSUM_KEY.to_owned(), crc32fast::hash(text.as_bytes()).to_string()),
        (MANIFEST_KEY.to_owned(), text),
    ]);
    state.save_with_notes(path, notes)
}

/// Reads and checks a whole checkpoint. Damage, and nothing else, is an error of kind `Invalid`.
pub(super) fn read(path: &Path) -> Result<(Manifest, StateDict)> {
    let file = StateFile::open(path)?;
    let manifest = parse(&file, path)?;
    let state = file.read()?;
    let (expected, found) = (&manifest.checksums, state.checksums());
    match expected.keys().chain(found.keys()).find(|&name| expected.get(name) != found.get(name)) {
        Some(name) => Err(damaged(path, &format!("`{name}` does not match its checksum"))),
        None => Ok((manifest, state)),
    }
}

/// As [`read`], but leaves the tensors unread.
pub(super) fn read_header(path: &Path) -> Result<Manifest> {
    parse(&StateFile::open(path)?, path)
}

fn damaged(path: &Path, cause: &str) -> Error {
    invalid(format!("{} is damaged: {cause}", path.display()))
}

fn parse(file: &StateFile, path: &Path) -> Result<Manifest> {
    let number = |key| file.note(key).and_then(|text| text.parse::<u64>().ok());
    match number(FORMAT_KEY) {
        Some(FORMAT) => {}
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
    if number(CHECKSUM_KEY) != Some(crc32fast::hash(text.as_bytes()).into()) {
        return Err(damaged(path, "its manifest does not match its checksum"));
    }
    serde_json::from_str(text)
        .map_err(|error| damaged(path, &format!("its manifest is invalid ({error})")))
}
