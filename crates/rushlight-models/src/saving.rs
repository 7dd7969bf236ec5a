//! Writes a model, or its adapter, as a folder.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use rushlight::nn::{Lora, Module};
use rushlight::{DType, Error, ErrorKind, Parameter, Result, Tensor};

use crate::adapting::rounded;
use crate::errors::cannot_write;
use crate::file_names::{ADAPTER_WEIGHTS, WEIGHTS};
use crate::formats::adapter;
use crate::formats::expert_names::{ExpertFiles, parts_of, peft_name};
use crate::formats::weight_map::ADAPTER_PREFIX;
use crate::formats::weights::{self, Entry, Raw, round_unbiased};
use crate::layers::token_table::ROWS;
use crate::small_file::SavedFiles;
use crate::{ImagePreprocessor, Model, ModelKind, Tokenizer};

/// What is saved with a model to make its input: a [`Tokenizer`] or an [`ImagePreprocessor`].
#[derive(Clone, Copy)]
pub enum InputFiles<'a> {
    /// Of a model of texts.
    Tokenizer(&'a Tokenizer),
    /// Of a model of images.
    Images(&'a ImagePreprocessor),
}

impl<'a> From<&'a Tokenizer> for InputFiles<'a> {
    fn from(tokenizer: &'a Tokenizer) -> Self {
        Self::Tokenizer(tokenizer)
    }
}

impl<'a> From<&'a ImagePreprocessor> for InputFiles<'a> {
    fn from(preprocessor: &'a ImagePreprocessor) -> Self {
        Self::Images(preprocessor)
    }
}

impl Model {
    /// Writes a new Hugging Face folder, which `transformers` loads unchanged. The folder appears
    /// whole or not at all, and never replaces one that holds files.
    ///
    /// The weights are stored in the config's [`weights_dtype`](crate::ModelConfig::weights_dtype).
    /// LoRA's adapters are added to them in f32, a tensor at a time, and the sums are rounded
    /// without bias. The same weights always give the same bytes.
    ///
    /// All ranks of a [sharded](Self::sharding) model call this together. They gather a tensor at a
    /// time, and rank 0 alone writes.
    pub fn save<'a>(
        &self,
        input: impl Into<InputFiles<'a>>,
        folder: impl AsRef<Path>,
    ) -> Result<()> {
        self.save_with(input.into(), folder.as_ref(), Vec::new())
    }

    pub(crate) fn save_with(
        &self,
        input: InputFiles<'_>,
        folder: &Path,
        further: SavedFiles,
    ) -> Result<()> {
        let files = [self.model_files(input)?, further].concat();
        let mut entries = self.saved_weights()?;
        let statistics = weights::statistics(&self.tree()?, self.device());
        entries.extend(statistics.into_iter().map(Entry::exact));
        let map = self.config().architecture.weight_map();
        entries.iter_mut().for_each(|entry| entry.name = map.stored_name(&entry.name));
        let mut entries = Vec::from_iter(entries.into_iter().map(Raw::from).chain(self.carried()));
        let are_apart = map.experts == Some(ExpertFiles::Apart)
            || self.origin.as_ref().is_some_and(|origin| origin.has_experts_apart);
        for entry in &mut entries {
            entry.name = self.saved_name(&entry.name);
            // A carried entry may look like a stack, and keeps its form.
            if are_apart
                && !map.is_carried(&entry.name)
                && let [count, _, _] = entry.shape[..]
            {
                entry.parts = parts_of(&format!("{}.weight", entry.name), count);
            }
        }
        self.write_on_first(folder, files, (WEIGHTS, entries))
    }

    fn write_on_first(
        &self,
        folder: &Path,
        files: SavedFiles,
        weights: (&str, Vec<Raw>),
    ) -> Result<()> {
        if self.sharding().is_some_and(|ranks| ranks.rank() > 0) {
            return weights.1.into_iter().try_for_each(|entry| (entry.bytes)().map(drop));
        }
        write_folder(folder, files, Some(weights))
    }

    fn carried(&self) -> Vec<Raw> {
        self.origin.as_ref().map(|it| it.carried.entries(self.device())).unwrap_or_default()
    }

    /// Writes all that [`save`](Self::save) would but the parameters, or with LoRA all that
    /// [`save_adapter`](Self::save_adapter) would.
    #[doc(hidden)]
    pub fn save_without_weights(&self, input: InputFiles<'_>, folder: &Path) -> Result<()> {
        if self.config().lora.is_some() {
            return write_folder(folder, self.adapter_files(input)?, None);
        }
        let carried = self.carried();
        let weights = (!carried.is_empty()).then_some((weights::CARRIED, carried));
        write_folder(folder, self.model_files(input)?, weights)
    }

    fn model_files(&self, input: InputFiles<'_>) -> Result<SavedFiles> {
        let InputFiles::Tokenizer(tokenizer) = input else {
            return Ok([self.config().saved_files(None, None), self.input_files(input)?].concat());
        };
        let config = self.config().saved_files(tokenizer.learned_stop_token(), tokenizer.padding());
        Ok([config, self.input_files(input)?].concat())
    }

    fn input_files(&self, input: InputFiles<'_>) -> Result<SavedFiles> {
        let config = self.config();
        let tokenizer = match input {
            InputFiles::Images(preprocessor) => return Ok(vec![preprocessor.saved_file()]),
            InputFiles::Tokenizer(tokenizer) => tokenizer,
        };
        let mut files = match config.kind() {
            ModelKind::CausalLm => tokenizer.saved_files(),
            // Other tools pad such a model's rows, for which a decoder's tokenizer often has no token.
            _ => tokenizer.saved_files_with_padding(config.padding())?,
        };
        if config.kind() == ModelKind::Embedder {
            files.extend(config.embedding()?.files);
        }
        Ok(files)
    }

    /// An embedder is saved as the bare network, whose names have no prefix.
    fn saved_name(&self, name: &str) -> String {
        let prefix = self.config().architecture.weight_map().prefix;
        match name.strip_prefix(prefix) {
            Some(bare) if self.config().kind() == ModelKind::Embedder => bare.to_owned(),
            _ => name.to_owned(),
        }
    }

    /// The weight that takes the most memory to compute as the model is saved, if any is computed.
    #[doc(hidden)]
    pub fn largest_saved_work(&self) -> Result<Option<Tensor>> {
        let computed = self.saved_weights()?.into_iter().filter(|entry| entry.is_computed);
        Ok(computed.map(|entry| entry.value).max_by_key(Tensor::numel))
    }

    /// Each weight as it is saved. Nothing is computed yet.
    fn saved_weights(&self) -> Result<Vec<Entry>> {
        let (map, dtype) = (self.config().architecture.weight_map(), self.config().weights_dtype);
        let parameters: HashMap<_, _> = self.named_parameters()?.into_iter().collect();
        let mut rows: Vec<_> = self.tables().map(|table| table.trained_rows()).collect();
        let mut changes: HashMap<_, _> = Lora::changes(self)?.into_iter().collect();
        let mut entries = Vec::new();
        for (name, value) in Lora::merged(self)?.into_iter().filter(|it| !it.0.ends_with(ROWS)) {
            let layer = name.strip_suffix(".weight");
            let is_merged =
                layer.is_some_and(|it| parameters.contains_key(&format!("{it}.lora_A.weight")));
            // Others are read as they lie, and not by way of f32.
            let own = if is_merged { None } else { parameters.get(&name) };
            let value = own.map_or(value, |parameter| parameter.tensor().detach());
            let is_computed = own.is_none_or(|it| it.is_packed() || it.dtype() != dtype)
                || map.is_transposed(&name)
                || self.sharding().is_some();
            let value = map.turned(&name, value);
            let value =
                if is_merged { round_unbiased(&value, dtype, &name) } else { value.to(dtype) };
            let table = map.tables.iter().flatten().position(|&table| Some(table) == layer);
            let rows = table.and_then(|table| rows[table].take()).map(|rows| rounded(rows, dtype));
            let later = self.without_rounding(&name, changes.remove(&name));
            entries.push(Entry { name, value, rows, is_computed, later });
        }
        Ok(entries)
    }

    /// If the weight `name` is held in FP8, the way to its stored value with an adapter's `change`.
    fn without_rounding(
        &self,
        name: &str,
        change: Option<Tensor>,
    ) -> Option<Box<dyn FnOnce() -> Result<Tensor>>> {
        let unrounded = self.origin.as_ref()?.unrounded.get(name)?.clone();
        let name = name.to_owned();
        let dtype = self.config().weights_dtype;
        let device = self.device().clone();
        Some(Box::new(move || {
            let stored = unrounded.read(&device)?.to(dtype);
            Ok(match change {
                Some(change) => round_unbiased(&(stored.to(DType::F32) + change), dtype, &name),
                None => stored,
            })
        }))
    }

    /// Writes what LoRA trains as a new folder that `peft` loads unchanged.
    /// [`ModelFiles::open`](crate::ModelFiles::open) reads it too, for as long as the base model
    /// stays in place and keeps its weights.
    pub fn save_adapter<'a>(
        &self,
        input: impl Into<InputFiles<'a>>,
        folder: impl AsRef<Path>,
    ) -> Result<()> {
        let (files, mut trained) = (self.adapter_files(input.into())?, self.trained_as_saved()?);
        let map = self.config().architecture.weight_map();
        trained.retain(|(name, _)| !name.ends_with(ROWS));
        let names = Vec::from_iter(trained.iter().map(|(name, _)| name.as_str()));
        let as_saved = |(name, parameter): &(String, Parameter)| {
            let value = parameter.tensor().detach();
            match value.rank() {
                3 if name.ends_with(".lora_A.weight") => {
                    (peft_name(name, &names), value.flatten(0, 1))
                }
                3 => (peft_name(name, &names), value.permute([1, 2, 0]).flatten(1, 2)),
                _ => (name.clone(), value),
            }
        };
        let mut tensors = Vec::from_iter(trained.iter().map(as_saved));
        for (path, table) in map.tables.into_iter().flatten().zip(self.tables()) {
            if let Some(rows) = table.trained_rows() {
                tensors.push((format!("{}.{ROWS}", map.newer_name(path)), rows.values));
            }
        }
        let entry = |(name, value)| Entry::exact((format!("{}{name}", ADAPTER_PREFIX), value));
        let entries = tensors.into_iter().map(entry).map(Raw::from).collect();
        self.write_on_first(folder.as_ref(), files, (ADAPTER_WEIGHTS, entries))
    }

    /// The trained parameters, under the names that `peft` has for them.
    fn trained_as_saved(&self) -> Result<Vec<(String, Parameter)>> {
        let map = self.config().architecture.weight_map();
        let mut trained = self.trainable()?.named_parameters()?;
        trained.iter_mut().for_each(|(name, _)| *name = self.saved_name(&map.newer_name(name)));
        Ok(trained)
    }

    fn adapter_files(&self, input: InputFiles<'_>) -> Result<SavedFiles> {
        let Some(mut lora) = self.config().lora.clone() else {
            let message = "the model has no adapter to save; build it from a config with LoRA";
            return Err(Error::new(ErrorKind::Invalid, message));
        };
        // `peft` knows the layers by other names, or would find the same ones in the other towers.
        let map = self.config().architecture.weight_map();
        if !map.renamed.is_empty() || map.nesting.is_some() || map.experts.is_some() {
            let trained = self.trained_as_saved()?;
            lora =
                lora.targets(trained.iter().filter_map(|it| it.0.strip_suffix(".lora_A.weight")));
        }
        let mut files = self.input_files(input)?;
        if let InputFiles::Tokenizer(tokenizer) = input {
            files.extend(self.config().generation_file(tokenizer.learned_stop_token()));
        }
        let base = self.origin.as_ref().map(|origin| &origin.base);
        files.extend(adapter::saved_files(self.config(), &lora, base));
        Ok(files)
    }
}

fn write_folder(folder: &Path, files: SavedFiles, weights: Option<(&str, Vec<Raw>)>) -> Result<()> {
    let failed = |error| cannot_write(folder, error);
    let parent = folder.parent().unwrap_or(folder);
    fs::create_dir_all(parent).map_err(failed)?;
    let staging = tempfile::Builder::new().prefix(".saving-").tempdir_in(parent).map_err(failed)?;
    for (name, bytes) in files {
        let path = staging.path().join(name);
        if let Some(inner) = path.parent() {
            fs::create_dir_all(inner).map_err(failed)?;
        }
        let mut file = File::create(path).map_err(failed)?;
        file.write_all(&bytes).and_then(|()| file.sync_all()).map_err(failed)?;
    }
    if let Some((file, tensors)) = weights {
        weights::write(&staging.path().join(file), tensors)?;
    }
    fs::rename(staging.path(), folder).map_err(failed)
}
