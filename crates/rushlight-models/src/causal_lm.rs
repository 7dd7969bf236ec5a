//! A language model of any supported architecture.

use rushlight::{DType, Device, Result, Tensor};

use crate::architecture::{Decoder, Network};
use crate::model::wraps_model;
use crate::{KvCache, Model, ModelConfig, ModelFiles, ModelKind};

/// A model that predicts each next token: GPT-2, Llama, Mistral, Qwen2 or Qwen3.
pub struct CausalLm {
    model: Model,
}

wraps_model!(CausalLm);

impl CausalLm {
    /// Builds a model in training mode, with random weights of the spread that `transformers` uses.
    pub fn new(config: &ModelConfig, device: &Device) -> Result<Self> {
        Ok(Self { model: Model::random(ModelKind::CausalLm, config, device)? })
    }

    /// Loads a model from safetensors files, whole or sharded, and leaves it in eval mode.
    ///
    /// The host holds one tensor at a time. A missing or misshapen tensor is an error, and so is
    /// one that the config has no use for, unless it belongs to the head of another task.
    pub fn load(config: &ModelConfig, files: &ModelFiles, device: &Device) -> Result<Self> {
        Ok(Self { model: Model::pretrained(ModelKind::CausalLm, config, files, device)? })
    }

    /// The logits `[batch, positions, vocabulary]` of the token after each of `ids`, which is
    /// `[batch, positions]`. Rows may be padded on the right with any id.
    pub fn forward(&self, ids: &Tensor) -> Tensor {
        self.compute(|| self.decoder().tables().logits(&self.decoder().states(ids, None)))
    }

    /// The logits `[count, vocabulary]` at `places`, which counts through the rows of `ids` one
    /// after another. The head is not computed for the other tokens.
    pub fn forward_at(&self, ids: &Tensor, places: &Tensor) -> Tensor {
        self.compute(|| {
            let states = self.decoder().states(ids, None).flatten(0, 1);
            self.decoder().tables().logits(&states.index_select(0, places))
        })
    }

    /// An empty cache in `dtype`, for one sequence of up to `capacity` tokens.
    pub fn kv_cache(&self, capacity: usize, dtype: DType) -> Result<KvCache> {
        KvCache::new(self.config().architecture.sizes(), capacity, dtype, self.device())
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
        let cache = cache.advance(count, self.device());
        self.compute(|| {
            let states = self.decoder().states(ids, Some(&cache));
            self.decoder().tables().logits(&states.narrow(1, count - 1, 1).squeeze(1))
        })
    }

    fn decoder(&self) -> &dyn Decoder {
        let Network::Decoder(decoder) = &self.network else { unreachable!("its kind was checked") };
        &**decoder
    }
}
