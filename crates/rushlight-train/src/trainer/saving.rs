//! Checkpoints and the model, to and from the folder that only rank 0 has. All ranks call these together.

use rushlight::Result;
use rushlight::checkpoint::{Checkpoints, Resumed};
use rushlight::comm::Gathered;
use rushlight::nn::Stateful;
use serde_json::json;

use super::description::Description;
use super::progress::Progress;
use super::selection::{BestWeights, Evaluated, Standing};
use super::stored::Stage;
use super::{Job, divergence};
use crate::run_folder::RunFolder;
use crate::{Event, Select};

/// The model and the optimizer, under their names in a checkpoint.
type State<'a> = [(&'static str, &'a dyn Stateful); 2];

pub(super) struct Saving<'a> {
    job: &'a Job<'a>,
    files: Option<(&'a mut RunFolder, Checkpoints)>,
    description: Description,
    /// What this process last wrote to `run.json`.
    stage: Option<Stage>,
    /// Only rank 0 holds any.
    best: BestWeights,
}

impl<'a> Saving<'a> {
    pub fn new(job: &'a Job<'a>, folder: Option<&'a mut RunFolder>) -> Result<Self> {
        let (description, mut files) = (job.describe(), None);
        if let Some(folder) = folder {
            let checkpoints = Checkpoints::new(folder.checkpoints(), job.model.device())?;
            files = Some((
                folder,
                checkpoints.keep(job.settings.habits.keep()).settings(json!(description)),
            ));
        }
        Ok(Self { job, files, description, stage: None, best: BestWeights::default() })
    }

    /// Makes ready for the steps after the first `done`, unless the run `is_finished`.
    pub fn prepare(&mut self, done: usize, is_finished: bool) -> Result<()> {
        let job = self.job;
        job.ranks.on_first(|| {
            if !is_finished {
                job.check_room(self.files().0, done)?;
                self.reach(if done == 0 { Stage::Started } else { Stage::Saved })?;
            }
            self.files()
                .0
                .keep_model_files(done == 0, |folder| job.model.save_without_weights(folder))
        })
    }

    fn keeps_best(&self) -> bool {
        self.files.is_some() && self.job.settings.habits.select() == Select::Best
    }

    /// Adds the evaluation of the present weights to `standing`, and holds them if they are the best.
    pub fn weigh(&mut self, evaluated: Evaluated, standing: &mut Standing) -> Result<()> {
        // After the last step, the weights stay as they are.
        let will_change = evaluated.step < self.job.recipe.steps;
        if standing.add(evaluated) && will_change { self.hold_as_best() } else { Ok(()) }
    }

    fn hold_as_best(&mut self) -> Result<()> {
        if self.keeps_best() { self.best.copy(self.job.model.changing()) } else { Ok(()) }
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
            log::warn!(
                "the run kept no best weights so far, so it selects from step {} on",
                resumed.step()
            );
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
        self.job.ranks.on_first(|| Ok(divergence::final_loss(self.files().0, steps)))
    }

    /// Does `work` if this rank has the folder. The others need not call this.
    pub fn in_folder(&mut self, work: impl FnOnce(&mut RunFolder) -> Result<()>) -> Result<()> {
        self.files.as_mut().map_or(Ok(()), |(folder, _)| work(folder))
    }

    /// The error of a save that has failed by now. The others need not call this.
    pub fn check(&mut self) -> Result<()> {
        self.files.as_mut().map_or(Ok(()), |(_, checkpoints)| checkpoints.check())
    }

    /// Loads the newest checkpoint, if there is one, and drops the metrics that came after it.
    pub fn resume(&mut self, state: State<'_>) -> Result<Option<Progress>> {
        let (job, [(_, model), (_, optimizer)]) = (self.job, state);
        let gathered = if job.settings.resume { self.gather(state)? } else { None };
        let progress = job.ranks.on_first(|| {
            let (folder, checkpoints) = self.files();
            let resumed = checkpoints.resume_with(&whole(state, gathered.as_ref()), |saved| {
                job.differences_from(&Description::of_checkpoint(saved)?)
            })?;
            let mut progress =
                resumed.as_ref().map(|it| Progress::of(it, job.recipe.steps)).transpose()?;
            folder.rewind(progress.as_ref().map(|progress| &progress.last))?;
            // Version 1 has its first step only in the metrics.
            if let Some(Progress { first: first @ None, .. }) = &mut progress {
                *first = folder.metrics().find(|metrics| !metrics.skipped);
            }
            if let Some((resumed, progress)) = resumed.as_ref().zip(progress.as_mut()) {
                self.take_up_best(resumed, progress)?;
            }
            Ok(progress)
        })?;
        if let Some(comm) = job.ranks.0.filter(|_| progress.is_some()) {
            comm.broadcast_state(model, 0)?;
            match job.settings.habits.shard_optimizer {
                true => comm.scatter_state(gathered.as_ref(), optimizer)?,
                false => comm.broadcast_state(optimizer, 0)?,
            }
        }
        Ok(progress)
    }

    /// Starts a checkpoint, which is written while training goes on.
    pub fn save(&mut self, progress: &Progress, state: State<'_>) -> Result<()> {
        let (ranks, gathered) = (self.job.ranks, self.gather(state)?);
        ranks.on_first(|| self.start(progress, whole(state, gathered.as_ref())))
    }

    pub fn save_and_wait(
        &mut self,
        progress: &Progress,
        state: State<'_>,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<()> {
        let (ranks, gathered) = (self.job.ranks, self.gather(state)?);
        ranks.on_first(|| {
            let (folder, checkpoints) = self.files();
            on_event(Event::Saving { folder: &folder.checkpoints() });
            if let Err(error) = checkpoints.wait() {
                log::warn!("{error}; trying again with step {}", progress.last.step);
            }
            self.start(progress, whole(state, gathered.as_ref()))?;
            self.files().1.wait()
        })
    }

    /// Gives rank 0's model the selected weights, and saves it.
    pub fn save_model(
        &mut self,
        progress: &Progress,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<()> {
        let job = self.job;
        job.ranks.on_first(|| {
            if self.has_earlier_best(progress) {
                job.model.changing().load_state_dict(self.best.wait()?)?;
            }
            let (folder, _) = self.files();
            on_event(Event::Saving { folder: &folder.result(job.settings.habits.no_merge) });
            job.model.save(folder, job.settings.habits.no_merge, job.card(progress).as_ref())?;
            self.reach(Stage::Finished)
        })
    }

    fn reach(&mut self, stage: Stage) -> Result<()> {
        if let Some((folder, _)) = self.files.as_ref().filter(|_| self.stage != Some(stage)) {
            self.description.store(stage, folder)?;
            self.stage = Some(stage);
        }
        Ok(())
    }

    fn files(&mut self) -> &mut (&'a mut RunFolder, Checkpoints) {
        self.files.as_mut().expect("rank 0 has the folder")
    }

    fn start(&mut self, progress: &Progress, state: State<'_>) -> Result<()> {
        if self.has_earlier_best(progress) {
            let best = self.best.for_checkpoint()?;
            self.files().1.attach(best);
        }
        let (folder, checkpoints) = self.files();
        checkpoints.save(progress.last.step, &state, json!(progress))?;
        // Syncing only now hides the wait behind the device's copies.
        folder.sync_metrics()?;
        self.reach(Stage::Saved)
    }

    /// On rank 0, the state of a sharded optimizer.
    fn gather(&self, [_, (_, optimizer)]: State<'_>) -> Result<Option<Gathered>> {
        let Some(comm) = self.job.ranks.0 else { return Ok(None) };
        // A rank that has given up may have spoilt the last sums of the others.
        comm.barrier()?.wait()?;
        if self.job.settings.habits.shard_optimizer {
            comm.gather_state(optimizer)
        } else {
            Ok(None)
        }
    }
}

fn whole<'a>([model, (name, own)]: State<'a>, gathered: Option<&'a Gathered>) -> State<'a> {
    [model, (name, gathered.map_or(own, |gathered| gathered))]
}
