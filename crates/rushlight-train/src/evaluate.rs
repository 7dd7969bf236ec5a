//! A model's loss and measures on data.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use rushlight::nn::Module;
use rushlight::{DType, Device, Draft, Result, Tensor, autocast, no_grad};
use rushlight_models::ModelFiles;

use crate::data::Picked;
use crate::errors::{F16_RANGE, invalid};
use crate::grading::Judge;
use crate::memory::Division;
use crate::questions::Questions;
use crate::step::InFlight;
use crate::task::{Batch, Bounds, Model, Packer, Role, Set, Test, Trial};
use crate::{Evaluation, Event, Grading, Guidance, Loss, Reading, Sampling, Task};

/// The settings of [`evaluate`] and [`predict`](crate::predict). Start from [`EvalSettings::new`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EvalSettings {
    /// Each is a text file, a table, a folder of either or `hf:OWNER/NAME`; for an image model, a folder for each class.
    pub data: Vec<PathBuf>,
    /// How the data is read.
    pub reading: Reading,
    /// The rows whose tokens bound a pass, which changes only rounding. The default is as in training.
    pub batch: Option<usize>,
    /// Tokens in a row, with the same default as in training.
    pub seq: Option<usize>,
    /// The type to compute in. By default, the one that the device prefers.
    pub dtype: Option<DType>,
    /// Rounds the linear layers of the model's blocks to NF4 as they load.
    pub four_bits: bool,
    /// How a language model answers. Its `top_k` also has a classifier list so many of the likeliest labels.
    pub sampling: Sampling,
    /// The same seed gives the same answers.
    pub seed: u64,
    /// Has [`evaluate`] grade a language model's answers.
    pub grading: Grading,
    /// The teacher to measure the divergence from, or the β of preferences. A run's model has its run's.
    pub guidance: Guidance,
    /// The model that the rewards of preferences are relative to. By default, the one that the model's
    /// run started from, or else an adapter's base.
    pub reference: Option<PathBuf>,
}

impl EvalSettings {
    /// The default settings for evaluating on `data`.
    pub fn new(data: impl Into<PathBuf>) -> Self {
        Self {
            data: vec![data.into()],
            reading: Reading::default(),
            batch: None,
            seq: None,
            dtype: None,
            four_bits: false,
            sampling: Sampling::default(),
            seed: 0,
            grading: Grading::default(),
            guidance: Guidance::default(),
            reference: None,
        }
    }

    pub(crate) fn dtype_on(&self, device: &Device) -> DType {
        self.dtype.unwrap_or_else(|| device.info().fastest_dtype())
    }
}

/// Loads a model and scores the data as training would. With a grader, a language model also answers each
/// prompt, and the measures are `grade` and `cut_off`. The loss is then NaN, unless the grader is a built-in one and
/// each row has an answer to score.
pub fn evaluate(
    model: &ModelFiles,
    settings: &EvalSettings,
    device: &Device,
    mut on_event: impl FnMut(Event<'_>),
) -> Result<Evaluation> {
    let grading = &settings.grading;
    grading.check()?;
    let mut trial = Trial::open(Role::Evaluation, model, settings, &mut on_event)?;
    if !grading.is_on() {
        trial.notice_preferences(settings)?;
        return score(&trial.load(model, settings, device, &mut on_event)?, &mut on_event);
    }
    grading.check_task(trial.task)?;
    if settings.reference.is_some() || settings.guidance.beta.is_some() {
        return Err(invalid("a grader uses neither --reference nor --beta; evaluate twice"));
    }
    let mut questions = Questions::read(trial, settings, Picked::Filled, &mut on_event)?;
    grading.check_prompts(&questions.prompts)?;
    let judge = Judge::start(grading, Arc::default())?;
    // What only a grader reads would be refused as unused in a row to score.
    let has_loss = grading.grader.is_some()
        && questions.prompts.iter().all(|it| it.has_answer_turn)
        && settings.reading.task.is_none_or(|task| !task.is_of_preferences() && task != Task::Grpo);
    let (mut evaluation, grades) = if has_loss {
        let test = questions.trial.load(model, settings, device, &mut |_| {})?;
        let writer = test.model.as_own().expect("it writes text");
        (score(&test, &mut on_event)?, questions.grade(writer, judge, &mut on_event)?)
    } else {
        (
            Evaluation::without_loss(questions.prompts.len()),
            questions.grade(&questions.load_model(model, device)?, judge, &mut on_event)?,
        )
    };
    grades.add_to(&mut evaluation);
    Ok(evaluation)
}

fn score(
    Test { model, set, batch, dtype }: &Test,
    on_event: &mut dyn FnMut(Event<'_>),
) -> Result<Evaluation> {
    let rows = Vec::from_iter(0..set.count());
    let mut report = |done| on_event(Event::Evaluating { done, total: rows.len() });
    let scorer = Scorer::new(model, set, &rows, *batch, *dtype);
    let evaluation = scorer.score(&rows, &mut report)?.evaluation(set, &rows)?;
    if !evaluation.loss.is_finite() {
        let cause = match *dtype {
            DType::F16 => F16_RANGE,
            _ => "the model's weights are damaged, or its training diverged",
        };
        return Err(invalid(format_args!("the loss is not finite; {cause}")));
    }
    Ok(evaluation)
}

/// What a model made of some rows.
#[derive(Default)]
pub(crate) struct Scores {
    /// The sum.
    pub loss: f64,
    /// Each row's [`Loss::outputs`].
    pub outputs: Vec<Vec<f32>>,
}

impl Scores {
    /// The objective's figures, if these are the scores of `rows`.
    pub fn evaluation(self, set: &Set, rows: &[usize]) -> Result<Evaluation> {
        let scored = rows.iter().map(|&row| set.scored_in(row)).sum();
        let (loss, scored_noun) = (self.loss / scored as f64, set.scored_noun().into());
        let mut evaluation = Evaluation { loss, scored, scored_noun, ..Evaluation::default() };
        let outputs =
            Vec::from_iter(rows.iter().map(|&row| set.rows.in_all(row)).zip(self.outputs));
        set.objective.measure(&*set.rows.all, &outputs, &mut evaluation)?;
        Ok(evaluation)
    }
}

/// Takes rows through a model in eval mode.
pub(crate) struct Scorer<'a> {
    model: &'a Model,
    set: &'a Set,
    packer: Packer,
    bounds: Bounds,
    dtype: DType,
}

impl<'a> Scorer<'a> {
    /// For any of `rows`, in passes with about the tokens of at most `batch` of them.
    pub fn new(model: &'a Model, set: &'a Set, rows: &[usize], batch: usize, dtype: DType) -> Self {
        Self::within(
            model,
            set,
            rows,
            Bounds::of(batch, model.config(), Division::default()),
            dtype,
        )
    }

    pub fn within(
        model: &'a Model,
        set: &'a Set,
        rows: &[usize],
        bounds: Bounds,
        dtype: DType,
    ) -> Self {
        let packer = Packer::for_inference(&**set, rows, bounds);
        Self { model, set, packer, bounds, dtype }
    }

    /// Each size of pass that [`infer`](Self::infer) may have, the largest first.
    pub fn drafts(&self) -> Result<Vec<Draft>> {
        let device = self.model.device();
        let draft = |&room| {
            let batch = self.set.batch_like(room, device)?;
            device.draft(|| self.record(&batch).0)
        };
        self.packer.sizes().iter().rev().map(draft).collect()
    }

    /// Compiles each size of pass that [`infer`](Self::infer) may have.
    pub fn rehearse(&self) -> Result<()> {
        let device = self.model.device();
        self.packer.sizes().iter().rev().try_for_each(|&room| {
            let batch = self.set.batch_like(room, device)?;
            device.rehearse(|| self.record(&batch).0)
        })
    }

    /// The rank that scores each of `rows`.
    pub fn owners(&self, rows: &[usize]) -> Vec<usize> {
        let groups = self.bounds.inference_groups(rows);
        groups.flat_map(|group| self.bounds.share.owners(&**self.set, group)).collect()
    }

    /// Those of this rank's part of `rows`. `report` is told how many of that are done.
    pub fn score(&self, rows: &[usize], report: &mut dyn FnMut(usize)) -> Result<Scores> {
        let mut outputs = Vec::new();
        let keep = |_, own| {
            outputs.push(own);
            Ok(())
        };
        Ok(Scores { loss: self.infer(rows, report, keep)?, outputs })
    }

    /// Hands `take` each row of that part in order, with its outputs, and returns the sum of their losses.
    pub fn infer(
        &self,
        rows: &[usize],
        report: &mut dyn FnMut(usize),
        mut take: impl FnMut(usize, Vec<f32>) -> Result<()>,
    ) -> Result<f64> {
        let (device, mut in_flight) = (self.model.device(), InFlight::new());
        let (mut loss, mut done) = (0.0, 0);
        for group in self.bounds.inference_groups(rows) {
            let (mut passes, mut outputs) =
                (self.packer.own_passes(&**self.set, group).into_iter().peekable(), HashMap::new());
            while let Some(pass) = passes.next() {
                let (batch, mut width) = (self.set.batch(&pass, device)?, 0);
                let result = device.step(|| {
                    let result;
                    (result, width) = self.record(&batch);
                    result
                })?;
                in_flight.push(result.read()?, (pass, width));
                while let Some((result, (pass, width))) = in_flight.pop(passes.peek().is_none()) {
                    let mut values = result.to_vec::<f32>()?.into_iter();
                    loss += values.next().map_or(0.0, f64::from);
                    for piece in &pass.pieces {
                        // A preference is one item, however many of its tokens go through the head.
                        let items = piece.need.scored.min(self.set.scored_in(piece.row));
                        let own = Vec::from_iter(values.by_ref().take(items * width));
                        outputs.insert((piece.row, piece.part), own);
                    }
                    done += pass.pieces.iter().filter(|piece| piece.part == 0).count();
                    report(done);
                }
            }
            let share = self.bounds.share;
            for row in share.deal(&**self.set, group).swap_remove(share.rank) {
                take(
                    row,
                    (0..).map_while(|part| outputs.remove(&(row, part))).flatten().collect(),
                )?;
            }
        }
        Ok(loss)
    }

    /// The loss followed by the outputs, and how many of those a scored item has.
    fn record(&self, batch: &Batch) -> (Tensor, usize) {
        let _mode = self.model.scoped_eval();
        let Loss { sum, outputs } = no_grad(|| autocast(self.dtype, || self.model.loss(batch)));
        let width = outputs.as_ref().map_or(0, |outputs| outputs.shape().iter().skip(1).product());
        let flat =
            [sum].into_iter().chain(outputs).map(|it| it.to(DType::F32).reshape([it.numel()]));
        (Tensor::cat(&Vec::from_iter(flat), 0), width)
    }
}
