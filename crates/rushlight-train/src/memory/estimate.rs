//! What a run needs under one choice, from its steps as a stand-in for the device records them.

use std::sync::Mutex;
use std::thread;

use rushlight::comm::DataParallel;
use rushlight::nn::Module;
use rushlight::{DType, Device, Draft, PlannedStep, Result, Sharding, sharded};
use rushlight_models::Room;

use super::Demand;
use super::choice::Choice;
use crate::passes::{Bounds, Packer};
use crate::scorer::Scorer;
use crate::settings::Sharded;
use crate::step::Stepper;
use crate::task::Model;

/// The step that runs, and those whose batches wait for it.
const FED_STEPS: u64 = 3;
/// With CUDA a plan keeps a copy of small inputs and results, up to this much.
const MOST_STAGED_BYTES: u64 = 16 << 20;
/// Those that give the weights, the adapters, the optimizer's state and the sums their first values.
const PLANS_OF_FIRST_VALUES: u64 = 4;
/// The passes whose own tensors may be there at once.
const PASSES_IN_FLIGHT: u64 = 2;

/// Which of a run's passes are looked at.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Extent {
    /// That is quick, and mostly enough to know that a choice does not fit.
    Largest,
    All,
}

/// A run under one choice, recorded but not planned.
pub(super) struct Sketch {
    /// The largest first. A pass of training comes with its size.
    drafts: Vec<(Option<Room>, Draft)>,
    saving: Option<Draft>,
    /// See [`Demand::holders`].
    holders: u64,
    /// What stays on the device all through.
    pub resident: u64,
    pub model_bytes: u64,
    /// The most that is on the device while the model loads.
    loading: u64,
    fed: u64,
    host: u64,
    /// The least and the most that a step's answers take while they are written.
    answering: [u64; 2],
}

/// What a run needs, with the plans of its steps.
pub(super) struct Estimate {
    pub steps: Vec<(Option<Room>, PlannedStep)>,
    pub device_bytes: u64,
    pub host_bytes: u64,
    /// That of the largest pass.
    pub scratch_bytes: u64,
    /// What stays on the device while answers are written, and the least and the most that they take.
    pub beside_answers: u64,
    pub answering: [u64; 2],
}

impl Sketch {
    pub fn of(
        demand: &Demand<'_>,
        choice: &Choice,
        packer: &Packer,
        extent: Extent,
        device: &Device,
    ) -> Result<Self> {
        let stand_in = &device.stand_in();
        let config = choice.apply(demand.config, stand_in);
        let ranks = Sharding::planned(demand.share.rank, demand.share.ranks);
        let model = sharded((demand.sharded == Sharded::Weights).then_some(&ranks), || {
            Model::new(
                &demand.training.objective,
                Some(&config),
                None,
                demand.stepping.dtype,
                stand_in,
            )
        })?;
        let model_bytes = stand_in.stats().live_bytes();
        let visitor = match model.network.pretrained() {
            Some(own) if stand_in.stats().host_bytes() > 0 || model.is_sharded() => {
                own.largest_starting_weight(demand.is_drawn)? as u64
            }
            _ => 0,
        };
        let loading = model_bytes + demand.unforeseen + visitor + visitor / 8;
        model.train();
        let parallel =
            if ranks.ranks() > 1 { Some(DataParallel::planned(&ranks, &model)?) } else { None };
        let mut stepper =
            Stepper::among(parallel, demand.sharded, &model, demand.stepping, choice.optimizer)?
                .updates_apart(packer.updates_apart());
        let batch = |room| demand.training.batch_like(room, stand_in);
        let largest = *packer.sizes().last().expect("there is a size");
        let mut drafts = Vec::new();
        let count = if extent == Extent::All { usize::MAX } else { 1 };
        for &room in packer.sizes().iter().rev().take(count) {
            drafts.push((Some(room), stepper.draft_pass(batch(room)?, packer.adds_up())?));
        }
        if packer.adds_up() {
            let last = if packer.updates_apart() { None } else { Some(batch(largest)?) };
            drafts.insert(1, (None, stepper.draft_update(last)?));
        }
        if let Some(set) = demand.validation
            && extent == Extent::All
            && set.has_loss()
        {
            let bounds =
                Bounds::of(demand.batch, Some(demand.config), choice.division).among(demand.share);
            let rows = Vec::from_iter(0..set.count());
            let scorer = Scorer::within(&model, set, &rows, bounds, demand.stepping.dtype);
            drafts.extend(scorer.drafts()?.into_iter().map(|draft| (None, draft)));
        }
        let saved = if demand.saves_model { model.largest_saved_work()? } else { None };
        let saving = saved.map(|weight| stand_in.draft(|| weight)).transpose()?;

        let answering = answering_bytes(demand, &model, device)?;

        let stats = stand_in.stats();
        let (mut resident, mut host) = (stats.live_bytes() + demand.unforeseen, stats.host_bytes());
        let trained = (model.whole_trainable()? * DType::F32.size()) as u64;
        if demand.saves_checkpoints {
            // The weights and their two moments are copied to the host, to be written from there, and
            // the best weights wait there too. Shares go to the disk one at a time.
            let is_host = device.info().kind() == "cpu";
            *(if is_host { &mut resident } else { &mut host }) +=
                (3 + u64::from(demand.keeps_best)) * trained;
        }
        let fed = FED_STEPS * packer.usual_passes() as u64 * batch(largest)?.bytes();
        let holders = demand.holders() as u64;
        Ok(Self { drafts, saving, holders, resident, model_bytes, loading, fed, host, answering })
    }

    /// Plans the steps on all cores. It stops once they are known to need more than `room`.
    pub fn estimate(self, device: &Device, room: u64) -> Result<Estimate> {
        let Sketch { drafts, saving, holders, resident, loading, fed, host, answering, .. } = self;
        let cores = thread::available_parallelism().map_or(1, usize::from).min(drafts.len());
        let waiting = Mutex::new(drafts.into_iter().enumerate());
        let next = || waiting.lock().expect("taking does not panic").next();
        let work = || -> Result<Vec<_>> {
            let mut done = Vec::new();
            while let Some((number, (size, draft))) = next() {
                let step = device.plan(draft)?;
                if resident.saturating_add(step.scratch_bytes()) > room {
                    while next().is_some() {}
                }
                done.push((number, (size, step)));
            }
            Ok(done)
        };
        let mut steps = thread::scope(|scope| {
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
            let others = Vec::from_iter((1..cores).filter_map(spawn));
            let mut all = work()?;
            for other in others {
                all.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
            }
            Ok::<_, rushlight::Error>(all)
        })?;
        steps.sort_by_key(|&(number, _)| number);
        let steps = Vec::from_iter(steps.into_iter().map(|(_, step)| step));

        let most =
            |of: fn(&PlannedStep) -> u64| steps.iter().map(|(_, it)| of(it)).max().unwrap_or(0);
        let staged: u64 =
            steps.iter().map(|(_, it)| it.passing_bytes().min(MOST_STAGED_BYTES)).sum();
        let staged = match device.info().backend() {
            "cuda" => staged + PLANS_OF_FIRST_VALUES * resident.min(MOST_STAGED_BYTES),
            _ => 0,
        };
        let stepping = most(PlannedStep::scratch_bytes)
            .saturating_add(PASSES_IN_FLIGHT * most(PlannedStep::passing_bytes) + fed);
        let saving = saving.map(|draft| device.plan(draft)).transpose()?;
        // Its result, and this rank's part of a weight of that size that must come from the host.
        let saving = saving
            .map_or(0, |it| it.scratch_bytes() + it.passing_bytes() + it.passing_bytes() / holders);
        Ok(Estimate {
            device_bytes: (resident + staged)
                .saturating_add(stepping.max(saving).max(answering[0]))
                .max(loading),
            host_bytes: host.saturating_add(most(PlannedStep::host_bytes)),
            scratch_bytes: steps[0].1.scratch_bytes(),
            beside_answers: resident + staged,
            answering,
            steps,
        })
    }
}

/// For a step of GRPO that has the longest prompts. Steps and answers take turns in the same memory.
fn answering_bytes(demand: &Demand<'_>, model: &Model, device: &Device) -> Result<[u64; 2]> {
    let rows = &demand.training.rows;
    let Some((prompts, model)) = rows.prompts().zip(model.network.language()) else {
        return Ok([0; 2]);
    };
    let mut lengths = Vec::from_iter(rows.own_prompts().map(|prompt| prompt.tokens.len()));
    lengths.sort_unstable();
    let longest = lengths.into_iter().rev().take(demand.share.capacity(demand.rows));
    let lengths = longest.flat_map(|length| std::iter::repeat_n(length, prompts.generations));
    let settings = prompts.writing(demand.stepping.dtype);
    model.generating_bytes(&Vec::from_iter(lengths.take(settings.batch)), &settings, device)
}
