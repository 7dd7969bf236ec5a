//! Parts a run's data into what is trained on and what is held out for validation.

use std::collections::HashSet;
use std::path::Path;

use rushlight::Result;

use super::groups;
use super::subset::Subset;
use crate::errors::invalid;
use crate::objectives::Windows;
use crate::{Content, Examples, TrainSettings};

const DEFAULT_SHARE: f64 = 0.05;
const DEFAULT_MOST_TOKENS: usize = 1 << 16;
const DEFAULT_MOST_ROWS: usize = 1000;

/// The rows to train on, and those to evaluate on.
type Parts = (Subset, Option<Subset>);

pub(super) fn parts(
    data: Subset,
    validation: Option<Subset>,
    settings: &TrainSettings,
) -> Result<Parts> {
    let (path, is_version_1) = (&settings.data()?, settings.reading.is_version_1);
    Ok(match validation {
        Some(validation) if is_version_1 => (data, Some(validation)),
        Some(validation) => (without(data, &validation, path), Some(validation)),
        None => hold_out(data, settings.val_fraction, is_version_1, path)?,
    })
}

/// Text gives up its end. A table is often sorted, so it gives up scattered rows. Version 1 did not
/// keep equal inputs together.
fn hold_out(data: Subset, fraction: Option<f64>, is_version_1: bool, path: &Path) -> Result<Parts> {
    let wanted = held_out(&data, fraction, path)?;
    if wanted == 0 {
        return Ok((data, None));
    }
    if let Some(windows) = data.windows() {
        let tokens = windows.scored() + 1;
        let stretches = if is_version_1 {
            Vec::from_iter(std::iter::once(tokens - wanted..tokens))
        } else {
            groups::stretches(&windows.documents(), wanted)
        };
        if let Some(validation) = windows.only(&stretches) {
            return Ok((windows.without(&stretches).into(), Some(validation.into())));
        }
    } else {
        let validation = if is_version_1 {
            groups::rows(&data, &Vec::from_iter(0..data.count() as u64), wanted)
        } else {
            rows_to_hold_out(&data, wanted)
        };
        if !validation.is_empty() {
            let training = (0..data.count()).filter(|row| validation.binary_search(row).is_err());
            return Ok((data.only(training.collect()), Some(data.only(validation))));
        }
    }
    log::warn!(
        "{} has too few different inputs to spare any, so the run has no validation",
        path.display()
    );
    Ok((data, None))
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
fn without(data: Subset, validation: &Subset, path: &Path) -> Subset {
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
    match (data.windows(), validation.windows()) {
        (Some(windows), Some(other)) => {
            let shared = shared_documents(windows, other);
            let count = shared.iter().map(|tokens| tokens.len()).sum();
            let all =
                windows.documents().iter().map(|it| it.tokens.len()).filter(|&it| it > 1).sum();
            if leaves_out(count, all, "tokens") { windows.without(&shared).into() } else { data }
        }
        // Rows that only their objective knows cannot be compared.
        (None, None) if !matches!(data.content(0), Content::Other) => {
            let rows = rows_apart_from(&data, validation);
            if leaves_out(data.count() - rows.len(), data.count(), "rows") {
                data.only(rows)
            } else {
                data
            }
        }
        _ => data,
    }
}

fn shared_documents(windows: &Windows, other: &Windows) -> Vec<std::ops::Range<usize>> {
    let held_out = HashSet::<_>::from_iter(other.documents().iter().map(|it| it.checksum));
    // An empty document is only its end token.
    let documents = windows.documents().into_iter().filter(|it| it.tokens.len() > 1);
    documents.filter(|it| held_out.contains(&it.checksum)).map(|it| it.tokens).collect()
}

/// How many tokens or rows are for validation, unless that leaves none to train on.
fn held_out(data: &Subset, fraction: Option<f64>, path: &Path) -> Result<usize> {
    let (count, most, unit) = match data.windows() {
        Some(windows) => (windows.scored(), DEFAULT_MOST_TOKENS, "tokens"),
        None => (data.count(), DEFAULT_MOST_ROWS, "rows"),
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
