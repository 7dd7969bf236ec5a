//! Saving in the background, and resuming from the newest checkpoint that is whole.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use serde_json::Value;

use super::folder::Folder;
use super::manifest::{self, Manifest, Random, Run};
use super::{Differences, Saved};
use crate::nn::{Load, PendingState, StateDict, Stateful, Tree, check_name, invalid, io_error};
use crate::optim::Schedule;
use crate::{Device, Error, ErrorKind, RandomState, Result};

/// Starts the names of the values that were given to [`Checkpoints::attach`].
const ATTACHED: &str = "attached.";

/// A folder of checkpoints for one run. Only one process may save to it at a time.
///
/// A checkpoint holds the named parts that it is given, the device's random state, the step, the
/// caller's position in the data, and a description of the run that [`Checkpoints::resume`] checks.
///
/// ```no_run
/// use rushlight::checkpoint::{Checkpoints, json};
/// use rushlight::prelude::*;
///
/// let device = Device::best()?;
/// let model = Linear::new(8, 1, &device)?;
/// let mut optimizer = AdamW::new(&model)?;
/// let mut checkpoints = Checkpoints::new("run", &device)?.settings(json!({"batch": 32}));
/// let resumed = checkpoints.resume(&[("model", &model), ("optimizer", &optimizer)])?;
/// for step in resumed.map_or(0, |resumed| resumed.step())..1000 {
///     let batch = Tensor::randn([32, 8], &device);
///     device.step(|| optimizer.step(model.forward(&batch).square().mean().backward()))?;
///     if (step + 1) % 100 == 0 {
///         checkpoints.save(step + 1, &[("model", &model), ("optimizer", &optimizer)], json!({}))?;
///     }
/// }
/// checkpoints.wait()?;
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Debug)]
pub struct Checkpoints {
    folder: Folder,
    device: Device,
    keep: usize,
    run: Run,
    attached: StateDict,
    /// The step that this run last saved or resumed from.
    latest: Option<usize>,
    writer: Option<JoinHandle<Result<()>>>,
}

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
    /// Opens `folder`, creating it if need be, for a run on `device`. Two checkpoints are kept.
    pub fn new(folder: impl AsRef<Path>, device: &Device) -> Result<Checkpoints> {
        let info = device.info();
        Ok(Checkpoints {
            folder: Folder::create(folder.as_ref())?,
            device: device.clone(),
            keep: 2,
            run: Run { device: format!("{}: {}", info.backend(), info.name()), ..Run::default() },
            attached: StateDict::new(),
            latest: None,
            writer: None,
        })
    }

    /// Sets how many checkpoints stay. Older ones go only after a new one is whole.
    ///
    /// # Panics
    /// If `count` is 0.
    #[must_use]
    #[track_caller]
    pub fn keep(mut self, count: usize) -> Checkpoints {
        assert!(count > 0, "at least one checkpoint must be kept");
        self.keep = count;
        self
    }

    /// Records the settings that shape the result. A resume with others is refused.
    #[must_use]
    pub fn settings(mut self, settings: impl Into<Value>) -> Checkpoints {
        self.run.settings = settings.into();
        self
    }

    /// Records what identifies the data, such as a hash. A resume with another is refused.
    #[must_use]
    pub fn fingerprint(mut self, fingerprint: impl Into<Value>) -> Checkpoints {
        self.run.fingerprint = fingerprint.into();
        self
    }

    /// Records the schedule. A resume with another is refused, but its length may change.
    #[must_use]
    pub fn schedule(mut self, schedule: &Schedule) -> Checkpoints {
        let (shape, steps) = schedule.describe();
        (self.run.schedule, self.run.schedule_steps) = (shape, Some(steps));
        self
    }

    /// Records what may change with only a warning, such as the dtype of `autocast`.
    #[must_use]
    pub fn conditions(mut self, conditions: impl Into<Value>) -> Checkpoints {
        self.run.conditions = conditions.into();
        self
    }

    /// Has the next checkpoint also hold `values` that are on the host, such as the best weights so far.
    /// A resume loads them nowhere, and returns them in [`Resumed::attached`].
    pub fn attach(&mut self, values: StateDict) {
        self.attached = values;
    }

    /// Starts to save the present state of `parts` as `step`, and returns while a thread writes it.
    /// Call it between two calls of `Device::step`.
    ///
    /// It first waits for the save before, and returns that one's error instead of saving. A folder
    /// with checkpoints that were not resumed from is refused, and so is a step before the last one.
    pub fn save(
        &mut self,
        step: usize,
        parts: &[(&str, &dyn Stateful)],
        position: Value,
    ) -> Result<()> {
        self.wait()?;
        if let Some(&newest) = self.folder.steps()?.first()
            && (self.latest.is_none() || step < newest)
        {
            return Err(invalid(format!(
                "cannot save step {step}: {} already has a checkpoint of step {newest}; \
                 resume from it, or use another folder",
                self.folder.path().display()
            )));
        }
        let pending = PendingState::read(&joined(parts)?)?;
        let random = self.device.random_state();
        let manifest = Manifest {
            step,
            position,
            random: Random {
                seed: random.seed(),
                stream: random.stream(),
                counter: random.counter(),
            },
            run: self.run.clone(),
            tuning: BTreeMap::new(),
            checksums: BTreeMap::new(),
        };
        let (folder, keep) = (self.folder.clone(), self.keep);
        let attached = std::mem::take(&mut self.attached);
        let write = move || {
            let mut state = pending.wait()?;
            state.add_under(ATTACHED, &attached);
            folder.remove_partial_files()?;
            manifest::write(&folder.file(step), manifest, &state)?;
            folder.prune(keep)
        };
        let writer = thread::Builder::new().name("checkpoint writer".to_owned()).spawn(write);
        self.writer = Some(
            writer.map_err(|error| io_error("start to write in", self.folder.path(), &error))?,
        );
        self.latest = Some(step);
        Ok(())
    }

    /// Waits until the last save is on disk, and returns its error. Dropping waits too, but can
    /// only log an error.
    pub fn wait(&mut self) -> Result<()> {
        let Some(writer) = self.writer.take() else { return Ok(()) };
        writer
            .join()
            .unwrap_or_else(|_| Err(Error::new(ErrorKind::Io, "the checkpoint writer panicked")))
    }

    /// Returns the last save's error if it has failed by now, and does not wait for it.
    pub fn check(&mut self) -> Result<()> {
        if self.writer.as_ref().is_some_and(JoinHandle::is_finished) { self.wait() } else { Ok(()) }
    }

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
        let mut damaged = Vec::new();
        for step in self.folder.steps()? {
            match self.read(step) {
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

    fn read(&self, step: usize) -> Result<(Manifest, StateDict)> {
        let path = self.folder.file(step);
        let (manifest, state) = manifest::read(&path)?;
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
        let attached = state.take_under(ATTACHED);
        let load = Load::plan(tree, &state);
        load.require_fit(&path.display().to_string())?;
        changes.extend(
            load.conversion().map(|(saved, now)| format!("dtype was {saved} and is now {now}")),
        );

        for (damaged_step, error) in damaged {
            log::warn!("{error}; resuming from step {step} instead");
            self.folder.set_aside(*damaged_step)?;
        }
        load.apply()?;
        self.device.set_random_state(RandomState::new(random.seed, random.stream, random.counter));
        self.latest = Some(step);
        if !changes.is_empty() {
            log::warn!("the resumed run is no longer bit-exact: {}", changes.join("; "));
        }
        Ok(Resumed { step, position, path, changes, attached })
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        if let Err(error) = self.wait() {
            log::error!("the last save failed: {error}");
        }
    }
}

/// The entries of all parts, each under its part's name.
fn joined<'a>(parts: &[(&str, &'a dyn Stateful)]) -> Result<Tree<'a>> {
    let (mut names, mut entries) = (HashSet::new(), Vec::new());
    for &(name, part) in parts {
        check_name(name, || "a checkpoint".to_owned())?;
        if ATTACHED.strip_suffix('.') == Some(name) {
            return Err(invalid(format!("a checkpoint keeps the name {name:?} for itself")));
        }
        if !names.insert(name) {
            return Err(invalid(format!("the name {name:?} is used twice in a checkpoint")));
        }
        let own = part.state_tree()?.entries().into_iter();
        entries.extend(own.map(|(path, entry)| (format!("{name}.{path}"), entry)));
    }
    Tree::flat::<Checkpoints>(entries)
}
