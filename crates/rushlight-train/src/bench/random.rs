//! A benchmark's random model and inputs.

use rushlight::{Device, Result};
use rushlight_models::random::random;
use rushlight_models::{ImagePreprocessor, ModelConfig, ModelKind, Room, Row};

use super::{BenchSettings, is_cpu};
use crate::task::{
    Batch, Model, StepInput, check_fp8, check_rows, check_shape, check_trainable, dtype_or_default,
    for_training,
};
use crate::trace_file;

/// The size of a step.
#[derive(Clone, Copy)]
pub(super) struct BatchShape {
    pub rows: usize,
    row: Kind,
}

#[derive(Clone, Copy)]
enum Kind {
    Tokens(usize),
    Image([usize; 2]),
}

pub(super) fn random_model(
    config: &ModelConfig,
    settings: &BenchSettings,
    device: &Device,
) -> Result<(Model, BatchShape)> {
    settings.profile.as_deref().map_or(Ok(()), |trace| trace_file::check(trace, device))?;
    let (rows, seq) = if is_cpu(device) { (4, 256) } else { (32, 1024) };
    let rows = settings.batch.unwrap_or(rows);
    let row = if config.kind() == ModelKind::ImageClassifier {
        check_rows(rows, 1)?;
        Kind::Image(ImagePreprocessor::of(config)?.size())
    } else {
        Kind::Tokens(check_shape(rows, settings.seq, seq, config)?)
    };
    let shape = BatchShape { rows, row };
    let mut config = config.clone().dropout(0.0);
    if config.kind() != ModelKind::CausalLm && config.label_names().is_empty() {
        config = config.labels(["0", "1"]);
    }
    let dtype = dtype_or_default(settings.dtype, device);
    check_fp8(settings.fp8, dtype, device)?;
    let config = config.four_bits(settings.four_bits);
    check_trainable(&config, settings.lora.as_ref())?;
    let config = for_training(config, settings.lora.as_ref(), settings.recompute, dtype);
    let mut model = Model::new(&config, None, device)?;
    if settings.lora.is_some() {
        model.keep_adapter_apart()?;
    }
    Ok((model, shape))
}

impl BatchShape {
    pub fn seq(self) -> Option<usize> {
        if let Kind::Tokens(seq) = self.row { Some(seq) } else { None }
    }

    pub fn random_input(self, config: &ModelConfig, step: u64, device: &Device) -> StepInput {
        let Self { rows, row } = self;
        let seeds = (0..rows as u64).map(|row| random(step, row));
        let vocabulary = config.vocabulary_size() as u64;
        let ids = |seed, count: usize| {
            (0..count as u64).map(move |at| (random(seed, at) % vocabulary) as u32)
        };
        let class = |seed| Some((seed % config.label_names().len() as u64) as usize);
        let (batch, scored) = match (row, config.kind()) {
            (Kind::Image(size), _) => {
                (Batch::of_noise(size, &Vec::from_iter(seeds.map(class)), device), rows)
            }
            (Kind::Tokens(seq), ModelKind::CausalLm) => {
                let row = |seed| Row::next_tokens(ids(seed, seq + 1).map(|id| (id, true)));
                (Batch::even(&Vec::from_iter(seeds.map(row)), [rows, seq], device), rows * seq)
            }
            (Kind::Tokens(seq), _) => {
                let row = |seed| Row::labelled(ids(seed, seq).collect(), class(seed));
                let texts = Vec::from_iter(seeds.map(row));
                (Batch::packed(&texts, Room::of(&texts), device), rows)
            }
        };
        StepInput { batches: vec![batch], scored }
    }
}
