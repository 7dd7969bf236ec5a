//! What every kind of model does alike: starting and loading.

use rushlight::nn::{Module, Visitor};
use rushlight::{DType, Device, Parameter, Result, Sharding, Tensor, autocast, no_grad};

use crate::config::{Fp8Layers, Packing};
use crate::formats::adapter;
use crate::formats::weights::{self, Origin, Weights};
use crate::generate::CacheView;
use crate::heads::{Head, LabelHead, LanguageHead, Pooling};
use crate::layers::paths::Paths;
use crate::layers::{Balance, Layers, Placement, Recompute};
use crate::{ModelConfig, ModelFiles, ModelKind, Network, Pass, Tokens};

/// The part of a model that does not depend on its task. [`CausalLm`](crate::CausalLm) and
/// the other [kinds](ModelKind) dereference to it, and are made of it by `try_from`.
///
/// Its parameters have the names that `transformers` gives them.
pub struct Model {
    pub(crate) network: Network,
    config: ModelConfig,
    device: Device,
    sharding: Option<Sharding>,
    pub(crate) origin: Option<Origin>,
}

/// Makes a struct with the field `model` a model of one kind, which dereferences to that field.
macro_rules! wraps_model {
    ($task:ty, $kind:expr) => {
        impl $task {
            /// As [`Model::new`], with [the head of this kind](ModelConfig::with_kind).
            pub fn new(config: &ModelConfig, device: &Device) -> Result<Self> {
                Ok(Self { model: Model::new(&config.clone().with_kind($kind)?, device)? })
            }

            /// As [`Model::load`], with [the head of this kind](ModelConfig::with_kind).
            pub fn load(config: &ModelConfig, files: &ModelFiles, device: &Device) -> Result<Self> {
                Ok(Self { model: Model::load(&config.clone().with_kind($kind)?, files, device)? })
            }
        }

        impl TryFrom<Model> for $task {
            type Error = rushlight::Error;

            fn try_from(model: Model) -> Result<Self> {
                model.config().require_kind($kind).map(|()| Self { model })
            }
        }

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
    /// Builds a model in training mode, with random weights of the spread that `transformers` uses.
    pub fn new(config: &ModelConfig, device: &Device) -> Result<Self> {
        config.check_complete()?;
        let model = Self::build(config, device)?;
        if !device.is_stand_in() {
            model.draw(&model.named_parameters()?)?;
        }
        model.adapt(config.lora.as_ref())?;
        // The config of a loaded model knows its untrained tokens, which shape its steps.
        for (table, ids) in model.tables().zip(&config.trained_rows).filter(|it| !it.1.is_empty()) {
            table.train(table.rows(ids.clone()))?;
        }
        Ok(model)
    }

    /// Loads a model from safetensors files, whole or sharded, and leaves it in eval mode.
    ///
    /// The host holds one tensor at a time. A missing or misshapen tensor is an error, and so is one
    /// that the config has no use for, unless it belongs to the head of another task. If the config
    /// has been given [`labels`](ModelConfig::labels) that the files have no head for, the head is random.
    pub fn load(config: &ModelConfig, files: &ModelFiles, device: &Device) -> Result<Self> {
        config.check_complete()?;
        let map = config.architecture.weight_map();
        let mut weights = Weights::open(files, config)?;
        weights.check_defining_shapes(config)?;
        let mut model = Self::build(config, device)?;
        if let Some(stored) = files.adapter()
            && config.lora.is_some()
        {
            let layers = weights.adapted_layers()?;
            model.config.lora = Some(model.continued_lora(stored, layers)?);
        }

        let mut drawn = model.named_parameters()?;
        drawn.retain(|(name, _)| {
            let is_replaced = config.labels.are_new && map.is_in_output(name);
            let is_absent = map.is_in_head(name) && !weights.contains(name);
            let is_unused = map.is_unused(name) && !weights.contains(name);
            is_replaced || (is_absent && config.labels.are_chosen) || is_unused
        });
        if drawn.iter().any(|(name, _)| map.is_in_output(name) && weights.contains(name)) {
            log::warn!("the model was trained for other labels, so its last layer starts anew");
        }
        drawn.iter().for_each(|(name, _)| weights.discard(name));
        model.draw(&drawn)?;

        let base = model.named_parameters()?;
        model.adapt(model.config.lora.as_ref())?;
        if let Some(stored) = files.adapter()
            && config.lora.is_none()
        {
            model.adapt_packed_layers(stored, &weights)?;
        }
        let mut stored = if files.adapter().is_some() { model.named_parameters()? } else { base };
        stored.retain(|(name, _)| drawn.iter().all(|(drawn, _)| drawn != name));
        weights.load_statistics(&model.tree()?)?;
        let rows = weights.take_rows(config, device)?;
        let origin = weights.load_into(&stored)?;
        adapter::check_base(files, &origin.base)?;
        model.origin = Some(origin);
        if config.lora.is_some() {
            model.config.trained_rows = model.train_rows(rows)?;
        } else {
            model.merge_rows(rows)?;
        }
        model.eval();
        Ok(model)
    }

    fn build(config: &ModelConfig, device: &Device) -> Result<Self> {
        let network = config.architecture.build(&Layers {
            device,
            dtype: config.weights_dtype,
            has_four_bits: config.packing != Packing::Dense,
            has_mxfp4: config.has_mxfp4,
            fp8_layers: match (&config.lora, config.weights_dtype) {
                (Some(_), DType::BF16) => config.fp8_layers,
                _ => Fp8Layers::None,
            },
            dropout: config.dropout,
            labels: config.labels.names.len(),
            predicts_tokens: config.kind() == ModelKind::CausalLm,
            recompute: Recompute(config.savings.recomputes),
            placement: Placement::of(config),
        })?;
        let map = config.architecture.weight_map();
        for (name, parameter) in network.named_parameters()? {
            let is_trained_whole = config.lora.is_some() && map.is_in_head(&name);
            let dtype = if is_trained_whole { DType::F32 } else { config.weights_dtype };
            let is_turned = parameter.is_fp8() && map.is_transposed(&name);
            if parameter.is_packed() && (is_turned || !map.is_block_matrix(&name)) {
                // A layer has no name while it is made, so every linear one starts packed.
                parameter.replace(&Tensor::zeros(parameter.shape(), dtype, device))?;
                parameter.set_trainable(true);
            } else if parameter.dtype() != dtype {
                parameter.replace(&parameter.tensor().detach().to(dtype))?;
            }
            if map.is_unused(&name) {
                parameter.set_trainable(false);
            }
        }
        let sharding = network.named_parameters()?.iter().find_map(|(_, it)| it.sharding());
        let model = Self {
            network,
            config: config.clone(),
            device: device.clone(),
            sharding,
            origin: None,
        };
        let kind = match model.network_head() {
            Some(Head::Language(_)) => ModelKind::CausalLm,
            Some(Head::Labels(_)) if config.kind() == ModelKind::TokenClassifier => config.kind(),
            Some(Head::Labels(_)) => ModelKind::TextClassifier,
            Some(Head::None) => ModelKind::Embedder,
            None => ModelKind::ImageClassifier,
        };
        assert!(kind == config.kind(), "the architecture of {} has built {kind}", config.kind());
        Ok(model)
    }

    /// Gives the matrices among `parameters` random values. One plan draws them all in place, so
    /// that its kernels compile side by side, unless several would have to come from the host for it.
    fn draw(&self, parameters: &[(String, Parameter)]) -> Result<()> {
        let are_some_on_host = self.device.stats().host_bytes() > 0;
        for (name, parameter) in parameters.iter().filter(|(_, one)| one.shape().len() > 1) {
            parameter.draw(self.config.architecture.initial_spread(name));
            if are_some_on_host {
                self.device.flush()?;
            }
        }
        self.device.flush()
    }

    /// The bytes of the largest dense weight that must be on the device whole as the model starts, to
    /// be drawn, merged or searched for untrained rows.
    #[doc(hidden)]
    pub fn largest_starting_weight(&self, is_drawn: bool) -> Result<usize> {
        let map = self.config().architecture.weight_map();
        let mut weights = self.named_parameters()?;
        weights.retain(|(name, it)| !it.is_packed() && (is_drawn || !map.is_lookup(name)));
        let bytes = |it: &Parameter| it.shape().iter().product::<usize>() * it.dtype().size();
        Ok(weights.iter().map(|(_, it)| bytes(it)).max().unwrap_or(0))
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

    /// The states of the scored tokens.
    #[track_caller]
    pub(crate) fn states(&self, tokens: &Tokens, cache: Option<CacheView<'_>>) -> Tensor {
        self.states_and_balance(tokens, cache).0
    }

    /// With how the tokens were routed, if the config asks for a balancing loss.
    #[track_caller]
    pub(crate) fn states_and_balance(
        &self,
        tokens: &Tokens,
        cache: Option<CacheView<'_>>,
    ) -> (Tensor, Option<Balance>) {
        let Network::Tokens(backbone) = &self.network else { unreachable!("its kind was checked") };
        let mut pass = Pass::new(&self.config, tokens, cache);
        let states = self.compute(|| backbone.states(tokens, &mut pass));
        let scored = tokens.scored_count();
        assert!(
            states.rank() == 2 && states.size(0) == scored,
            "a backbone must give a state for each of the {scored} scored tokens, not {states:?}; end it with `tokens.scored`"
        );
        (states, pass.balance)
    }

    /// `[rows, width]`, of rows that are each scored at their first token. The last token of a row
    /// is the last that is not `padding`.
    #[track_caller]
    pub(crate) fn pooled(&self, tokens: &Tokens, pooling: Pooling, padding: Option<u32>) -> Tensor {
        self.check_rows(tokens);
        match pooling {
            Pooling::First => self.states(tokens, None),
            Pooling::Mean => tokens.row_means(&self.states(&tokens.all_scored(), None)),
            Pooling::Last => {
                let last = |ids: &[u32]| ids.iter().rposition(|&id| Some(id) != padding);
                self.states(&tokens.scored_at(|ids| last(ids).unwrap_or(0)), None)
            }
        }
    }

    #[track_caller]
    pub(crate) fn check_rows(&self, tokens: &Tokens) {
        let rows = tokens.packed_rows().expect("the model reads packed rows");
        let longest = rows.iter().map(Vec::len).max().unwrap_or(0);
        let context = self.config().context_length();
        assert!(longest <= context, "a row has {longest} tokens, but the model reads {context}");
    }

    fn network_head(&self) -> Option<Head<'_>> {
        match &self.network {
            Network::Tokens(backbone) => Some(backbone.head()),
            Network::Images(_) => None,
        }
    }

    pub(crate) fn language_head(&self) -> Option<LanguageHead<'_>> {
        match self.network_head()? {
            Head::Language(head) => Some(head),
            _ => None,
        }
    }

    pub(crate) fn label_head(&self) -> &LabelHead {
        let Some(Head::Labels(head)) = self.network_head() else {
            unreachable!("its kind was checked")
        };
        head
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

    /// The ranks that its weights are divided among, if it was built or loaded [so](rushlight::sharded).
    pub fn sharding(&self) -> Option<&Sharding> {
        self.sharding.as_ref()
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
