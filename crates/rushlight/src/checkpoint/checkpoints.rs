//! A folder of checkpoints, and saving to it in the background.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::thread::{self, JoinHandle};

use serde_json::Value;

use super::company::Company;
use super::folder::Folder;
use super::manifest::{self, Manifest, Random, Run, Shares};
use super::shares;
use crate::error::invalid;
use crate::files::io_error;
use crate::nn::{PendingState, StateDict, Stateful, Tree, check_name};
use crate::optim::Schedule;
use crate::{Device, Error, ErrorKind, Result, Sharding};

/// Starts the names of the values that were given to [`Checkpoints::attach`].
pub(super) const ATTACHED: &str = "attached.";

/// A folder of checkpoints for one run. Only one process, or the ranks of one job, may save to it at a time.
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
    pub(super) folder: Folder,
    pub(super) company: Company,
    keep: usize,
    pub(super) run: Run,
    attached: StateDict,
    /// The step that this run last saved or resumed from.
    pub(super) latest: Option<usize>,
    writer: Option<JoinHandle<Result<()>>>,
}

impl Checkpoints {
    /// Opens `folder`, creating it if need be, for a run on `device`. Two checkpoints are kept.
    pub fn new(folder: impl AsRef<Path>, device: &Device) -> Result<Checkpoints> {
        let info = device.info();
        Ok(Checkpoints {
            folder: Folder::create(folder.as_ref())?,
            company: Company { ranks: None, device: device.clone() },
            keep: 2,
            run: Run { device: format!("{}: {}", info.backend(), info.name()), ..Run::default() },
            attached: StateDict::new(),
            latest: None,
            writer: None,
        })
    }

    /// Has all `ranks` save together, each its share of what is [sharded](crate::sharded) and rank 0 the
    /// rest. They must have the folder in common, and make every call together but for
    /// [`check`](Self::check). Any number of ranks can resume such a checkpoint, and so can one process.
    pub fn among(mut self, ranks: &Sharding) -> Result<Checkpoints> {
        self.company.ranks = Some(ranks.clone());
        self.company.check_sees(&self.folder.shares(0, self.shares_for(0, || Ok(()))?))?;
        let (folder, is_first) = (&self.folder, self.company.is_first());
        self.company.each(|| if is_first { folder.remove_stray_shares() } else { Ok(()) })?;
        Ok(self)
    }

    /// The number of a new folder for the shares of `step`, which rank 0 makes if `check` lets it.
    fn shares_for(&self, step: usize, check: impl FnOnce() -> Result<()> + Send) -> Result<usize> {
        let (folder, is_first) = (&self.folder, self.company.is_first());
        let create = || {
            if !is_first {
                return Ok(None);
            }
            check()?;
            folder.create_shares(step).map(Some)
        };
        let number = self.company.of_first(self.company.each(create)?)?;
        Ok(number.expect("rank 0 has made it"))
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
    /// A resume loads them nowhere, and returns them in [`Resumed::attached`](super::Resumed::attached).
    pub fn attach(&mut self, values: StateDict) {
        self.attached = values;
    }

    /// Starts to save the present state of `parts` as `step`, and returns while a thread writes it.
    /// Call it between two calls of `Device::step`. Ranks write their shares before it returns, one
    /// value at a time.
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
        let number = match self.company.ranks {
            Some(_) => self.shares_for(step, || self.check_order(step))?,
            None => self.check_order(step).map(|()| 0)?,
        };
        let tree = joined(parts)?;
        let pending = PendingState::read(&tree, self.company.ranks.is_none())?;
        let random = self.company.device.random_state();
        let mut manifest = Manifest {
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
            shares: None,
        };
        let mut held = StateDict::new();
        held.add_under(ATTACHED, &std::mem::take(&mut self.attached));
        if let Some(ranks) = &self.company.ranks {
            held.add_under("", &StateDict::shares_on_device(&tree)?);
            let (own, shapes) = shares::split_off(&mut held);
            let file = shares::file_of(&self.folder.shares(step, number), ranks.rank());
            let about = Manifest { run: Run::default(), ..manifest.clone() };
            let checksum = self.company.each(|| manifest::write(&file, about, &own))?;
            let all = ranks.exchange(&[checksum.into()], &self.company.device)?;
            let checksums = all.iter().map(|of_rank| of_rank[0] as u32).collect();
            manifest.shares = Some(Shares { number, checksums, shapes });
        }
        let (folder, keep) = (self.folder.clone(), self.keep);
        let write = move || {
            let mut state = pending.wait()?;
            state.add_under("", &held);
            folder.remove_partial_files()?;
            manifest::write(&folder.file(step), manifest, &state)?;
            folder.prune(keep)
        };
        if self.company.is_first() {
            let writer = thread::Builder::new().name("checkpoint writer".to_owned()).spawn(write);
            let failed = |error| io_error("start to write in", self.folder.path(), &error);
            self.writer = Some(writer.map_err(failed)?);
        }
        self.latest = Some(step);
        Ok(())
    }

    fn check_order(&self, step: usize) -> Result<()> {
        match self.folder.steps()?.first() {
            Some(&newest) if self.latest.is_none() || step < newest => Err(invalid(format!(
                "cannot save step {step}: {} already has a checkpoint of step {newest}; \
                 resume from it, or use another folder",
                self.folder.path().display()
            ))),
            _ => Ok(()),
        }
    }

    /// Waits until the last save is on disk, and returns its error. Dropping waits too, but can
    /// only log an error.
    pub fn wait(&mut self) -> Result<()> {
        let writer = self.writer.take();
        self.company.each(|| writer.map_or(Ok(()), outcome))
    }

    /// Returns the last save's error if it has failed by now, and does not wait for it.
    pub fn check(&mut self) -> Result<()> {
        self.writer.take_if(|writer| writer.is_finished()).map_or(Ok(()), outcome)
    }
}

fn outcome(writer: JoinHandle<Result<()>>) -> Result<()> {
    writer
        .join()
        .unwrap_or_else(|_| Err(Error::new(ErrorKind::Io, "the checkpoint writer panicked")))
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        // The ranks may no longer be in step, so they do not meet.
        if let Some(Err(error)) = self.writer.take().map(outcome) {
            log::error!("the last save failed: {error}");
        }
    }
}

/// The entries of all parts, each under its part's name.
pub(super) fn joined<'a>(parts: &[(&str, &'a dyn Stateful)]) -> Result<Tree<'a>> {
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
