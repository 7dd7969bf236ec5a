//! A benchmark's random model and inputs.

use std::sync::Arc;

use rushlight::{Device, Result};
use rushlight_models::random::random;
use rushlight_models::{ImagePreprocessor, ModelConfig, ModelKind, Room, Row, Tokens};

use super::{BenchSettings, CLIP, WEIGHT_DECAY, is_cpu};
use crate::feed::Feed;
use crate::memory::{Demand, Planned};
use crate::objective::erased::{AnyObjective, erase};
use crate::objectives::{Classify, ClassifyImages, ImageBatch, Language, even_tokens};
use crate::passes::{Bounds, Packer, Share, check_rows, check_shape};
use crate::settings::{Sharded, Stepping};
use crate::task::{Model, Set, StepInput, check_fp8, check_trainable, for_training, fp8_layers};
use crate::{Examples, Loss, Objective, PassRows, Reader, Start, Unit, trace_file};

/// Rows without end, all of one size.
#[derive(Clone, Copy)]
pub(super) struct RandomRows {
    /// In a step.
    pub batch: usize,
    kind: Kind,
    vocabulary: u64,
    classes: u64,
}

#[derive(Clone, Copy)]
enum Kind {
    Windows(usize),
    Texts(usize),
    Images([usize; 2]),
}

/// What a benchmark steps through.
pub(super) struct RandomJob {
    pub model: Model,
    pub rows: RandomRows,
    set: Set,
    pub planned: Planned,
    pub stepping: Stepping,
}

impl RandomJob {
    pub fn new(config: &ModelConfig, settings: &BenchSettings, device: &Device) -> Result<Self> {
        if let Some(trace) = &settings.profile {
            trace_file::check(trace, device)?;
        }
        let mut config = config.clone().dropout(0.0);
        if matches!(config.kind(), ModelKind::TokenClassifier | ModelKind::Embedder) {
            config = config.with_kind(ModelKind::TextClassifier)?;
        }
        if config.kind() != ModelKind::CausalLm && config.label_names().len() < 2 {
            config = config.labels(["0", "1"]);
        }
        let rows = RandomRows::new(&config, settings, device)?;
        let dtype = settings.dtype.unwrap_or_else(|| device.info().fastest_dtype());
        check_fp8(settings.fp8, dtype, device)?;
        let config = config.four_bits(settings.four_bits).fp8_layers(fp8_layers(settings.fp8));
        check_trainable(&config, settings.lora.as_ref())?;
        let config = &for_training(config, settings.lora.as_ref(), dtype);
        let stepping =
            Stepping { weight_decay: WEIGHT_DECAY, clip: CLIP, dtype, is_fp8: settings.fp8 };
        let set = Set::whole(rows.objective().into(), Arc::new(rows), rows.batch);
        let packer = |division| {
            let bounds = Bounds::of(rows.batch, Some(config), division);
            Packer::for_training(&rows, 1, |step| rows.of_step(step), bounds, true)
        };
        let demand = Demand {
            config,
            has_lora: settings.lora.is_some(),
            is_drawn: true,
            stepping,
            training: &set,
            packer: &packer,
            validation: None,
            batch: rows.batch,
            rows: rows.batch,
            recompute: settings.recompute,
            limit: settings.memory,
            share: Share::ALL,
            writes_answers: false,
            sharded: Sharded::Nothing,
            saves_checkpoints: false,
            saves_model: false,
            keeps_best: false,
            stored: None,
            unforeseen: 0,
        };
        let mut planned = demand.plan(device)?;
        let mut model = planned.build(
            &demand,
            config,
            |_| true,
            device,
            |it| Model::new(&set.objective, Some(it), None, dtype, device),
        )?;
        if settings.lora.is_some() {
            model.keep_adapter_apart()?;
        }
        Ok(Self { model, rows, set, planned, stepping })
    }

    pub fn feed(&self) -> Feed {
        let (random, set, packer) = (self.rows, self.set.clone(), self.planned.packer.clone());
        let device = self.model.device().clone();
        Feed::start(self.model.device(), move |step| {
            let rows = random.of_step(step);
            let batches =
                packer.split(&random, &rows).into_iter().map(|pass| set.batch(&pass, &device));
            let (batches, scored) =
                (batches.collect::<Result<_>>()?, rows.len() * random.scored_in(0));
            Ok(StepInput { batches, scored, rows })
        })
    }
}

impl RandomRows {
    fn new(config: &ModelConfig, settings: &BenchSettings, device: &Device) -> Result<Self> {
        let (batch, seq) = if is_cpu(device) { (4, 256) } else { (32, 1024) };
        let batch = settings.batch.unwrap_or(batch);
        let seq = || check_shape(batch, settings.seq, seq, config);
        let kind = match config.kind() {
            ModelKind::ImageClassifier => {
                check_rows(batch, 1)?;
                Kind::Images(ImagePreprocessor::of(config)?.size())
            }
            ModelKind::CausalLm => Kind::Windows(seq()?),
            _ => Kind::Texts(seq()?),
        };
        let (vocabulary, classes) =
            (config.vocabulary_size() as u64, config.label_names().len() as u64);
        Ok(Self { batch, kind, vocabulary, classes })
    }

    pub fn seq(&self) -> Option<usize> {
        match self.kind {
            Kind::Windows(seq) | Kind::Texts(seq) => Some(seq),
            Kind::Images(_) => None,
        }
    }

    fn objective(&self) -> Box<dyn AnyObjective> {
        match self.kind {
            Kind::Windows(_) => erase(Random(Language, |rows, pass, device| {
                let seq = rows.scored_in(0);
                let window = |row| Row::next_tokens(rows.ids(row, seq + 1).map(|id| (id, true)));
                even_tokens(
                    &Vec::from_iter(pass.rows().map(window)),
                    [pass.room.tokens / seq, seq],
                    device,
                )
            })),
            Kind::Texts(_) => erase(Random(Classify::default(), |rows, pass, device| {
                let seq = rows.seq().unwrap_or(0);
                let text = |row| Row::labelled(rows.ids(row, seq).collect(), rows.class(row));
                Tokens::pack(&Vec::from_iter(pass.rows().map(text)), pass.room, device)
                    .with_longest_row(seq)
            })),
            Kind::Images(_) => erase(Random(ClassifyImages::default(), |rows, pass, device| {
                let Kind::Images(size) = rows.kind else { unreachable!("it was matched") };
                let classes =
                    pass.rows().filter_map(|row| rows.class(row)).map(|class| class as i64);
                ImageBatch::of_noise(size, classes.collect(), device)
            })),
        }
    }

    fn of_step(&self, step: usize) -> Vec<usize> {
        Vec::from_iter(step * self.batch..(step + 1) * self.batch)
    }

    fn seed(&self, row: usize) -> u64 {
        random((row / self.batch) as u64, (row % self.batch) as u64)
    }

    fn ids(&self, row: usize, count: usize) -> impl Iterator<Item = u32> {
        let seed = self.seed(row);
        (0..count as u64).map(move |at| (random(seed, at) % self.vocabulary) as u32)
    }
}

impl Examples for RandomRows {
    fn count(&self) -> usize {
        usize::MAX
    }

    fn scored_in(&self, _: usize) -> usize {
        if let Kind::Windows(seq) = self.kind { seq } else { 1 }
    }

    fn even_need(&self) -> Option<Room> {
        Some(Room { tokens: self.seq().unwrap_or(1), scored: self.scored_in(0) })
    }

    fn unit(&self) -> Unit {
        if self.seq().is_some() { Unit::Tokens } else { Unit::Images }
    }

    fn class(&self, row: usize) -> Option<usize> {
        self.seed(row).checked_rem(self.classes).map(|class| class as usize)
    }
}

/// An objective on batches that a function makes of random rows.
struct Random<O: Objective>(O, fn(&RandomRows, &PassRows, &Device) -> O::Batch);

impl<O: Objective> Objective for Random<O> {
    type Data = RandomRows;
    type Model = O::Model;
    type Batch = O::Batch;

    fn read(&mut self, _: &mut Reader<'_>) -> Result<RandomRows> {
        unreachable!("a benchmark reads no data")
    }

    fn model(&self, start: &Start<'_>) -> Result<O::Model> {
        self.0.model(start)
    }

    fn collate(&self, rows: &RandomRows, pass: &PassRows, device: &Device) -> Result<O::Batch> {
        Ok(self.1(rows, pass, device))
    }

    fn loss(&self, model: &O::Model, batch: &O::Batch) -> Loss {
        self.0.loss(model, batch)
    }
}
