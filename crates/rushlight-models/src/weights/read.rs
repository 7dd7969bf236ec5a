//! Matches the tensors of a model's files to its parameters.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::rc::Rc;

use rushlight::{DType, Parameter, Result, Tensor};
use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use serde::Deserialize;

use super::WEIGHTS;
use super::shard::Shard;
use crate::ModelFiles;
use crate::decoder::Storage;
use crate::errors::{invalid, unsupported};
use crate::files::is_plain_file_name;

const INDEX: &str = "model.safetensors.index.json";
const PICKLES: [&str; 2] = ["pytorch_model.bin", "pytorch_model.bin.index.json"];

/// The headers of a model's weight files.
pub(crate) struct Weights {
    model: PathBuf,
    storage: Storage,
    /// By name, without the storage's prefix.
    tensors: BTreeMap<String, Stored>,
}

struct Stored {
    shard: Rc<Shard>,
    info: TensorInfo,
}

/// What the files that filled a model were like.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    /// The type that the first parameter was stored in.
    pub dtype: DType,
    pub checksum: u32,
}

impl Weights {
    pub fn open(files: &ModelFiles, storage: Storage) -> Result<Self> {
        let mut weights =
            Self { model: files.name().to_owned(), storage, tensors: BTreeMap::new() };
        for file in shard_names(files)? {
            let shard = Rc::new(Shard::open(files.path(&file)?)?);
            for (name, info) in shard.header.tensors() {
                if weights.storage.ignored.iter().any(|end| name.ends_with(end)) {
                    continue;
                }
                let stored = Stored { shard: Rc::clone(&shard), info: info.clone() };
                if weights.tensors.insert(weights.key(&name).to_owned(), stored).is_some() {
                    let problem = format_args!("{name} is stored twice; save the model again");
                    return Err(invalid(&shard.path, problem));
                }
            }
        }
        weights.merge_tied()?;
        Ok(weights)
    }

    fn key<'a>(&self, name: &'a str) -> &'a str {
        name.strip_prefix(self.storage.prefix).unwrap_or(name)
    }

    /// Files keep a tied parameter under either of its names, or under both.
    fn merge_tied(&mut self) -> Result<()> {
        for (name, alias) in self.storage.tied {
            let Some(copy) = self.tensors.remove(self.key(alias)) else { continue };
            match self.tensors.get(self.key(name)) {
                None => drop(self.tensors.insert(self.key(name).to_owned(), copy)),
                Some(first) if first.shard.read(&first.info)? == copy.shard.read(&copy.info)? => {}
                Some(_) => {
                    let problem = format_args!(
                        "config.json ties {alias} to {name}, but the weights differ; set \
                         tie_word_embeddings to false there"
                    );
                    return Err(invalid(&self.model, problem));
                }
            }
        }
        Ok(())
    }

    /// Fails unless each name is stored with its shape.
    pub fn check_shapes(
        &self,
        shapes: impl IntoIterator<Item = (String, Vec<usize>)>,
    ) -> Result<()> {
        let mismatch = |(name, shape): (String, Vec<usize>)| match self.tensors.get(self.key(&name))
        {
            None => Some(format!("{name} is missing")),
            Some(Stored { info, .. }) if info.shape != shape => {
                Some(format!("{name} has the shape {:?} instead of {shape:?}", info.shape))
            }
            Some(_) => None,
        };
        let problems: Vec<_> = shapes.into_iter().filter_map(mismatch).collect();
        if problems.is_empty() {
            return Ok(());
        }
        let problem = format_args!(
            "the weights do not fit config.json ({}); use the config that was saved with them",
            summarize(&problems)
        );
        Err(invalid(&self.model, problem))
    }

    /// Fills every parameter.
    pub fn load_into(mut self, parameters: &[(String, Parameter)]) -> Result<Origin> {
        self.check_shapes(
            parameters.iter().map(|(name, parameter)| {
                (name.clone(), self.storage.stored_shape(name, parameter))
            }),
        )?;
        let (mut first_dtype, mut checksum) = (None, crc32fast::Hasher::new());
        for (name, parameter) in parameters {
            let Stored { shard, info } =
                self.tensors.remove(self.key(name)).expect("checked above");
            let dtype = match info.dtype {
                Dtype::F32 => DType::F32,
                Dtype::BF16 => DType::BF16,
                Dtype::F16 => DType::F16,
                other => {
                    let problem = format_args!(
                        "{name} has the type {other}; save the model in f32, bf16 or f16"
                    );
                    return Err(unsupported(&shard.path, problem));
                }
            };
            first_dtype.get_or_insert(dtype);
            let bytes = shard.read(&info)?;
            checksum.update(&bytes);
            let stored = Tensor::from_bytes(bytes, &info.shape, dtype, &parameter.device());
            let value = if self.storage.is_transposed(name) { stored.t() } else { stored };
            parameter.load(&value.to(parameter.dtype()))?;
        }
        if !self.tensors.is_empty() {
            let unused: Vec<_> = self.tensors.into_keys().collect();
            let model = self.model.display();
            log::warn!("{model}: config.json has no use for the weights {}", summarize(&unused));
        }
        Ok(Origin { dtype: first_dtype.unwrap_or(DType::F32), checksum: checksum.finalize() })
    }
}

fn shard_names(files: &ModelFiles) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    if files.contains(WEIGHTS) {
        return Ok([WEIGHTS.to_owned()].into());
    }
    let Some(index) = files.read_optional(INDEX)? else {
        if PICKLES.iter().any(|file| files.contains(file)) {
            let problem = "the weights are only in a pickle, which can run code and is never \
                           opened; load the model in transformers and save it with save_pretrained";
            return Err(unsupported(files.name(), problem));
        }
        return Err(files.missing(WEIGHTS));
    };
    let names: BTreeSet<_> = index.json::<Index>()?.weight_map.into_values().collect();
    match names.iter().find(|name| !is_plain_file_name(name)) {
        Some(name) => Err(invalid(
            &index.path,
            format_args!("the shard {name:?} is not a file of the model's own folder"),
        )),
        None => Ok(names),
    }
}

fn summarize(items: &[String]) -> String {
    const SHOWN: usize = 4;
    match items.split_at_checked(SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => {
            format!("{} and {} more", shown.join(", "), rest.len())
        }
        _ => items.join(", "),
    }
}
