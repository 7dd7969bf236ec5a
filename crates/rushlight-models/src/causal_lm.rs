//! A language model of any supported architecture.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use rushlight::nn::{Module, Visitor};
use rushlight::{DType, Device, Result, Tensor, autocast, no_grad};

use crate::decoder::Decoder;
use crate::errors::cannot_write;
use crate::weights::{self, Origin, Weights};
use crate::{KvCache, ModelConfig, ModelFiles, Tokenizer};

/// A model that predicts each next token, with f32 weights named as in `transformers`.
///
/// Supported architectures: GPT-2.
pub struct CausalLm {
    network: Box<dyn Decoder>,
    config: ModelConfig,
    device: Device,
    origin: Option<Origin>,
}

impl Module for CausalLm {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.network.visit(visitor);
    }
}

impl CausalLm {
    /// Builds a model in training mode, with random weights drawn as `transformers` draws them.
    pub fn new(config: &ModelConfig, device: &Device) -> Result<Self> {
        let model = Self::build(config, device)?;
        for (name, parameter) in model.named_parameters()? {
            let shape = parameter.shape();
            if shape.len() > 1 {
                let spread = config.architecture.initial_spread(&name);
                parameter.load(&(Tensor::randn(shape, device) * spread))?;
            } else if name.ends_with(".bias") {
                parameter.load(&Tensor::zeros(shape, parameter.dtype(), device))?;
            }
        }
        Ok(model)
    }

    fn build(config: &ModelConfig, device: &Device) -> Result<Self> {
        let network = config.architecture.build(config.dropout, device)?;
        Ok(Self { network, config: config.clone(), device: device.clone(), origin: None })
    }

    /// Loads a model from safetensors files, whole or sharded, and leaves it in eval mode.
    ///
    /// The host holds one tensor at a time. A missing or misshapen tensor is an error, and one
    /// that the model has no use for is a warning.
    pub fn load(config: &ModelConfig, files: &ModelFiles, device: &Device) -> Result<Self> {
        let weights = Weights::open(files, config.architecture.storage())?;
        weights.check_shapes(config.architecture.defining_shapes())?;
        let mut model = Self::build(config, device)?;
        model.origin = Some(weights.load_into(&model.named_parameters()?)?);
        model.eval();
        Ok(model)
    }

    /// Writes a new Hugging Face folder with f32 weights, which `transformers` loads unchanged.
    /// The folder appears whole or not at all, and never replaces one that holds files.
    pub fn save(&self, tokenizer: &Tokenizer, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        let failed = |error| cannot_write(folder, error);
        let parent = folder.parent().unwrap_or(folder);
        fs::create_dir_all(parent).map_err(failed)?;
        let staging =
            tempfile::Builder::new().prefix(".saving-").tempdir_in(parent).map_err(failed)?;

        let configs = self.config.saved_files();
        let configs = configs.iter().map(|(name, bytes)| (*name, bytes.as_slice()));
        for (name, bytes) in configs.chain(tokenizer.saved_files()) {
            let mut file = File::create(staging.path().join(name)).map_err(failed)?;
            file.write_all(bytes).and_then(|()| file.sync_all()).map_err(failed)?;
        }
        let storage = self.config.architecture.storage();
        weights::write(staging.path(), &self.named_parameters()?, &storage)?;
        fs::rename(staging.path(), folder).map_err(failed)
    }

    /// The logits `[batch, positions, vocabulary]` of the token after each of `ids`, which is
    /// `[batch, positions]`.
    pub fn forward(&self, ids: &Tensor) -> Tensor {
        self.network.head(&self.network.states(ids, None))
    }

    /// An empty cache in `dtype`, for one sequence of up to `capacity` tokens.
    pub fn kv_cache(&self, capacity: usize, dtype: DType) -> Result<KvCache> {
        KvCache::new(self.config.architecture.sizes(), capacity, dtype, &self.device)
    }

    /// Reads `ids`, which is `[1, positions]`, after what `cache` holds, and returns the logits
    /// `[1, vocabulary]` of the token that follows them.
    ///
    /// # Panics
    ///
    /// If the cache or the model's context has no room for them.
    #[track_caller]
    pub fn next_logits(&self, ids: &Tensor, cache: &mut KvCache) -> Tensor {
        let count = ids.size(1);
        let states = self.network.states(ids, Some(&cache.advance(count, &self.device)));
        self.network.head(&states.narrow(1, count - 1, 1).squeeze(1))
    }

    /// Runs `work` in eval mode, without gradients and computing in `dtype`, then restores the mode.
    pub fn inference<T>(&self, dtype: DType, work: impl FnOnce() -> T) -> T {
        let _mode = self.scoped_eval();
        no_grad(|| autocast(dtype, work))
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
    /// `torch_dtype`, else that of its weights. In memory the weights are f32 regardless.
    pub fn stored_dtype(&self) -> DType {
        let of_weights = self.origin.map(|origin| origin.dtype);
        self.config.declared_dtype.or(of_weights).unwrap_or(DType::F32)
    }

    /// A CRC-32 of the weights as they were loaded, however they were sharded. A model that began
    /// with random weights has none.
    pub fn loaded_checksum(&self) -> Option<u32> {
        self.origin.map(|origin| origin.checksum)
    }
}
