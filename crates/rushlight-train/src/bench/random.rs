//! A benchmark's random model and inputs.

use rushlight::{Device, Result};
use rushlight_models::random::random;
use rushlight_models::{ImagePreprocessor, ModelConfig, ModelKind, Room, Row};

use super::{BenchSettings, CLIP, WEIGHT_DECAY, is_cpu};
use crate::memory::{Demand, Planned};
use crate::step::Stepping;
use crate::task::{
    Batch, Bounds, Content, Examples, Model, Packer, PassRows, StepInput, check_fp8, check_rows,
    check_shape, check_trainable, dtype_or_default, for_training,
};
use crate::trace_file;

/// Rows without end, all of one size.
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
    pub planned: Planned,
    pub stepping: Stepping,
}

impl RandomJob {
    pub fn new(config: &ModelConfig, settings: &BenchSettings, device: &Device) -> Result<Self> {
        settings.profile.as_deref().map_or(Ok(()), |trace| trace_file::check(trace, device))?;
        let mut config = config.clone().dropout(0.0);
        if config.kind() != ModelKind::CausalLm && config.label_names().is_empty() {
            config = config.labels(["0", "1"]);
        }
        let rows = RandomRows::new(&config, settings, device)?;
        let dtype = dtype_or_default(settings.dtype, device);
        check_fp8(settings.fp8, dtype, device)?;
        let config = config.four_bits(settings.four_bits);
        check_trainable(&config, settings.lora.as_ref())?;
        let config = &for_training(config, settings.lora.as_ref(), dtype);
        let stepping =
            Stepping { weight_decay: WEIGHT_DECAY, clip: CLIP, dtype, is_fp8: settings.fp8 };
        let packer = |division| {
            let bounds = Bounds::of(rows.batch, config, division);
            Packer::for_training(&rows, 1, |step| rows.of_step(step), bounds, true)
        };
        let demand = Demand {
            config,
            has_lora: settings.lora.is_some(),
            stepping,
            training: &rows,
            packer: &packer,
            validation: None,
            batch: rows.batch,
            rows: rows.batch,
            recompute: settings.recompute,
            limit: settings.memory,
            ranks: 1,
            is_sharded: false,
            saves_checkpoints: false,
            saves_model: false,
            stored: None,
            unforeseen: 0,
        };
        let mut planned = demand.plan(device)?;
        let mut model =
            planned.build(&demand, config, |_| true, device, |it| Model::new(it, None, device))?;
        if settings.lora.is_some() {
            model.keep_adapter_apart()?;
        }
        Ok(Self { model, rows, planned, stepping })
    }

    pub fn input(&self, step: usize) -> Result<StepInput> {
        let (rows, device) = (self.rows.of_step(step), self.model.device());
        let passes = self.planned.packer.split(&self.rows, &rows);
        let batches = passes.iter().map(|pass| self.rows.batch(pass, device));
        Ok(StepInput {
            batches: batches.collect::<Result<_>>()?,
            scored: rows.len() * self.rows.scored_in(0),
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

    fn is_of_images(&self) -> bool {
        self.seq().is_none()
    }

    fn class(&self, row: usize) -> Option<usize> {
        self.seed(row).checked_rem(self.classes).map(|class| class as usize)
    }

    fn content(&self, row: usize) -> Content {
        Content::Tokens(self.ids(row, self.seq().unwrap_or(0)).map(|id| (id, true)).collect())
    }

    fn batch(&self, pass: &PassRows, device: &Device) -> Result<Batch> {
        Ok(match self.kind {
            Kind::Images(size) => Batch::of_noise(
                size,
                &Vec::from_iter(pass.rows().map(|row| self.class(row))),
                device,
            ),
            Kind::Windows(seq) => {
                let window = |row| Row::next_tokens(self.ids(row, seq + 1).map(|id| (id, true)));
                let shape = [pass.room.tokens / seq, seq];
                Batch::even(&Vec::from_iter(pass.rows().map(window)), shape, device)
            }
            Kind::Texts(seq) => {
                let text = |row| Row::labelled(self.ids(row, seq).collect(), self.class(row));
                Batch::packed(&Vec::from_iter(pass.rows().map(text)), pass.room, device)
            }
        })
    }

    fn fingerprint(&self) -> serde_json::Value {
        serde_json::Value::Null
    }
}
