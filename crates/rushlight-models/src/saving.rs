//! Writes a model, or its adapter, as a folder.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use rushlight::nn::{Lora, Module};
use rushlight::{Error, ErrorKind, Result, Tensor};

use crate::adapting::rounded;
use crate::errors::cannot_write;
use crate::formats::adapter;
use crate::formats::weights::{self, Entry, round_unbiased};
use crate::layers::token_table::ROWS;
use crate::model::SavedFiles;
use crate::{Model, Tokenizer};

impl Model {
    /// Writes a new Hugging Face folder, which `transformers` loads unchanged. The folder appears
    /// whole or not at all, and never replaces one that holds files.
    ///
    /// The weights are stored in the config's [`weights_dtype`](crate::ModelConfig::weights_dtype).
    /// LoRA's adapters are added to them in f32, a tensor at a time, and the sums are rounded
    /// without bias. The same weights always give the same bytes.
    pub fn save(&self, tokenizer: &Tokenizer, folder: impl AsRef<Path>) -> Result<()> {
        let mut files = self.config().saved_files(tokenizer.learned_stop_token());
        files.extend(tokenizer.saved_files());
        self.save_with(files, folder.as_ref())
    }

    /// Writes the weights beside `files`.
    pub(crate) fn save_with(&self, files: SavedFiles, folder: &Path) -> Result<()> {
        let mut entries = self.saved_weights()?;
        let statistics = weights::statistics(&self.tree()?, self.device());
        entries.extend(statistics.into_iter().map(Entry::exact));
        write_folder(folder, files, weights::WEIGHTS, entries)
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
        let mut entries = Vec::new();
        for (name, value) in Lora::merged(self)?.into_iter().filter(|it| !it.0.ends_with(ROWS)) {
            let layer = name.strip_suffix(".weight");
            let is_merged =
                layer.is_some_and(|it| parameters.contains_key(&format!("{it}.lora_A.weight")));
            // Others are read as they lie, and not by way of f32.
            let own = parameters.get(&name).filter(|_| !is_merged);
            let value = own.map_or(value, |parameter| parameter.tensor().detach());
            let is_computed = own.is_none_or(|it| it.is_packed() || it.dtype() != dtype)
                || map.is_transposed(&name);
            let value = map.turned(&name, value);
            let value =
                if is_merged { round_unbiased(&value, dtype, &name) } else { value.to(dtype) };
            let table = map.tables.iter().flatten().position(|&table| Some(table) == layer);
            let rows = table.and_then(|table| rows[table].take()).map(|rows| rounded(rows, dtype));
            entries.push(Entry { name, value, rows, is_computed });
        }
        Ok(entries)
    }

    /// Writes what LoRA trains as a new folder that `peft` loads unchanged.
    /// [`ModelFiles::open`](crate::ModelFiles::open) reads it too, for as long as the base model
    /// stays in place and keeps its weights.
    pub fn save_adapter(&self, tokenizer: &Tokenizer, folder: impl AsRef<Path>) -> Result<()> {
        let mut files = tokenizer.saved_files();
        files.extend(self.config().generation_file(tokenizer.learned_stop_token()));
        self.save_adapter_with(files, folder.as_ref())
    }

    /// Writes the adapters beside `files`.
    pub(crate) fn save_adapter_with(&self, mut files: SavedFiles, folder: &Path) -> Result<()> {
        let Some(lora) = &self.config().lora else {
            let message = "the model has no adapter to save; build it from a config with LoRA";
            return Err(Error::new(ErrorKind::Invalid, message));
        };
        let (map, mut trained) =
            (self.config().architecture.weight_map(), self.trainable()?.named_parameters()?);
        trained.iter_mut().for_each(|(name, _)| *name = map.newer_name(name));
        let mut lora = lora.clone();
        if !map.renamed.is_empty() {
            let layers = trained.iter().filter_map(|(name, _)| name.strip_suffix(".lora_A.weight"));
            lora = lora.targets(layers);
        }
        files.extend(adapter::saved_files(self.config(), &lora, self.origin.as_ref()));
        trained.retain(|(name, _)| !name.ends_with(ROWS));
        let mut tensors: Vec<_> =
            trained.into_iter().map(|(name, it)| (name, it.tensor().detach())).collect();
        for (path, table) in map.tables.into_iter().flatten().zip(self.tables()) {
            tensors
                .extend(table.trained_rows().map(|rows| (format!("{path}.{ROWS}"), rows.values)));
        }
        let entry = |(name, value)| Entry::exact((format!("{}{name}", adapter::PREFIX), value));
        write_folder(folder, files, adapter::WEIGHTS, tensors.into_iter().map(entry).collect())
    }
}

fn write_folder(
    folder: &Path,
    files: SavedFiles,
    weights_file: &str,
    tensors: Vec<Entry>,
) -> Result<()> {
    let failed = |error| cannot_write(folder, error);
    let parent = folder.parent().unwrap_or(folder);
    fs::create_dir_all(parent).map_err(failed)?;
    let staging = tempfile::Builder::new().prefix(".saving-").tempdir_in(parent).map_err(failed)?;
    for (name, bytes) in files {
        let path = staging.path().join(name);
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(failed)?;
        let mut file = File::create(path).map_err(failed)?;
        file.write_all(&bytes).and_then(|()| file.sync_all()).map_err(failed)?;
    }
    weights::write(&staging.path().join(weights_file), tensors)?;
    fs::rename(staging.path(), folder).map_err(failed)
}
