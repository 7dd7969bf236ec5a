//! What the trainer asks of a task: its data, its model, its loss and its measures.

pub(crate) mod erased;
mod pretrained;
mod reader;

use std::any::Any;
use std::ops::RangeInclusive;

use rushlight::comm::{Communicator, ReduceOp};
use rushlight::nn::Module;
use rushlight::{DType, Device, Error, Result, StepOutput, Tensor, no_grad};
use rushlight_models::{
    CausalLm, Embedder, ImageClassifier, Model, ModelConfig, ModelFiles, TextClassifier,
    TokenClassifier,
};
use serde_json::{Map, Value};

pub(crate) use self::pretrained::{Preprocessor, Pretrained};
pub use self::reader::Reader;
pub(crate) use self::reader::Role;
use crate::errors::invalid;
use crate::passes::Packer;
use crate::settings::Stepping;
use crate::{Evaluation, Examples, Measure, PassRows};

/// A task for [`train_with`](crate::train_with), which adds the split, the order, the optimizer,
/// evaluation, the best weights, checkpoints, resuming and the report.
///
/// The built-in [`objectives`](crate::objectives) implement it too, and one of your own can hand any
/// of its methods on to theirs.
pub trait Objective: Send + Sync + 'static {
    /// The rows of one data set. A `Vec` is such.
    type Data: Examples;
    /// What is trained.
    type Model: Trainable;
    /// The tensors of one pass.
    type Batch: StepOutput + Send + 'static;

    /// Reads the training data, and is called again for validation data that has files of its own.
    fn read(&mut self, reader: &mut Reader<'_>) -> Result<Self::Data>;

    /// Builds the model, after the data is read.
    fn model(&self, start: &Start<'_>) -> Result<Self::Model>;

    /// Makes the batch of some rows. It runs on a worker, and should only make tensors of host values.
    fn collate(&self, data: &Self::Data, pass: &PassRows, device: &Device) -> Result<Self::Batch>;

    /// The loss of a batch, in training and in evaluation alike.
    fn loss(&self, model: &Self::Model, batch: &Self::Batch) -> Loss;

    /// Completes the batches of a training step with what needs the model, or all of the step.
    fn prepare(
        &self,
        _data: &Self::Data,
        _model: &Self::Model,
        _batches: &mut [&mut Self::Batch],
        _step: &WholeStep<'_>,
    ) -> Result<()> {
        Ok(())
    }

    /// Adds measures to an evaluation, from each evaluated row's number and its [`Loss::outputs`].
    /// The first measure selects the best weights.
    fn measure(
        &self,
        _data: &Self::Data,
        _outputs: &[(usize, Vec<f32>)],
        _evaluation: &mut Evaluation,
    ) -> Result<()> {
        Ok(())
    }

    /// How many [`Loss::outputs`] a scored item has, if their sums over a training step are to be
    /// [summarized](Self::summarize). Filler must then have zeros.
    fn summed_outputs(&self) -> usize {
        0
    }

    /// What a step's metrics say beside its loss, from those sums.
    fn summarize(&self, _sums: &[f64]) -> Vec<Measure> {
        Vec::new()
    }

    /// What [`predict`](crate::predict) says of a row with these [`Loss::outputs`].
    fn predict(
        &self,
        _data: &Self::Data,
        _row: usize,
        _outputs: &[f32],
    ) -> Result<Map<String, Value>> {
        Err(invalid("the objective makes no predictions"))
    }

    /// For the settings that are left unsaid. `config` is that of a Hugging Face model.
    fn defaults(&self, _config: Option<&ModelConfig>) -> Defaults {
        Defaults::default()
    }

    /// Its own settings. A run resumes only while they stay the same.
    fn describe(&self) -> Value {
        Value::Null
    }
}

/// What an [`Objective`] makes of a batch.
pub struct Loss {
    /// The sum over the batch's scored items. The trainer divides by [their number](Examples::scored_in).
    pub sum: Tensor,
    /// `[scored items, ..]` in the batch's order, for measures and predictions.
    pub outputs: Option<Tensor>,
}

impl From<Tensor> for Loss {
    fn from(sum: Tensor) -> Self {
        Self { sum, outputs: None }
    }
}

/// The settings that depend on the task.
#[derive(Clone, Debug)]
pub struct Defaults {
    /// Rows in a batch.
    pub batch: usize,
    /// The peak learning rate.
    pub lr: f64,
    /// The same with LoRA.
    pub lora_lr: f64,
    /// A run takes the fewest of these that reach 200 steps.
    pub epochs: RangeInclusive<usize>,
    /// What takes the place of the dropout rates in a Hugging Face model's config.
    pub dropout: Option<f64>,
}

impl Default for Defaults {
    fn default() -> Self {
        Self { batch: 32, lr: 1e-3, lora_lr: 1e-3, epochs: 3..=20, dropout: None }
    }
}

/// A model that an [`Objective`] trains. For a module of your own, an empty `impl` is enough: its
/// weights are saved as `model/model.safetensors`.
pub trait Trainable: Module + Any + Send + Sync {
    /// The Hugging Face model that this is. The trainer then saves it as a folder, or as an adapter.
    fn pretrained(&self) -> Option<&Model> {
        None
    }

    /// The language model that this is or holds, which then answers prompts.
    fn language(&self) -> Option<&CausalLm> {
        None
    }

    /// What else decides its result, such as a teacher. A run resumes only while that stays the same.
    fn describe(&self) -> Value {
        Value::Null
    }
}

impl Trainable for CausalLm {
    fn pretrained(&self) -> Option<&Model> {
        Some(self)
    }

    fn language(&self) -> Option<&CausalLm> {
        Some(self)
    }
}

macro_rules! pretrained {
    ($($kind:ty),+) => {$(
        impl Trainable for $kind {
            fn pretrained(&self) -> Option<&Model> {
                Some(self)
            }
        }
    )+};
}

pretrained!(TextClassifier, TokenClassifier, Embedder, ImageClassifier);

/// What a model is built from.
pub struct Start<'a> {
    pub(crate) device: &'a Device,
    pub(crate) config: Option<&'a ModelConfig>,
    /// Without them, the weights are random.
    pub(crate) weights: Option<&'a ModelFiles>,
    /// The type that the run computes in.
    pub(crate) dtype: DType,
}

impl Start<'_> {
    /// The device, whose random numbers are seeded.
    pub fn device(&self) -> &Device {
        self.device
    }

    /// The run's Hugging Face model, such as a [`CausalLm`], with the run's LoRA and its plan for memory.
    pub fn pretrained<M: TryFrom<Model, Error = Error>>(&self) -> Result<M> {
        let config =
            self.config.ok_or_else(|| invalid("the objective needs a Hugging Face model"))?;
        M::try_from(match self.weights {
            Some(files) => Model::load(config, files, self.device)?,
            None => Model::new(config, self.device)?,
        })
    }
}

/// A training step over all its passes and ranks, for [`Objective::prepare`].
pub struct WholeStep<'a> {
    /// The rows of all ranks.
    pub rows: &'a [usize],
    pub(crate) stepping: Stepping,
    pub(crate) device: &'a Device,
    pub(crate) comm: Option<&'a Communicator>,
    pub(crate) packer: &'a Packer,
}

impl WholeStep<'_> {
    /// Whether no other rank has a part in it.
    pub fn is_alone(&self) -> bool {
        self.comm.is_none()
    }

    /// Computes a result in the step's precision, without gradients.
    pub fn forward(&self, record: impl FnOnce() -> Tensor) -> Result<Tensor> {
        self.device.step(|| no_grad(|| self.stepping.in_precision(record)))
    }

    /// This rank's share of all `other` rows, in passes of the run's sizes.
    pub(crate) fn passes_over(&self, other: &dyn Examples) -> Vec<PassRows> {
        self.packer.own_passes(other, &Vec::from_iter(0..other.count()))
    }

    /// The sum of each rank's `own`. All ranks call this together.
    pub fn sum_over_ranks(&self, own: &Tensor) -> Result<Tensor> {
        match self.comm {
            Some(comm) => comm.all_reduce(own, ReduceOp::Sum)?.ordered(),
            None => Ok(own.clone()),
        }
    }
}
