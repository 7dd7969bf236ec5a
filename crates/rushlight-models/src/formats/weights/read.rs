//! Matches the tensors of a model's files to its parameters.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use rushlight::nn::Tree;
use rushlight::{DType, Device, Parameter, Result, Tensor};
use safetensors::Dtype;
use serde::Deserialize;

use super::carried::Carried;
use super::checksums::{Checksum, Checksums};
use super::stored::{Form, Stored};
use super::unrounded::Unrounded;
use super::{Shard, bitsandbytes, fp8, saved_buffers};
use crate::config::Packing;
use crate::errors::{invalid, unsupported};
use crate::file_names::{INDEX, WEIGHTS, is_plain_file_name};
use crate::formats::adapter::{AdapterConfig, BaseModel, TableChanges};
use crate::formats::weight_map::ADAPTER_PREFIX;
use crate::{ModelConfig, ModelFiles, WeightMap};

const PICKLES: [&str; 2] = ["pytorch_model.bin", "pytorch_model.bin.index.json"];

/// The headers of a model's weight files, with those of its adapter laid over them.
pub(crate) struct Weights {
    pub(super) model: PathBuf,
    base: String,
    pub(super) map: WeightMap,
    pub(super) base_is_tied: bool,
    /// By [`WeightMap::key`].
    pub(super) tensors: BTreeMap<String, Stored>,
    /// See [`AdapterConfig::ranks_and_scales`].
    pub(super) adapter: [(usize, f64); 2],
    pub(super) changes: TableChanges,
    pub(super) packing: Packing,
    pub(super) checksums: Checksums,
    pub(super) carried: Carried,
    pub(super) has_experts_apart: bool,
}

/// What the files that filled a model were like.
pub(crate) struct Origin {
    /// The type that the first parameter was stored in.
    pub dtype: DType,
    pub checksum: u32,
    pub base: BaseModel,
    pub carried: Carried,
    /// Whether each expert had matrices of its own.
    pub has_experts_apart: bool,
    /// By the names of the parameters that are held in FP8.
    pub unrounded: BTreeMap<String, Unrounded>,
}

impl Weights {
    pub fn open(files: &ModelFiles, config: &ModelConfig) -> Result<Self> {
        let mut map = config.architecture.weight_map();
        if files.checkpoint_for(WEIGHTS).is_some() {
            map.transposed = &[];
        }
        let mut weights = Self {
            model: files.name().to_owned(),
            base: files.lasting_name(),
            base_is_tied: map.is_tied || config.is_untied_by_adapter,
            map,
            tensors: BTreeMap::new(),
            adapter: files.adapter().map(AdapterConfig::ranks_and_scales).unwrap_or_default(),
            changes: TableChanges::default(),
            packing: config.packing,
            checksums: Checksums::default(),
            carried: Carried::default(),
            has_experts_apart: false,
        };
        let shards = shard_names(files)?.into_iter().map(|file| Shard::of(files, &file));
        weights.tensors = weights.headers(shards.collect::<Result<Vec<_>>>()?, false)?;
        bitsandbytes::gather(&mut weights.tensors, &weights.map)?;
        fp8::gather(&mut weights.tensors, config.fp8_block)?;
        weights.set_carried_aside(files)?;
        weights.gather_experts()?;
        weights.merge_tied()?;
        if files.adapter().is_some() {
            weights.lay_adapter_over(files, config)?;
            weights.drop_idle_factors()?;
        }
        Ok(weights)
    }

    /// Finds a config that does not fit the weights, before a model of its size is built.
    pub fn check_defining_shapes(&self, config: &ModelConfig) -> Result<()> {
        let of_files = config.architecture.weight_map();
        let mut shapes = config.architecture.defining_shapes();
        for (name, shape) in &mut shapes {
            *shape = self.map.stored_shape(name, &of_files.stored_shape(name, shape));
        }
        self.check_shapes(shapes)
    }

    pub(super) fn headers(
        &self,
        shards: impl IntoIterator<Item = Shard>,
        is_from_adapter: bool,
    ) -> Result<BTreeMap<String, Stored>> {
        let mut tensors = BTreeMap::new();
        for shard in shards.into_iter().map(Arc::new) {
            for (name, info) in &shard.tensors {
                let name = name.strip_prefix(ADAPTER_PREFIX).unwrap_or(name).to_owned();
                let mut stored = Stored {
                    name,
                    shard: Arc::clone(&shard),
                    info: info.clone(),
                    is_from_adapter,
                    parts: None,
                    scales: None,
                    form: Form::Plain,
                };
                if is_from_adapter {
                    self.take_as_own_factor(&mut stored, &shard);
                }
                let key = self.map.key(&stored.name);
                if self.map.is_unwanted(&key) {
                    continue;
                }
                if let Some(Stored { name, .. }) = tensors.insert(key, stored) {
                    let problem = format_args!("{name} is stored twice; save the model again");
                    return Err(invalid(&shard.path, problem));
                }
            }
        }
        Ok(tensors)
    }

    /// The modules of the embedding and the head, if the base ties them.
    pub(super) fn tied_tables(&self) -> Option<[&'static str; 2]> {
        if self.base_is_tied { self.map.tables } else { None }
    }

    /// Files keep a tied parameter under either of its names, or under both.
    pub(super) fn merge_tied(&mut self) -> Result<()> {
        let Some(tables) = self.tied_tables() else { return Ok(()) };
        let [name, alias] = tables.map(|table| format!("{table}.weight"));
        let Some(copy) = self.tensors.remove(&self.map.key(&alias)) else { return Ok(()) };
        match self.get(&name).filter(|first| first.is_from_adapter == copy.is_from_adapter) {
            None => drop(self.tensors.insert(self.map.key(&name), copy)),
            Some(first) if first.bytes()? == copy.bytes()? => {}
            Some(_) => {
                let problem = format_args!(
                    "config.json ties {alias} to {name}, but the weights differ; set \
                     tie_word_embeddings to false there"
                );
                return Err(invalid(&self.model, problem));
            }
        }
        Ok(())
    }

    pub(super) fn get(&self, name: &str) -> Option<&Stored> {
        self.tensors.get(&self.map.key(name))
    }

    pub fn contains(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// Passes over a stored tensor that the model has another value for.
    pub fn discard(&mut self, name: &str) {
        self.tensors.remove(&self.map.key(name));
    }

    /// Fails unless each name is stored with its shape.
    pub fn check_shapes(
        &self,
        shapes: impl IntoIterator<Item = (String, Vec<usize>)>,
    ) -> Result<()> {
        let mismatch = |(name, shape): (String, Vec<usize>)| match self.get(&name) {
            None => Some(format!("{} is missing", self.map.stored_name(&name))),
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

    /// Fills the buffers and counters. Older files lack the counts, on which no result depends.
    pub fn load_statistics(&mut self, tree: &Tree<'_>) -> Result<()> {
        self.check_shapes(
            saved_buffers(tree).map(|(name, it)| (name, it.tensor().shape().to_vec())),
        )?;
        for (name, buffer) in saved_buffers(tree) {
            let old = buffer.tensor();
            let value = self.take(&name, old.device())?.to(old.dtype());
            drop(old);
            buffer.replace(&value)?;
        }
        for (name, counter) in tree.counters() {
            let stored = self.tensors.remove(&self.map.key(&name));
            let Some(stored) = stored else { continue };
            if let (Dtype::I64, Ok(bytes)) = (stored.info.dtype, stored.bytes()?.try_into()) {
                counter.set(i64::from_le_bytes(bytes));
            }
        }
        Ok(())
    }

    /// Fills every parameter. An adapter's factors are added into the weight that they belong to,
    /// unless they are parameters themselves.
    pub fn load_into(mut self, parameters: &[(String, Parameter)]) -> Result<Origin> {
        self.check_parameters(parameters)?;
        let names: BTreeSet<_> = parameters.iter().map(|(name, _)| name).collect();
        let has_own_factors =
            |name: &str| names.contains(&name.replace(".weight", ".lora_A.weight"));
        let mut streamed = self
            .stream(parameters, |name| !has_own_factors(name) && self.factors_of(name).is_some())?;
        let (mut first_dtype, mut unrounded) = (None, BTreeMap::new());
        for (name, parameter) in parameters {
            if let Some((dtype, checksum, stored)) = streamed.remove(&**name) {
                if let Some(stored) = stored {
                    unrounded.insert(name.clone(), stored);
                }
                first_dtype.get_or_insert(dtype);
                self.settle(name, checksum);
                continue;
            }
            if parameter.is_packed() && self.packs(name) {
                first_dtype.get_or_insert(self.pack_into(name, parameter)?);
                continue;
            }
            let stored = self.take(name, &parameter.device())?;
            first_dtype.get_or_insert(stored.dtype());
            let mut value = stored.to(parameter.dtype());
            if !has_own_factors(name) {
                value = self.add_factors(name, value)?;
            }
            parameter.load(&self.map.turned(name, value))?;
        }
        Ok(Origin { unrounded, ..self.finish(names, first_dtype.unwrap_or(DType::F32))? })
    }

    pub(super) fn check_parameters(&self, parameters: &[(String, Parameter)]) -> Result<()> {
        self.check_shapes(
            parameters
                .iter()
                .map(|(name, it)| (name.clone(), self.map.stored_shape(name, &it.shape()))),
        )
    }

    /// Ends the reading, once all the `parameters` have been taken.
    pub(super) fn finish(self, parameters: BTreeSet<&String>, dtype: DType) -> Result<Origin> {
        self.check_the_rest(parameters)?;
        Ok(Origin {
            dtype,
            checksum: self.checksums.of_loaded(),
            base: BaseModel { name: self.base, checksum: self.checksums.of_frozen() },
            carried: self.carried,
            has_experts_apart: self.has_experts_apart,
            unrounded: BTreeMap::new(),
        })
    }

    /// Only the head of another task may be left over. Any other tensor took part in the results
    /// of the model that was saved.
    fn check_the_rest(&self, parameters: BTreeSet<&String>) -> Result<()> {
        if let Some(Stored { name, shard, .. }) =
            self.tensors.values().find(|it| it.is_from_adapter)
        {
            let problem = format_args!("the base model has no place for the adapter's {name}");
            return Err(invalid(&shard.path, problem));
        }
        let module_of = |name: &str| self.map.key(name).split('.').next().map(str::to_owned);
        let body = parameters.into_iter().filter(|name| !self.map.is_in_head(name));
        let body = body.map(String::as_str).chain(self.map.tables.into_iter().flatten());
        let body: BTreeSet<_> = body.map(module_of).collect();
        let names = self.tensors.values().map(|stored| stored.name.clone());
        let (in_body, others): (Vec<_>, Vec<_>) =
            names.partition(|name| body.contains(&module_of(name)));
        if !in_body.is_empty() {
            let problem = format_args!(
                "config.json has no use for the weights {}; use the config that was saved with \
                 them, or save the model again without them",
                summarize(&in_body)
            );
            return Err(invalid(&self.model, problem));
        }
        if !others.is_empty() {
            let model = self.model.display();
            log::warn!("{model}: the head of another task is left out: {}", summarize(&others));
        }
        Ok(())
    }

    /// Reads a tensor whose shape has been checked.
    pub(super) fn take(&mut self, name: &str, device: &Device) -> Result<Tensor> {
        if let Some(values) = self.take_four_bit(name)? {
            return Ok(self.map.turned(name, values.tensor(device)?));
        }
        let stored = self.get(name).expect("checked");
        let Some(dtype) = stored.dtype() else {
            let problem = format_args!(
                "{name} has the type {}; save the model in f32, bf16 or f16, or in FP8 with its scales",
                stored.info.dtype
            );
            return Err(unsupported(&stored.shard.path, problem));
        };
        let (bytes, shape) = (stored.bytes()?, stored.info.shape.clone());
        let has_experts_last = matches!(stored.form, Form::ExpertsLast);
        self.settle(name, Checksum::of(&bytes, dtype));
        Ok(match shape[..] {
            [count, rows, cols] if has_experts_last => {
                Tensor::from_bytes(bytes, [rows, cols, count], dtype, device).permute([2, 0, 1])
            }
            _ => Tensor::from_bytes(bytes, shape, dtype, device),
        })
    }

    /// Notes that a tensor has been read.
    fn settle(&mut self, name: &str, checksum: Checksum) {
        let key = self.map.key(name);
        let stored = self.tensors.remove(&key).expect("it was just read");
        let is_frozen = !stored.is_from_adapter && !self.map.is_in_head(name);
        self.checksums.add(checksum, is_frozen.then_some(key));
    }
}

pub(super) fn only_a_pickle(files: &ModelFiles, library: &str) -> rushlight::Error {
    let problem = format_args!(
        "the weights are only in a pickle, which can run code and is never opened; load the model \
         in {library} and save it with save_pretrained"
    );
    unsupported(files.name(), problem)
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// Whether the name of a tensor in the model's files has that `end`.
pub(crate) fn has_one_that_ends_in(files: &ModelFiles, end: &str) -> Result<bool> {
    if files.contains(WEIGHTS) {
        return Ok(Shard::of(files, WEIGHTS)?.tensors.keys().any(|name| name.ends_with(end)));
    }
    let index = files.read_optional(INDEX)?.map(|file| file.json::<Index>()).transpose()?;
    Ok(index.is_some_and(|index| index.weight_map.keys().any(|name| name.ends_with(end))))
}

fn shard_names(files: &ModelFiles) -> Result<BTreeSet<String>> {
    if files.contains(WEIGHTS) {
        return Ok([WEIGHTS.to_owned()].into());
    }
    let Some(index) = files.read_optional(INDEX)? else {
        if PICKLES.iter().any(|file| files.contains(file)) {
            return Err(only_a_pickle(files, "transformers"));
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
