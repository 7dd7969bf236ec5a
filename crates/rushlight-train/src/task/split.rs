//! Holds a share of the data out for validation.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use rushlight::{Device, Result};
use rushlight_models::random::random;
use serde_json::Value;

use super::reader::{Data, Reader, Role};
use super::{Batch, Content, Examples};
use crate::errors::invalid;
use crate::{Event, TrainSettings, Validation};

const DEFAULT_SHARE: f64 = 0.05;
const DEFAULT_MOST_TOKENS: usize = 1 << 16;
const DEFAULT_MOST_ROWS: usize = 1000;

type Parts = (Box<dyn Examples>, Option<Box<dyn Examples>>);

/// A run's data.
pub(super) struct Split {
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
        let data = reader.read(&settings.data, Role::Training, on_event)?;
        let is_chats = matches!(data, Data::Chats(_));
        let (training, validation) = match &settings.validation {
            Validation::Data(path) => {
                (data.whole(), Some(reader.read(path, Role::Evaluation, on_event)?.whole()))
            }
            Validation::Fraction(fraction) => split(data, Some(*fraction), &settings.data)?,
            Validation::Auto => split(data, None, &settings.data)?,
        };
        Ok(Self { training, validation, is_chats })
    }
}

/// The rows to train on, and those to evaluate on. Text gives up its end. A table is often sorted,
/// so it gives up scattered rows, which are the same whatever the seed.
fn split(data: Data, fraction: Option<f64>, path: &Path) -> Result<Parts> {
    let held_out = held_out(&data, fraction, path)?;
    let all = match data {
        Data::Text(mut windows) => {
            let tail = (held_out > 0).then(|| Box::new(windows.split_off(held_out)) as _);
            return Ok((Box::new(windows), tail));
        }
        Data::Chats(rows) | Data::Labelled(rows) => rows,
    };
    let mut validation = Vec::from_iter(0..all.count());
    validation.sort_by_cached_key(|&row| random(0, row as u64));
    // Each class keeps an example to be learned from.
    let mut seen = HashSet::new();
    validation.retain(|&row| !all.class(row).is_some_and(|class| seen.insert(class)));
    validation.drain(..validation.len().saturating_sub(held_out));
    validation.shrink_to_fit();
    validation.sort_unstable();
    if validation.is_empty() {
        return Ok((all, None));
    }
    let training = (0..all.count()).filter(|row| validation.binary_search(row).is_err()).collect();
    let all = Arc::<dyn Examples>::from(all);
    let [training, validation] =
        [training, validation].map(|rows| Box::new(Subset { all: all.clone(), rows }));
    Ok((training, Some(validation)))
}

/// How many tokens or rows are for validation, unless that leaves none to train on.
pub(crate) fn held_out(data: &Data, fraction: Option<f64>, path: &Path) -> Result<usize> {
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

    fn length(&self, row: usize) -> usize {
        self.all.length(self.rows[row])
    }

    fn class(&self, row: usize) -> Option<usize> {
        self.all.class(self.rows[row])
    }

    fn content(&self, row: usize) -> Content {
        self.all.content(self.rows[row])
    }

    fn batch(&self, rows: &[usize], capacity: usize, device: &Device) -> Result<Batch> {
        self.all.batch(&Vec::from_iter(rows.iter().map(|&row| self.rows[row])), capacity, device)
    }

    fn fingerprint(&self) -> Value {
        let mut fingerprint = self.all.fingerprint();
        fingerprint["rows"] = self.rows.len().into();
        fingerprint
    }
}
