//! Parts a run's data into what is trained on and what is held out for validation.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use rushlight::{Device, Result};
use rushlight_models::Room;
use serde_json::Value;

use super::reader::{Data, Reader, Role};
use super::windows::Windows;
use super::{Batch, Content, Examples, PassRows, groups};
use crate::data::Sets;
use crate::errors::invalid;
use crate::{Event, TrainSettings, Validation};

const DEFAULT_SHARE: f64 = 0.05;
const DEFAULT_MOST_TOKENS: usize = 1 << 16;
const DEFAULT_MOST_ROWS: usize = 1000;

type Parts = (Box<dyn Examples>, Option<Box<dyn Examples>>);

/// A run's data.
pub(crate) struct Split {
    pub training: Box<dyn Examples>,
    pub validation: Option<Box<dyn Examples>>,
    pub is_chats: bool,
}

impl Split {
    pub fn read(
        reader: &mut Reader<'_>,
        settings: &TrainSettings,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        Unsplit::read(reader, settings, on_event)?.split(reader, settings)
    }
}

/// A run's data as its files hold it.
pub(crate) struct Unsplit {
    pub data: Data,
    validation: Option<Data>,
}

impl Unsplit {
    pub fn read(
        reader: &mut Reader<'_>,
        settings: &TrainSettings,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        let all = reader.list(&settings.data)?;
        let given = match &settings.validation {
            Validation::Data(path) => Some(reader.list(path)?),
            _ => None,
        };
        let (training, validation) = if reader.is_version_1() {
            (all, given)
        } else {
            let mut sets = Sets::of(&all, reader.is_classifier());
            sets.require_training()?;
            let is_given = given.is_some();
            if let Some(given) = given {
                sets.validate_on(Sets::of(&given, reader.is_classifier()));
            } else if !matches!(settings.validation, Validation::Auto) {
                sets.validate_on_none();
            }
            if sets.training.entries.len() < all.entries.len() {
                on_event(Event::Remark {
                    path: &all.path,
                    remark: &sets.describe("validation on"),
                });
            }
            let has_validation = is_given || !sets.validation.entries.is_empty();
            (sets.training, has_validation.then_some(sets.validation))
        };
        let data = reader.read(&training, Role::Training, on_event)?;
        let validation = validation.map(|files| reader.read(&files, Role::Evaluation, on_event));
        Ok(Self { data, validation: validation.transpose()? })
    }

    pub fn split(self, reader: &Reader<'_>, settings: &TrainSettings) -> Result<Split> {
        let Self { data, validation } = self;
        let (is_chats, path) = (matches!(data, Data::Chats(_)), &settings.data);
        let (training, validation) = match (validation, &settings.validation) {
            (Some(validation), _) if reader.is_version_1() => {
                (data.whole(), Some(validation.whole()))
            }
            (Some(validation), _) => (without(data, &validation, path), Some(validation.whole())),
            (None, Validation::Fraction(fraction)) => {
                hold_out(data, Some(*fraction), reader, path)?
            }
            (None, _) => hold_out(data, None, reader, path)?,
        };
        Ok(Split { training, validation, is_chats })
    }
}

/// The rows to train on, and those to evaluate on. Text gives up its end. A table is often sorted,
/// so it gives up scattered rows. Version 1 did not keep equal inputs together.
fn hold_out(data: Data, fraction: Option<f64>, reader: &Reader<'_>, path: &Path) -> Result<Parts> {
    let wanted = held_out(&data, fraction, path)?;
    let parts = match data {
        _ if wanted == 0 => return Ok((data.whole(), None)),
        Data::Text(windows) => {
            let tokens = windows.scored() + 1;
            let stretches = if reader.is_version_1() {
                Vec::from_iter(std::iter::once(tokens - wanted..tokens))
            } else {
                groups::stretches(&windows.documents(), wanted)
            };
            let validation = windows.only(&stretches).map(|windows| Box::new(windows) as _);
            let training = if validation.is_some() { windows.without(&stretches) } else { windows };
            (Box::new(training) as _, validation)
        }
        Data::Chats(all) | Data::Labelled(all) => {
            let validation = if reader.is_version_1() {
                groups::rows(&*all, &Vec::from_iter(0..all.count() as u64), wanted)
            } else {
                rows_to_hold_out(&*all, wanted)
            };
            if validation.is_empty() {
                (all, None)
            } else {
                let training =
                    (0..all.count()).filter(|row| validation.binary_search(row).is_err());
                let (training, all) = (training.collect(), Arc::<dyn Examples>::from(all));
                let [training, validation] =
                    [training, validation].map(|rows| Box::new(Subset { all: all.clone(), rows }));
                (training as _, Some(validation as _))
            }
        }
    };
    if parts.1.is_none() {
        log::warn!(
            "{} has too few different inputs to spare any, so the run has no validation",
            path.display()
        );
    }
    Ok(parts)
}

/// Chats that start alike stay together, unless too many do, as when all open with a greeting.
fn rows_to_hold_out(all: &dyn Examples, wanted: usize) -> Vec<usize> {
    let with_answers = has_one_input(all);
    let ends = (0..all.count()).map(|row| all.inputs(row, with_answers));
    let (first, last): (Vec<_>, Vec<_>) = ends.map(|it| (it[0], it[it.len() - 1])).unzip();
    let rows = groups::rows(all, &first, wanted);
    if rows.len() * 2 >= wanted { rows } else { groups::rows(all, &last, wanted) }
}

/// Where every chat has the same prompts, only their answers tell them apart.
fn has_one_input(rows: &dyn Examples) -> bool {
    let first = rows.inputs(0, false);
    (1..rows.count()).all(|row| rows.inputs(row, false) == first)
}

/// The rows of `all` that are neither one of `other`, nor the start of one, nor one carried on.
fn rows_apart_from(all: &dyn Examples, other: &dyn Examples) -> Vec<usize> {
    let with_answers = has_one_input(all);
    let (mut starts, mut wholes) = (HashSet::new(), HashSet::new());
    for inputs in (0..other.count()).map(|row| other.inputs(row, with_answers)) {
        wholes.extend(inputs.last().copied());
        starts.extend(inputs);
    }
    let is_apart = |&row: &usize| {
        let inputs = all.inputs(row, with_answers);
        !starts.contains(&inputs[inputs.len() - 1]) && !inputs.iter().any(|it| wholes.contains(it))
    };
    (0..all.count()).filter(is_apart).collect()
}

/// `data` without the inputs that `validation` has too. If that is all of them, the user means to
/// measure on the training data.
fn without(data: Data, validation: &Data, path: &Path) -> Box<dyn Examples> {
    let leaves_out = |shared: usize, all: usize, unit: &str| {
        let (path, is_part) = (path.display(), shared < all);
        if shared > 0 && is_part {
            log::warn!(
                "{shared} of the {all} {unit} of {path} are in the validation data too, and are not trained on"
            );
        } else if shared > 0 {
            log::warn!(
                "{shared} of the {all} {unit} of {path} are in the validation data too, which therefore measures what was trained on"
            );
        }
        shared > 0 && is_part
    };
    match (data, validation) {
        (Data::Text(windows), Data::Text(other)) => {
            let shared = shared_documents(&windows, other);
            let count = shared.iter().map(|tokens| tokens.len()).sum();
            let all =
                windows.documents().iter().map(|it| it.tokens.len()).filter(|&it| it > 1).sum();
            let is_cut = leaves_out(count, all, "tokens");
            Box::new(if is_cut { windows.without(&shared) } else { windows })
        }
        (Data::Chats(all), Data::Chats(other)) | (Data::Labelled(all), Data::Labelled(other)) => {
            let rows = rows_apart_from(&*all, &**other);
            if leaves_out(all.count() - rows.len(), all.count(), "rows") {
                Box::new(Subset { all: all.into(), rows })
            } else {
                all
            }
        }
        (data, _) => data.whole(),
    }
}

fn shared_documents(windows: &Windows, other: &Windows) -> Vec<std::ops::Range<usize>> {
    let held_out = HashSet::<_>::from_iter(other.documents().iter().map(|it| it.checksum));
    // An empty document is only its end token.
    let documents = windows.documents().into_iter().filter(|it| it.tokens.len() > 1);
    documents.filter(|it| held_out.contains(&it.checksum)).map(|it| it.tokens).collect()
}

/// How many tokens or rows are for validation, unless that leaves none to train on.
fn held_out(data: &Data, fraction: Option<f64>, path: &Path) -> Result<usize> {
    let (count, most, unit) = match data {
        Data::Text(windows) => (windows.scored(), DEFAULT_MOST_TOKENS, "tokens"),
        Data::Chats(rows) | Data::Labelled(rows) => (rows.count(), DEFAULT_MOST_ROWS, "rows"),
    };
    // The product's rounding must not add a row.
    let share = |fraction: f64| (count as f64 * fraction * (1.0 - 1e-12)).ceil() as usize;
    let held_out = fraction.map_or(share(DEFAULT_SHARE).min(most), share);
    if held_out < count {
        return Ok(held_out);
    }
    Err(invalid(format_args!(
        "{} is too short: validation leaves none of its {count} {unit} to train on; add data, or lower --val-fraction",
        path.display()
    )))
}

struct Subset {
    all: Arc<dyn Examples>,
    rows: Vec<usize>,
}

impl Examples for Subset {
    fn count(&self) -> usize {
        self.rows.len()
    }

    fn scored_in(&self, row: usize) -> usize {
        self.all.scored_in(self.rows[row])
    }

    fn even_need(&self) -> Option<Room> {
        self.all.even_need()
    }

    fn needs(&self, row: usize) -> Vec<Room> {
        self.all.needs(self.rows[row])
    }

    fn class(&self, row: usize) -> Option<usize> {
        self.all.class(self.rows[row])
    }

    fn content(&self, row: usize) -> Content {
        self.all.content(self.rows[row])
    }

    fn batch(&self, pass: &PassRows, device: &Device) -> Result<Batch> {
        let mut pass = pass.clone();
        pass.pieces.iter_mut().for_each(|piece| piece.row = self.rows[piece.row]);
        self.all.batch(&pass, device)
    }

    fn former_checksum(&self) -> Option<u64> {
        self.all.former_checksum()
    }

    fn fingerprint(&self) -> Value {
        let mut fingerprint = self.all.fingerprint();
        fingerprint["rows"] = self.rows.len().into();
        fingerprint
    }
}
