//! From the names behind `--data` to files: paths, or data sets on the hub.

use std::path::{Path, PathBuf};

use rushlight::Result;
use rushlight_models::HubDataSet;

use super::{Listing, Reading, Sets};
use crate::Event;
use crate::errors::invalid;

const PREFIX: &str = "hf:";
const VALIDATION: [&str; 4] = ["validation", "valid", "val", "dev"];
const TEST: [&str; 3] = ["test", "eval", "evaluation"];

/// What the data is wanted for.
#[derive(Clone, Copy)]
pub(crate) enum Use {
    Training {
        validates: bool,
    },
    /// As `--val-data`, to which `--split` does not apply.
    Validation,
    Test,
}

/// `hf:OWNER/NAME[/SUBSET][:SPLIT]`.
pub(crate) struct HubName<'a> {
    pub id: &'a str,
    subset: Option<&'a str>,
    split: Option<&'a str>,
}

impl<'a> HubName<'a> {
    /// A file of that very name comes first.
    pub fn of(name: &'a Path) -> Option<Self> {
        let rest = name.to_str()?.strip_prefix(PREFIX)?;
        if name.exists() {
            return None;
        }
        let rest = rest.strip_prefix("//datasets/").unwrap_or(rest);
        let (rest, split) =
            rest.split_once(':').map_or((rest, None), |(rest, split)| (rest, Some(split)));
        let end = rest.match_indices('/').nth(1).map_or(rest.len(), |(at, _)| at);
        Some(Self {
            id: &rest[..end],
            subset: rest.get(end + 1..).filter(|it| !it.is_empty()),
            split,
        })
    }

    /// Downloads the split for `purpose`, and for training also that for validation.
    pub fn sets(
        &self,
        name: &Path,
        purpose: Use,
        reading: &Reading,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Sets> {
        let data_set = HubDataSet::open(self.id)?;
        let splits = data_set.splits(self.subset.or(reading.subset.as_deref()))?;
        let first_of =
            |names: &[&str]| names.iter().find_map(|name| splits.iter().find(|it| it.0 == *name));
        let only = if let [only] = &splits[..] { Some(only) } else { None };
        let named = match purpose {
            Use::Validation => self.split,
            _ => self.split.or(reading.split.as_deref()),
        };
        let chosen = match (named, purpose) {
            (Some(split), _) => first_of(&[split]),
            (_, Use::Training { .. }) => {
                let is_held_out = first_of(&VALIDATION).or(first_of(&TEST)).is_some();
                first_of(&["train"]).or(if is_held_out { None } else { only })
            }
            (_, Use::Validation) => first_of(&VALIDATION).or(first_of(&TEST)).or(only),
            (_, Use::Test) => first_of(&TEST).or(first_of(&VALIDATION)).or(only),
        };
        let Some(chosen) = chosen else {
            let names = Vec::from_iter(splits.iter().map(|(name, _)| name.as_str())).join(", ");
            let wanted = named.map_or("of the usual name".into(), |split| format!("{split:?}"));
            return Err(invalid(format_args!(
                "{} has no split {wanted}; choose one with --split, or after a colon: {names:.1000}",
                name.display()
            )));
        };
        let validates = matches!(purpose, Use::Training { validates: true });
        let validation = first_of(&VALIDATION).filter(|it| validates && it.0 != chosen.0);
        let beside =
            validation.map(|(split, _)| format!(", and {split} beside it")).unwrap_or_default();
        on_event(Event::Remark {
            path: name,
            remark: &format!("reading the split {}{beside}", chosen.0),
        });

        let mut list = |files: &[String]| -> Result<Listing> {
            let mut fetch = |file: &String| {
                data_set.fetch(file, &mut |download| on_event(Event::Downloading { download }))
            };
            let listings = files.iter().map(|file| Listing::of(&fetch(file)?, false));
            Ok(Listing {
                path: name.to_owned(),
                ..Listing::joined(listings.collect::<Result<_>>()?)
            })
        };
        Ok(Sets {
            training: list(&chosen.1)?,
            validation: list(validation.map_or(&[], |it| &it.1))?,
            test: Listing::joined(Vec::new()),
        })
    }
}

/// Refuses flags that none of the sources has a use for.
pub(crate) fn check_sources<'a>(
    names: impl IntoIterator<Item = &'a PathBuf>,
    reading: &Reading,
) -> Result<()> {
    let has_hub = names.into_iter().any(|name| HubName::of(name).is_some());
    if !has_hub && (reading.subset.is_some() || reading.split.is_some()) {
        return Err(invalid(
            "--subset and --split are for a data set on the hub, such as --data hf:OWNER/NAME",
        ));
    }
    Ok(())
}
