//! The entries of a model's files that no parameter holds, and that a saved model gets all the same.

use rushlight::{DType, Device, Result};
use safetensors::Dtype;

use super::read::Weights;
use super::stored::Stored;
use super::{Raw, Shard};
use crate::ModelFiles;
use crate::errors::unsupported;

/// Holds them beside a run's checkpoints, which have only the parameters.
pub(crate) const CARRIED: &str = "carried.safetensors";

/// They stay in their files until they are saved.
#[derive(Default)]
pub(crate) struct Carried(Vec<Stored>);

impl Weights {
    /// Takes them out of the tensors that parameters are filled from.
    pub(super) fn set_carried_aside(&mut self, files: &ModelFiles) -> Result<()> {
        let is_carried =
            |stored: &Stored| !stored.shard.is_checkpoint && self.map.is_carried(&stored.name);
        self.carried
            .0
            .extend(self.tensors.extract_if(.., |_, it| is_carried(it)).map(|(_, it)| it));
        if files.rests_on_checkpoint() && files.contains(CARRIED) {
            self.carried.0.extend(self.headers([Shard::of(files, CARRIED)?], false)?.into_values());
        }
        Ok(())
    }

    /// Drops an adapter's factors on those parts, which training on text leaves at zero.
    pub(super) fn drop_idle_factors(&mut self) -> Result<()> {
        let is_outside = |it: &Stored| {
            it.is_from_adapter && !it.shard.is_checkpoint && self.map.is_carried(&it.name)
        };
        for (_, stored) in self.tensors.extract_if(.., |_, it| is_outside(it)) {
            let Stored { name, shard, .. } = &stored;
            let is_idle = name.ends_with(".lora_A.weight")
                || (name.ends_with(".lora_B.weight")
                    && stored.bytes()?.iter().all(|&byte| byte == 0));
            if !is_idle {
                let problem = format_args!(
                    "the adapter has trained {name}, which is no part of the text model; merge it with peft"
                );
                return Err(unsupported(&shard.path, problem));
            }
        }
        Ok(())
    }
}

impl Carried {
    /// What was stored in four or eight bits is widened, since the saved config names no such format.
    pub fn entries(&self, device: &Device) -> Vec<Raw> {
        let entry = |stored: &Stored| {
            let is_widened = stored.parts.is_some() || stored.scales.is_some();
            let dtype = if is_widened { Dtype::F32 } else { stored.info.dtype };
            let (stored, device) = (stored.clone(), device.clone());
            let (name, shape) = (stored.name.clone(), stored.info.shape.clone());
            let bytes = move || {
                let bytes = match &stored.parts {
                    Some(parts) => {
                        parts.read(&stored, |_| {})?.tensor(&device)?.to(DType::F32).to_bytes()?
                    }
                    None => stored.bytes()?,
                };
                stored.shard.check_unchanged().map(|()| bytes)
            };
            Raw { name, dtype, shape, parts: Vec::new(), bytes: Box::new(bytes) }
        };
        self.0.iter().map(entry).collect()
    }
}
