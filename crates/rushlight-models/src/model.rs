//! What every kind of model does alike: starting, loading and saving.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use rushlight::nn::{Lora, Module, Visitor};
use rushlight::{DType, Device, Error, ErrorKind, Parameter, Result, Tensor, autocast, no_grad};

use crate::architecture::Network;
use crate::errors::cannot_write;
use crate::layers::Layers;
use crate::paths::Paths;
use crate::weights::{self, Origin, Weights};
use crate::{ModelConfig, ModelFiles, ModelKind, Tokenizer, adapter};

/// The part of a model that does not depend on its task. [`CausalLm`](crate::CausalLm) and
/// [`TextClassifier`](crate::TextClassifier) dereference to it.
///
/// Its parameters have the names that `transformers` gives them.
pub struct Model {
    pub(crate) network: Network,
    config: ModelConfig,
    device: Device,
    origin: Option<Origin>,
}

/// Makes a struct with the field `model` a module that dereferences to it.
macro_rules! wraps_model {
    ($task:ty) => {
        impl std::ops::Deref for $task {
            type Target = $crate::Model;

            fn deref(&self) -> &$crate::Model {
                &self.model
            }
        }

        impl rushlight::nn::Module for $task {
            fn visit<'a>(&'a self, visitor: &mut rushlight::nn::Visitor<'a>) {
                rushlight::nn::Module::visit(&self.model, visitor);
            }
        }
    };
}
pub(crate) use wraps_model;

impl Module for Model {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.network.visit(visitor);
    }
}

impl Model {
    pub(crate) fn random(kind: ModelKind, config: &ModelConfig, device: &Device) -> Result<Self> {
        config.require(kind)?;
        let model = Self::build(config, device)?;
        model.draw(&model.named_parameters()?)?;
        model.adapt(config.lora.as_ref())?;
        Ok(model)
    }

    pub(crate) fn pretrained(
        kind: ModelKind,
        config: &ModelConfig,
        files: &ModelFiles,
        device: &Device,
    ) -> Result<Self> {
        config.require(kind)?;
        let storage = config.architecture.storage();
        let mut weights = Weights::open(files, config.architecture.storage())?;
        weights.check_shapes(config.architecture.defining_shapes())?;
        let mut model = Self::build(config, device)?;
        if let (Some(asked), Some(stored)) = (&config.lora, files.adapter()) {
            let targets = weights.adapted_layers()?;
            let continued = stored.continued(asked)?.targets(targets);
            let usual = Lora::new(asked.rank).alpha;
            if ![usual, continued.alpha].contains(&asked.alpha)
                || asked.targets != storage.lora_targets
            {
                log::warn!(
                    "the adapter goes on with its own alpha, {}, and its own targets; for others, start from the merged model",
                    continued.alpha
                );
            }
            model.config.lora = Some(continued);
        }

        let mut drawn = model.named_parameters()?;
        drawn.retain(|(name, _)| {
            let is_replaced = config.labels.are_new && storage.is_in_output(name);
            let is_absent = storage.is_in_head(name) && !weights.contains(name);
            is_replaced || (is_absent && config.labels.are_chosen)
        });
        if drawn.iter().any(|(name, _)| storage.is_in_output(name) && weights.contains(name)) {
            log::warn!("the model was trained for other labels, so its last layer starts anew");
        }
        drawn.iter().for_each(|(name, _)| weights.discard(name));
        model.draw(&drawn)?;

        let base = model.named_parameters()?;
        model.adapt(model.config.lora.as_ref())?;
        let mut stored = if files.adapter().is_some() { model.named_parameters()? } else { base };
        stored.retain(|(name, _)| drawn.iter().all(|(drawn, _)| drawn != name));
        weights.load_statistics(&model.tree()?)?;
        model.origin = Some(weights.load_into(&stored)?);
        model.eval();
        Ok(model)
    }

    fn build(config: &ModelConfig, device: &Device) -> Result<Self> {
        let network = config.architecture.build(&Layers {
            device,
            dtype: config.weights_dtype,
            dropout: config.dropout,
            labels: config.labels.names.len(),
            recompute: config.recompute,
        })?;
        let storage = config.architecture.storage();
        for (name, parameter) in network.named_parameters()? {
            let is_trained_whole = config.lora.is_some() && storage.is_in_head(&name);
            let dtype = if is_trained_whole { DType::F32 } else { config.weights_dtype };
            if parameter.dtype() != dtype {
                parameter.replace(&parameter.tensor().detach().to(dtype))?;
            }
        }
        Ok(Self { network, config: config.clone(), device: device.clone(), origin: None })
    }

    /// Gives the matrices among `parameters` random values. One plan draws them all in place, so
    /// that its kernels compile side by side.
    fn draw(&self, parameters: &[(String, Parameter)]) -> Result<()> {
        for (name, parameter) in parameters.iter().filter(|(_, one)| one.shape().len() > 1) {
            let spread = self.config.architecture.initial_spread(name);
            let values = Tensor::randn(parameter.shape(), &self.device) * spread;
            parameter.assign(&values.to(parameter.dtype()));
        }
        self.device.flush()
    }

    fn adapt(&self, lora: Option<&Lora>) -> Result<()> {
        let Some(lora) = lora else { return Ok(()) };
        lora.apply(self)?;
        self.config.architecture.storage().head.iter().try_for_each(|head| self.unfreeze(head))
    }

    /// Writes a new Hugging Face folder, which `transformers` loads unchanged. The folder appears
    /// whole or not at all, and never replaces one that holds files.
    ///
    /// LoRA's adapters are added into the weights in f32, a tensor at a time. The weights are
    /// stored in the config's [`weights_dtype`](ModelConfig::weights_dtype).
    pub fn save(&self, tokenizer: &Tokenizer, folder: impl AsRef<Path>) -> Result<()> {
        let mut files = self.config.saved_files(tokenizer.learned_stop_token());
        files.extend(tokenizer.saved_files());
        self.save_with(files, folder.as_ref())
    }

    /// Writes the weights beside `files`.
    pub(crate) fn save_with(&self, files: SavedFiles, folder: &Path) -> Result<()> {
        let (storage, dtype) = (self.config.architecture.storage(), self.config.weights_dtype);
        let tensors = Lora::merged(self)?.into_iter().map(|(name, value)| {
            let value = if storage.is_transposed(&name) { value.t() } else { value };
            (name, value.to(dtype))
        });
        let tensors = tensors.chain(weights::statistics(&self.tree()?, &self.device));
        write_folder(folder, files, weights::WEIGHTS, tensors.collect())
    }

    /// Writes LoRA's adapters, and a classifier's head, as a new folder that `peft` loads
    /// unchanged. [`ModelFiles::open`] reads it too, for as long as the base model stays in place.
    pub fn save_adapter(&self, tokenizer: &Tokenizer, folder: impl AsRef<Path>) -> Result<()> {
        let mut files = tokenizer.saved_files();
        files.extend(self.config.generation_file(tokenizer.learned_stop_token()));
        self.save_adapter_with(files, folder.as_ref())
    }

    /// Writes the adapters beside `files`.
    pub(crate) fn save_adapter_with(&self, mut files: SavedFiles, folder: &Path) -> Result<()> {
        let Some(lora) = &self.config.lora else {
            let message = "the model has no adapter to save; build it from a config with LoRA";
            return Err(Error::new(ErrorKind::Invalid, message));
        };
        let base = self.origin.as_ref().map(|origin| origin.base.as_str());
        let (storage, mut trained) =
            (self.config.architecture.storage(), self.trainable()?.named_parameters()?);
        trained.iter_mut().for_each(|(name, _)| *name = storage.newer_name(name));
        let mut lora = lora.clone();
        if !storage.renamed.is_empty() {
            let layers = trained.iter().filter_map(|(name, _)| name.strip_suffix(".lora_A.weight"));
            lora = lora.targets(layers);
        }
        files.extend(adapter::saved_files(&self.config, &lora, base));
        let tensors = trained.into_iter().map(|(name, parameter)| {
            (format!("{}{name}", adapter::PREFIX), parameter.tensor().detach())
        });
        write_folder(folder, files, adapter::WEIGHTS, tensors.collect())
    }

    /// The parameters that are not frozen and the statistics of batch norms, under their usual paths.
    /// With LoRA, this is all that a checkpoint needs to hold.
    pub fn trainable(&self) -> Result<impl Module + Send + Sync + use<>> {
        let mut trainable = Paths::default();
        for (name, parameter) in self.named_parameters()? {
            if parameter.is_trainable() {
                trainable.insert(&name, parameter);
            }
        }
        let tree = self.tree()?;
        weights::saved_buffers(&tree).for_each(|(name, buffer)| trainable.insert(&name, buffer));
        tree.counters().into_iter().for_each(|(name, counter)| trainable.insert(&name, counter));
        Ok(trainable)
    }

    /// Runs `work` in eval mode, without gradients and computing in `dtype`, then restores the mode.
    pub fn inference<T>(&self, dtype: DType, work: impl FnOnce() -> T) -> T {
        let _mode = self.scoped_eval();
        no_grad(|| autocast(dtype, work))
    }

    /// Runs a forward pass. Narrow weights decide the type of its products.
    pub(crate) fn compute(&self, forward: impl FnOnce() -> Tensor) -> Tensor {
        match self.config.weights_dtype {
            DType::F32 => forward(),
            narrow => autocast(narrow, forward),
        }
    }

    /// The config that the model was built from.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// The device that holds the weights.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The precision that the model was published in: its config's `dtype`, else its
    /// `torch_dtype`, else that of its weights.
    pub fn stored_dtype(&self) -> DType {
        let of_weights = self.origin.as_ref().map(|origin| origin.dtype);
        self.config.declared_dtype.or(of_weights).unwrap_or(DType::F32)
    }

    /// A CRC-32 of the weights as they were loaded, however they were sharded. A model that began
    /// with random weights has none.
    #[doc(hidden)]
    pub fn loaded_checksum(&self) -> Option<u32> {
        self.origin.as_ref().map(|origin| origin.checksum)
    }
}

/// The names and contents of small files.
pub(crate) type SavedFiles = Vec<(&'static str, Vec<u8>)>;

fn write_folder(
    folder: &Path,
    files: SavedFiles,
    weights_file: &str,
    tensors: Vec<(String, Tensor)>,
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
