//! Resuming from the newest checkpoint that is whole.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::checkpoints::{ATTACHED, joined};
use super::manifest::Manifest;
use super::{Checkpoints, Differences, Saved, shares};
use crate::error::invalid;
use crate::nn::{Load, Slot, StateDict, Stateful, Tree};
use crate::{Error, ErrorKind, RandomState, Result, Sharding};

/// Where a run was when its checkpoint was saved.
#[derive(Clone, Debug)]
pub struct Resumed {
    step: usize,
    position: Value,
    path: PathBuf,
    changes: Vec<String>,
    attached: StateDict,
}

impl Resumed {
    /// The step that was given to [`Checkpoints::save`].
    pub fn step(&self) -> usize {
        self.step
    }

    /// The position that was given to [`Checkpoints::save`].
    pub fn position(&self) -> &Value {
        &self.position
    }

    /// The checkpoint's file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The values that were given to [`Checkpoints::attach`].
    pub fn attached(&self) -> &StateDict {
        &self.attached
    }

    /// What has changed since, so that the run is no longer bit-exact. It was logged as a warning.
    pub fn changes(&self) -> &[String] {
        &self.changes
    }
}

impl Checkpoints {
    /// Loads the newest whole checkpoint into `parts` and the device's random state, or returns
    /// `None` if the folder has none. Call it after building the model, which draws random numbers.
    ///
    /// A damaged checkpoint is passed over with a warning. It is an error, and nothing changes, if
    /// all are damaged, or the format is newer, or the parts, settings, data or schedule differ.
    pub fn resume(&mut self, parts: &[(&str, &dyn Stateful)]) -> Result<Option<Resumed>> {
        let now = self.run.clone();
        self.resume_with(parts, |saved| {
            let mut differences = Differences::default();
            differences.refuse("settings", &saved.settings, &now.settings);
            differences.refuse("data fingerprint", &saved.fingerprint, &now.fingerprint);
            differences.tolerate("conditions", &saved.conditions, &now.conditions);
            Ok(differences)
        })
    }

    /// As [`resume`](Self::resume), but leaves the settings, the fingerprint and the conditions to
    /// `compare`. That suits a program which once recorded them in another form.
    pub fn resume_with(
        &mut self,
        parts: &[(&str, &dyn Stateful)],
        compare: impl FnOnce(&Saved) -> Result<Differences>,
    ) -> Result<Option<Resumed>> {
        self.wait()?;
        let tree = joined(parts)?;
        let (mut damaged, divided) = (Vec::new(), Divided::of(&tree));
        let mut steps = self.folder.steps()?.into_iter();
        while let Some(step) = self.company.of_first(steps.next())? {
            match self.company.each(|| self.read(step, &divided)) {
                Ok((manifest, state)) => {
                    let saved = Saved::of(self.folder.file(step), manifest.run.clone());
                    let differences = compare(&saved)?;
                    return self.restore(manifest, differences, state, &tree, &damaged).map(Some);
                }
                Err(error) if error.kind() == ErrorKind::Invalid => damaged.push((step, error)),
                Err(error) => return Err(error),
            }
        }
        if damaged.is_empty() {
            return Ok(None);
        }
        let causes: Vec<String> = damaged.iter().map(|(_, error)| error.to_string()).collect();
        let causes = causes.join("\n  ");
        Err(invalid(format!("no checkpoint is whole; remove them to start afresh:\n  {causes}")))
    }

    fn read(&self, step: usize, divided: &Divided) -> Result<(Manifest, StateDict)> {
        let path = self.folder.file(step);
        let (manifest, state) =
            shares::read(&path, self.company.ranks.as_ref(), |name| divided.get(name))?;
        if manifest.step != step {
            return Err(invalid(format!(
                "{} is misnamed: it holds step {}",
                path.display(),
                manifest.step
            )));
        }
        Ok((manifest, state))
    }

    fn restore(
        &mut self,
        Manifest { step, position, random, run, .. }: Manifest,
        mut differences: Differences,
        mut state: StateDict,
        tree: &Tree<'_>,
        damaged: &[(usize, Error)],
    ) -> Result<Resumed> {
        let path = self.folder.file(step);
        let now = &self.run;
        differences.refuse("schedule", &run.schedule, &now.schedule);
        differences.tolerate("device", &run.device.into(), &now.device[..].into());
        differences.tolerate(
            "schedule.steps",
            &run.schedule_steps.into(),
            &now.schedule_steps.into(),
        );
        let mut changes = differences.check(&path)?;
        let mut attached = state.take_under(ATTACHED);
        // They must outlast this checkpoint.
        attached.store_shares_in(self.folder.path())?;
        let load = Load::plan(tree, &state);
        load.require_fit(&path.display().to_string())?;
        changes.extend(
            load.conversion().map(|(saved, now)| format!("dtype was {saved} and is now {now}")),
        );

        if self.company.is_first() {
            for (damaged_step, error) in damaged {
                log::warn!("{error}; resuming from step {step} instead");
                self.folder.set_aside(*damaged_step)?;
            }
        }
        load.apply()?;
        self.company.device.set_random_state(RandomState::new(
            random.seed,
            random.stream,
            random.counter,
        ));
        self.latest = Some(step);
        if !changes.is_empty() && self.company.is_first() {
            log::warn!("the resumed run is no longer bit-exact: {}", changes.join("; "));
        }
        Ok(Resumed { step, position, path, changes, attached })
    }
}

/// The sharded entries of a checkpoint's parts.
struct Divided(HashMap<String, Sharding>);

impl Divided {
    fn of(tree: &Tree<'_>) -> Divided {
        let mut divided = HashMap::new();
        for (path, entry) in tree.entries() {
            let Some(ranks) = Slot::of(entry).and_then(Slot::sharding) else { continue };
            if let Some((_, in_part)) = path.split_once('.') {
                divided.insert(format!("{ATTACHED}{in_part}"), ranks.clone());
            }
            divided.insert(path, ranks);
        }
        Divided(divided)
    }

    /// An attached value is divided like the entry whose path within its part ends the value's name.
    fn get(&self, name: &str) -> Option<&Sharding> {
        let Some(attached) = name.strip_prefix(ATTACHED) else { return self.0.get(name) };
        let mut ends = std::iter::successors(Some(attached), |it| Some(it.split_once('.')?.1));
        ends.find_map(|end| self.0.get(&format!("{ATTACHED}{end}")))
    }
}
