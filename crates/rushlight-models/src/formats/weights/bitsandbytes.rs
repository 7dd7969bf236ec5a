//! The weights that bitsandbytes stores in four bits, each as several tensors.

use std::collections::BTreeMap;
use std::sync::Arc;

use rushlight::{BlockScales, FourBit, Result};
use safetensors::Dtype;
use serde::Deserialize;

use super::stored::Stored;
use crate::WeightMap;
use crate::config::DTYPE_NAMES;
use crate::errors::{invalid, unsupported};

/// What follows a weight's name in that of its settings, before `nf4` or `fp4`. The two differ
/// only in their book, which is stored too.
const SETTINGS: &str = ".quant_state.bitsandbytes__";
const PARTS: [&str; 4] = ["absmax", "quant_map", "nested_absmax", "nested_quant_map"];
/// Settings take about 170 bytes.
const LARGEST_SETTINGS: usize = 1 << 16;

#[derive(Deserialize)]
struct Settings {
    blocksize: usize,
    dtype: String,
    shape: Vec<usize>,
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

/// What belongs to a weight's codes.
pub(super) struct Parts {
    settings: Settings,
    tensors: BTreeMap<&'static str, Stored>,
}

/// Makes one entry of each weight and its parts, with the shape that it would have if it were dense.
pub(super) fn gather(tensors: &mut BTreeMap<String, Stored>, map: &WeightMap) -> Result<()> {
    let described: Vec<_> = tensors.extract_if(.., |key, _| key.contains(SETTINGS)).collect();
    for (key, stored) in described {
        let (key, _) = key.split_once(SETTINGS).expect("it was found there");
        let wrong = |problem: &dyn std::fmt::Display| {
            invalid(&stored.shard.path, format_args!("{}: {problem}", stored.name))
        };
        let (start, end) = stored.info.data_offsets;
        if end - start > LARGEST_SETTINGS {
            return Err(wrong(&"it is too large to be a weight's settings"));
        }
        let settings: Settings =
            serde_json::from_slice(&stored.bytes()?).map_err(|error| wrong(&error))?;
        let part = |part| Some((part, tensors.remove(&format!("{key}.{part}"))?));
        let parts = PARTS.into_iter().filter_map(part).collect();
        let weight = tensors.get_mut(key).ok_or_else(|| wrong(&"its weight is missing"))?;
        weight.info.shape = settings.shape.clone();
        // bitsandbytes turns the matrices that are otherwise stored input-first.
        if map.is_transposed(key) {
            weight.info.shape.reverse();
        }
        weight.parts = Some(Arc::new(Parts { settings, tensors: parts }));
    }
    Ok(())
}

impl Parts {
    /// Reads `weight`, and shows each of its tensors' bytes to `seen`.
    pub fn read(&self, weight: &Stored, mut seen: impl FnMut(&[u8])) -> Result<FourBit> {
        let Stored { name, shard, .. } = weight;
        let wrong = |part: &str, problem: &str| {
            invalid(&shard.path, format_args!("{name}.{part} {problem}; save the model again"))
        };
        let codes = weight.bytes()?;
        seen(&codes);
        let mut bytes = |part: &str, dtype: Dtype| match self.tensors.get(part) {
            Some(stored) if stored.info.dtype == dtype => stored.bytes().inspect(|it| seen(it)),
            Some(_) => Err(wrong(part, &format!("is not of the type {dtype}"))),
            None => Err(wrong(part, "is missing")),
        };
        let floats = |bytes: Vec<u8>| -> Vec<f32> {
            bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
        };

        let settings = &self.settings;
        let book = floats(bytes("quant_map", Dtype::F32)?).try_into();
        let book = book.map_err(|_| wrong("quant_map", "does not have 16 entries"))?;
        let scales = match settings.nested_blocksize.zip(settings.nested_offset) {
            None => BlockScales::Plain(floats(bytes("absmax", Dtype::F32)?)),
            Some((group, offset)) => BlockScales::Nested {
                codes: bytes("absmax", Dtype::U8)?,
                book: (floats(bytes("nested_quant_map", Dtype::F32)?).try_into())
                    .map_err(|_| wrong("nested_quant_map", "does not have 256 entries"))?,
                scales: floats(bytes("nested_absmax", Dtype::F32)?),
                group,
                offset,
            },
        };
        let Some(&(dtype, _)) = DTYPE_NAMES.iter().find(|(_, name)| *name == settings.dtype) else {
            let problem = format_args!("{name} was rounded from the type {}", settings.dtype);
            return Err(unsupported(&shard.path, problem));
        };
        let (shape, block) = (settings.shape.clone(), settings.blocksize);
        let values = FourBit { shape, dtype, codes, book, block, scales };
        values.check().map_err(|error| invalid(&shard.path, format_args!("{name}: {error}")))?;
        Ok(values)
    }
}
