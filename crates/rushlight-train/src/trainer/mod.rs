//! Sets a run up, from its settings or from a checkpoint.

mod checkpoint;
mod profiling;
mod run;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use rushlight::nn::Module;
use rushlight::{DType, Device, Result};
use rushlight_models::{CausalLm, ModelConfig, ModelFiles, Tokenizer};

use self::run::{Progress, Run};
use crate::errors::invalid;
use crate::order::Order;
use crate::run_folder::RunFolder;
use crate::windows::{Batch, BatchShape, DEFAULT_SEQ, Windows};
use crate::{Event, Length, Metrics, Speed, TrainSettings, Validation, trace_file};

const AUTO_VALIDATION_SHARE: f64 = 0.05;
const AUTO_VALIDATION_TOKENS: usize = 1 << 16;

/// How a run ended.
#[must_use]
pub enum Ended {
    /// Every step is taken and the model is saved.
    Finished(Box<Trained>),
    /// [`TrainSettings::interrupt`] was set, and [`TrainSettings::resume`] continues from here.
    Interrupted {
        /// The last step, of which a checkpoint is saved.
        step: usize,
    },
}

/// A finished run.
#[non_exhaustive]
pub struct Trained {
    /// The trained model, in eval mode.
    pub model: CausalLm,
    /// Its tokenizer.
    pub tokenizer: Tokenizer,
    /// The Hugging Face folder that both were saved in.
    pub folder: PathBuf,
    /// The last step's metrics.
    pub last: Metrics,
    /// How many steps were passed over because they were not finite.
    pub skipped_steps: usize,
    /// The steady speed, unless a resumed run had no step left to take.
    pub speed: Option<Speed>,
}

/// Trains a language model on text, and writes `metrics.jsonl`, `checkpoints/` and `model/` to the
/// run's folder.
///
/// A folder that already holds a run is refused, unless the settings say to resume it. A step whose
/// loss or gradient is not finite changes no weight and ends the run with an error, unless the
/// settings say to pass over it.
pub fn train(
    model: &ModelFiles,
    settings: &TrainSettings,
    device: &Device,
    mut on_event: impl FnMut(Event<'_>),
) -> Result<Ended> {
    // The cheap checks come first, so that a mistake is found before the weights are downloaded.
    settings.check()?;
    let mut folder = RunFolder::claim(&settings.out, settings.resume)?;
    settings.profile.as_deref().map_or(Ok(()), |trace| trace_file::check(trace, device))?;
    let mut job = Job::load(model, settings, device)?;
    let (Progress { last, skipped_steps }, speed) = if folder.has_only_model() {
        (job.take_up_finished(&folder, &mut on_event)?, None)
    } else {
        Run::start(&job, &mut folder, &mut on_event)?.complete()?
    };
    if last.step < job.steps {
        return Ok(Ended::Interrupted { step: last.step });
    }
    let Job { model, tokenizer, .. } = job;
    model.eval();
    let folder = folder.model();
    Ok(Ended::Finished(Box::new(Trained { model, tokenizer, folder, last, skipped_steps, speed })))
}

/// The model and the data of a run, and its settings with the defaults filled in.
struct Job<'a> {
    settings: &'a TrainSettings,
    model: CausalLm,
    tokenizer: Tokenizer,
    windows: Windows,
    validation: Option<Windows>,
    shape: BatchShape,
    dtype: DType,
    steps: usize,
    eval_every: usize,
}

impl<'a> Job<'a> {
    fn load(files: &ModelFiles, settings: &'a TrainSettings, device: &Device) -> Result<Self> {
        let mut config = ModelConfig::load(files)?;
        if let Some(probability) = settings.dropout {
            config = config.dropout(probability);
        }
        let shape = BatchShape::new(settings.batch, settings.seq, DEFAULT_SEQ, &config)?;
        let tokenizer = Tokenizer::load(files)?;
        let (windows, validation) = read_data(settings, &tokenizer, &config, shape)?;
        let epoch = windows.count().div_ceil(settings.rows());
        let (steps, eval_every) = match settings.length {
            Length::Steps(steps) => (steps, steps),
            Length::Epochs(epochs) => (epochs.saturating_mul(epoch), epoch),
        };
        if let Some(warmup) = settings.warmup.filter(|&warmup| warmup >= steps) {
            log::warn!(
                "the run's {steps} steps end within its warm-up of {warmup}, before --lr is reached"
            );
        }
        let eval_every = settings.eval_every.unwrap_or(eval_every);
        let dtype = settings.dtype.unwrap_or_else(|| device.info().preferred_dtype());

        device.seed(settings.seed);
        let model = if settings.from_scratch {
            CausalLm::new(&config, device)?
        } else {
            CausalLm::load(&config, files, device)?
        };
        model.train();
        Ok(Self {
            settings,
            model,
            tokenizer,
            windows,
            validation,
            shape,
            dtype,
            steps,
            eval_every,
        })
    }

    /// Takes the model of a finished run whose checkpoints have been deleted.
    fn take_up_finished(
        &mut self,
        folder: &RunFolder,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Progress> {
        let (last, skipped_steps) = folder.finished(self.steps)?;
        log::warn!("the run has no checkpoint left, so its settings and data were not compared");
        let files = ModelFiles::folder(folder.model())?;
        self.model = CausalLm::load(self.model.config(), &files, self.model.device())?;
        on_event(self.started(self.steps)?);
        Ok(Progress { last, skipped_steps })
    }

    fn started(&self, done: usize) -> Result<Event<'static>> {
        Ok(Event::Started {
            parameters: self.model.num_parameters()?,
            train_tokens: self.windows.scored(),
            validation_tokens: self.validation.as_ref().map_or(0, Windows::scored),
            steps: self.steps,
            done,
            rows: self.settings.rows(),
            seq: self.shape.seq,
        })
    }

    /// The batches of each step after the first `done`.
    fn batches_after(&self, done: usize) -> impl Iterator<Item = Vec<Batch>> + Send {
        let (settings, windows, device) = (self.settings, &self.windows, self.model.device());
        let seed = settings.shuffle.then_some(settings.seed);
        let mut order = Order::new(windows.count(), settings.rows(), seed);
        (done..self.steps).map(move |step| {
            let mut batches: Vec<_> = windows.batches(order.windows(step), device).collect();
            if batches.len() == 1 && settings.accumulate > 1 && order.steps_per_epoch() > 1 {
                // A lone batch at an epoch's end would need a plan of its own.
                batches.push(windows.batch(&[], device));
            }
            batches
        })
    }

    /// The windows to evaluate on after `step`, if that is due.
    fn validation_after(&self, step: usize) -> Option<&Windows> {
        self.validation
            .as_ref()
            .filter(|_| step == self.steps || step.is_multiple_of(self.eval_every))
    }
}

/// The windows to train on, and those to evaluate on.
fn read_data(
    settings: &TrainSettings,
    tokenizer: &Tokenizer,
    config: &ModelConfig,
    shape: BatchShape,
) -> Result<(Windows, Option<Windows>)> {
    let mut windows = Windows::read(&settings.data, tokenizer, config, shape)?;
    let scored = windows.scored();
    let share = |fraction: f64| (scored as f64 * fraction).ceil() as usize;
    let held_out = match &settings.validation {
        Validation::Data(path) => {
            return Ok((windows, Some(Windows::read(path, tokenizer, config, shape)?)));
        }
        Validation::Auto => share(AUTO_VALIDATION_SHARE).min(AUTO_VALIDATION_TOKENS),
        Validation::Fraction(fraction) => share(*fraction),
    };
    if held_out >= scored {
        return Err(invalid(format_args!(
            "{} is too short: validation leaves none of its {scored} tokens to train on; add text, or lower --val-fraction",
            settings.data.display()
        )));
    }
    let validation = (held_out > 0).then(|| windows.split_off(held_out));
    Ok((windows, validation))
}
