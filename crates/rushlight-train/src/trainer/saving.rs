//! Checkpoints and the model, to and from the folder that only rank 0 has. All ranks call these together.
//!
//! Rank 0 alone holds the checkpoints and the best weights too, unless the weights are sharded.

use rushlight::Result;
use rushlight::checkpoint::{Checkpoints, Resumed};
use rushlight::comm::Gathered;
use rushlight::nn::Stateful;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::description::Description;
use super::progress::Progress;
use super::selection::{BestWeights, Evaluated, Standing};
use super::stored::Stage;
use super::{Job, divergence};
use crate::run_folder::{CHECKPOINTS, RunFolder};
use crate::settings::Sharded;
use crate::{Event, Select};

/// The model and the optimizer, under their names in a checkpoint.
type State<'a> = [(&'static str, &'a dyn Stateful); 2];

pub(super) struct Saving<'a> {
    job: &'a Job<'a>,
    folder: Option<&'a mut RunFolder>,
    checkpoints: Option<Checkpoints>,
    description: Description,
    /// What this process last wrote to `run.json`.
    stage: Option<Stage>,
    best: BestWeights,
}

impl<'a> Saving<'a> {
    pub fn new(job: &'a Job<'a>, folder: Option<&'a mut RunFolder>) -> Result<Self> {
        let (description, path) = (job.describe(), job.settings.out()?.join(CHECKPOINTS));
        let open = || Checkpoints::new(path, job.model.device());
        let checkpoints = match job.sharding() {
            Some(ranks) => Some(open()?.among(ranks)?),
            None if folder.is_some() => Some(open()?),
            None => None,
        };
        let checkpoints =
            checkpoints.map(|it| it.keep(job.settings.habits.keep()).settings(json!(description)));
        Ok(Self {
            job,
            folder,
            checkpoints,
            description,
            stage: None,
            best: BestWeights::default(),
        })
    }

    /// Makes ready for the steps after the first `done`, unless the run `is_finished`.
    pub fn prepare(&mut self, done: usize, is_finished: bool) -> Result<()> {
        let job = self.job;
        job.ranks.on_first(|| {
            if !is_finished {
                job.check_room(self.folder(), done)?;
                self.reach(if done == 0 { Stage::Started } else { Stage::Saved })?;
            }
            self.folder()
                .keep_model_files(done == 0, |folder| job.model.save_without_weights(folder))
        })
    }

    fn keeps_best(&self) -> bool {
        self.checkpoints.is_some() && self.job.settings.habits.select() == Select::Best
    }

    /// Adds the evaluation of the present weights to `standing`, and holds them if they are the best.
    pub fn weigh(&mut self, evaluated: Evaluated, standing: &mut Standing) -> Result<()> {
        // After the last step, the weights stay as they are.
        let will_change = evaluated.step < self.job.recipe.steps;
        if standing.add(evaluated) && will_change { self.hold_as_best() } else { Ok(()) }
    }

    fn hold_as_best(&mut self) -> Result<()> {
        let (job, weights) = (self.job, self.job.model.changing());
        match job.sharding() {
            _ if !self.keeps_best() => Ok(()),
            Some(_) => self.best.store(weights, &job.settings.out()?.join(CHECKPOINTS)),
            None => self.best.copy(weights),
        }
    }

    /// Whether the best weights are held, and are not those of the last step.
    fn has_earlier_best(&self, progress: &Progress) -> bool {
        self.keeps_best()
            && progress.standing.best.as_ref().is_some_and(|best| best.step < progress.last.step)
    }

    /// Holds the best weights of the checkpoint that has just been loaded.
    fn take_up_best(&mut self, resumed: &Resumed, progress: &mut Progress) -> Result<()> {
        if self.has_earlier_best(progress) {
            if let Some(best) = BestWeights::of_checkpoint(resumed.attached())? {
                self.best = best;
                return Ok(());
            }
            if self.job.ranks.is_first() {
                log::warn!(
                    "the run kept no best weights so far, so it selects from step {} on",
                    resumed.step()
                );
            }
            let best = progress.standing.selected(Select::Last, resumed.step()).cloned();
            progress.standing = Standing { best, since_best: 0, ..progress.standing.clone() };
        }
        if progress.standing.best.is_some() && resumed.step() < self.job.recipe.steps {
            self.hold_as_best()?;
        }
        Ok(())
    }

    /// See [`divergence::final_loss`].
    pub fn final_loss(&mut self, steps: usize) -> Result<Option<f64>> {
        self.job.ranks.on_first(|| Ok(divergence::final_loss(self.folder(), steps)))
    }

    /// Does `work` if this rank has the folder. The others need not call this.
    pub fn in_folder(&mut self, work: impl FnOnce(&mut RunFolder) -> Result<()>) -> Result<()> {
        self.folder.as_deref_mut().map_or(Ok(()), work)
    }

    /// The error of a save that has failed by now. The others need not call this.
    pub fn check(&mut self) -> Result<()> {
        self.checkpoints.as_mut().map_or(Ok(()), Checkpoints::check)
    }

    /// Loads the newest checkpoint, if there is one, and drops the metrics that came after it.
    pub fn resume(&mut self, state: State<'_>) -> Result<Option<Progress>> {
        let (job, [(_, model), (_, optimizer)]) = (self.job, state);
        let gathered = if job.settings.resume { self.gather(state)? } else { None };
        let mut progress = self.on_holders(|own| {
            let resumed =
                own.checkpoints().resume_with(&whole(state, gathered.as_ref()), |saved| {
                    job.differences_from(&Description::of_checkpoint(saved)?)
                })?;
            let Some(resumed) = resumed else { return Ok(None) };
            let mut progress = Progress::of(&resumed, job.recipe.steps)?;
            own.take_up_best(&resumed, &mut progress)?;
            Ok(Some(progress))
        })?;
        let progress = job.ranks.on_first(|| {
            self.folder().rewind(progress.as_ref().map(|progress| &progress.last))?;
            // Version 1 has its first step only in the metrics.
            if let Some(Progress { first: first @ None, .. }) = &mut progress {
                *first = self.folder().metrics().find(|metrics| !metrics.skipped);
            }
            Ok(progress)
        })?;
        if let Some(comm) = job.ranks.0
            && progress.is_some()
            && job.sharding().is_none()
        {
            comm.broadcast_state(model, 0)?;
            if self.shards_optimizer() {
                comm.scatter_state(gathered.as_ref(), optimizer)?;
            } else {
                comm.broadcast_state(optimizer, 0)?;
            }
        }
        Ok(progress)
    }

    /// Starts a checkpoint, which is written while training goes on.
    pub fn save(&mut self, progress: &Progress, state: State<'_>) -> Result<()> {
        let gathered = self.gather(state)?;
        self.on_holders(|own| own.start(progress, whole(state, gathered.as_ref())))
    }

    pub fn save_and_wait(
        &mut self,
        progress: &Progress,
        state: State<'_>,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<()> {
        let gathered = self.gather(state)?;
        self.on_holders(|own| {
            if let Some(folder) = &own.folder {
                on_event(Event::Saving { folder: &folder.checkpoints() });
            }
            if let Err(error) = own.checkpoints().wait() {
                log::warn!("{error}; trying again with step {}", progress.last.step);
            }
            own.start(progress, whole(state, gathered.as_ref()))?;
            own.checkpoints().wait()
        })
    }

    /// Gives the model the selected weights, on the ranks that hold those, and saves it.
    pub fn save_model(
        &mut self,
        progress: &Progress,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<()> {
        let (job, no_merge) = (self.job, self.job.settings.habits.no_merge);
        let merges = job.ranks.on_first(|| Ok(self.folder().gets_model(no_merge)))?;
        self.on_holders(|own| {
            if own.has_earlier_best(progress) {
                job.model.changing().load_state_dict(own.best.wait()?)?;
            }
            let Some(folder) = own.folder.as_deref() else { return job.model.attend_save(merges) };
            on_event(Event::Saving { folder: &folder.result(no_merge) });
            job.model.save(folder, no_merge, job.card(progress).as_ref())
        })?;
        job.ranks.on_first(|| self.reach(Stage::Finished))
    }

    fn reach(&mut self, stage: Stage) -> Result<()> {
        if let Some(folder) = &self.folder
            && self.stage != Some(stage)
        {
            self.description.store(stage, folder)?;
            self.stage = Some(stage);
        }
        Ok(())
    }

    fn folder(&mut self) -> &mut RunFolder {
        self.folder.as_mut().expect("rank 0 has the folder")
    }

    fn checkpoints(&mut self) -> &mut Checkpoints {
        self.checkpoints.as_mut().expect("this rank holds them")
    }

    /// Has the ranks that hold the checkpoints do `work`. Any others get rank 0's outcome.
    fn on_holders<T: Serialize + DeserializeOwned>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        match self.job.sharding() {
            Some(_) => work(self),
            None => self.job.ranks.on_first(|| work(self)),
        }
    }

    fn start(&mut self, progress: &Progress, state: State<'_>) -> Result<()> {
        if self.has_earlier_best(progress) {
            let best = self.best.for_checkpoint()?;
            self.checkpoints().attach(best);
        }
        self.checkpoints().save(progress.last.step, &state, json!(progress))?;
        // Syncing only now hides the wait behind the device's copies.
        self.in_folder(|folder| folder.sync_metrics())?;
        self.reach(Stage::Saved)
    }

    fn shards_optimizer(&self) -> bool {
        self.job.settings.habits.sharded(self.job.ranks.size()) == Sharded::Optimizer
    }

    /// On rank 0, the state of an optimizer that is sharded while the weights are not.
    fn gather(&self, [_, (_, optimizer)]: State<'_>) -> Result<Option<Gathered>> {
        let Some(comm) = self.job.ranks.0 else { return Ok(None) };
        // A rank that has given up may have spoilt the last sums of the others.
        comm.barrier()?.wait()?;
        if self.shards_optimizer() { comm.gather_state(optimizer) } else { Ok(None) }
    }
}

fn whole<'a>([model, (name, own)]: State<'a>, gathered: Option<&'a Gathered>) -> State<'a> {
    [model, (name, gathered.map_or(own, |gathered| gathered))]
}
