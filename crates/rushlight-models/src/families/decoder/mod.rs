//! What Llama and all its relatives have around their blocks: the settings, the embedding and the head.

mod body;
mod experts;
mod gguf;
mod settings;

use std::sync::Arc;

use rushlight::nn::{Embedding, Linear, Module, Visitor};
use rushlight::{Result, Tensor};
use serde::Serialize;

pub(super) use self::body::{RotaryBlock, RotaryBody};
pub(super) use self::experts::StoredExperts;
pub(super) use self::settings::{Defaults, Settings, Stored, check_heads, nullable};
use crate::heads::{Head, LanguageHead};
use crate::layers::{ExpertSettings, Layers, TokenTable};
use crate::{
    Architecture, Backbone, GgufLayout, ModelKind, Network, Pass, Sizes, Tokens, WeightMap,
};

const LORA_TARGETS: [&str; 7] =
    ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];

/// The settings of a family's blocks.
pub(super) trait Blocks: Serialize + Send + Sync + 'static {
    /// The most tokens in a row.
    fn context(&self) -> usize;

    fn build(&self, settings: &Settings, layers: &Layers<'_>) -> Result<Box<dyn Body>>;

    /// As in [`Architecture`].
    fn cache_widths(&self, settings: &Settings) -> Vec<usize> {
        vec![settings.cache_width(); settings.layers]
    }

    /// Likewise.
    fn state_sizes(&self) -> Vec<usize> {
        Vec::new()
    }

    /// Its settings as llama.cpp wants them, or else what that lacks.
    fn gguf(&self, _: &Settings, _: Ends) -> Result<GgufLayout, String> {
        Err("this model_type".into())
    }

    /// The map of its files, given that of Llama's.
    fn weight_map(&self, usual: WeightMap) -> WeightMap {
        usual
    }

    /// Layers of the last block, with their outputs, that fix the size of all.
    fn defining_layers(&self, settings: &Settings) -> Vec<(&'static str, usize)> {
        let queries = settings.num_attention_heads * settings.head_dim;
        vec![("self_attn.q_proj", queries), ("mlp.up_proj", settings.intermediate_size)]
    }

    /// The last block with experts, the module in it that holds them, and their settings.
    fn last_experts(&self, _: &Settings) -> Option<(usize, String, ExpertSettings)> {
        None
    }

    /// Roughly the parameters that it has beyond those of a Llama with the same settings.
    fn further_parameters(&self, _: &Settings) -> f64 {
        0.0
    }
}

/// All that `model` holds behind its embedding. Fields are named as in files, since they name the parameters.
pub(super) trait Body: Module + Send + Sync {
    /// Maps the f32 vectors of all tokens to the states of the scored ones.
    fn states(&self, embedded: Tensor, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor;
}

/// What a family changes outside its blocks.
#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Ends {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub embedding_multiplier: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logits_scaling: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub final_logit_softcapping: Option<f64>,
}

#[derive(Serialize)]
pub(super) struct Decoder<B> {
    #[serde(flatten)]
    pub settings: Settings,
    #[serde(flatten)]
    pub blocks: B,
    #[serde(flatten)]
    pub ends: Ends,
    /// How the names of its other classes in `transformers` start.
    #[serde(skip)]
    pub class_stem: &'static str,
    /// Whether one of those classifies texts.
    #[serde(skip)]
    pub classifies_texts: bool,
    /// As in [`Architecture`].
    #[serde(skip)]
    pub rereads_past: Option<usize>,
    #[serde(skip)]
    pub accounts_for: &'static [&'static str],
}

impl<B: Blocks> Decoder<B> {
    pub fn new(settings: Settings, blocks: B) -> Self {
        Self {
            class_stem: settings.class.trim_end_matches("ForCausalLM"),
            classifies_texts: true,
            settings,
            blocks,
            ends: Ends::default(),
            rereads_past: None,
            accounts_for: &[],
        }
    }

    pub fn finished(self) -> Result<Arc<dyn Architecture>> {
        Ok(Arc::new(self))
    }
}

impl<B: Blocks> Architecture for Decoder<B> {
    fn sizes(&self) -> Sizes {
        let Settings { vocab_size: vocabulary, hidden_size: width, layers, .. } = self.settings;
        Sizes { vocabulary, context: self.blocks.context(), width, layers, image: None }
    }

    fn cache_widths(&self) -> Vec<usize> {
        self.blocks.cache_widths(&self.settings)
    }

    fn state_sizes(&self) -> Vec<usize> {
        self.blocks.state_sizes()
    }

    fn rereads_past(&self) -> Option<usize> {
        self.rereads_past
    }

    fn class_as(&self, kind: ModelKind) -> Option<String> {
        let exists = self.classifies_texts || !kind.has_labels();
        exists.then(|| format!("{}{}", self.class_stem, kind.class_ending()))
    }

    fn accounts_for(&self) -> &'static [&'static str] {
        self.accounts_for
    }

    fn gguf(&self) -> Result<GgufLayout, String> {
        self.blocks.gguf(&self.settings, self.ends)
    }

    fn weight_map(&self) -> WeightMap {
        self.blocks.weight_map(WeightMap {
            class: self.settings.class,
            prefix: "model.",
            ignored: &["rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"],
            tables: Some(["model.embed_tokens", "lm_head"]),
            is_tied: self.settings.tie_word_embeddings,
            lora_targets: &LORA_TARGETS,
            ..WeightMap::default()
        })
    }

    fn describe(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    fn parameter_estimate(&self) -> f64 {
        let settings = &self.settings;
        let attention =
            2 * settings.num_attention_heads * settings.head_dim + settings.cache_width();
        let blocks = settings.layers * (attention + 3 * settings.intermediate_size);
        let tables = settings.vocab_size * if settings.tie_word_embeddings { 1 } else { 2 };
        (blocks + tables) as f64 * settings.hidden_size as f64
            + self.blocks.further_parameters(settings)
    }

    fn defining_shapes(&self) -> Vec<(String, Vec<usize>)> {
        let (width, last) = (self.settings.hidden_size, self.settings.layers - 1);
        let in_last =
            |(name, rows)| (format!("model.layers.{last}.{name}.weight"), vec![rows, width]);
        let table = ("model.embed_tokens.weight".to_owned(), vec![self.settings.vocab_size, width]);
        let experts = self.blocks.last_experts(&self.settings).map(|(layer, module, experts)| {
            let name = format!("model.layers.{layer}.{module}.down_proj.weight");
            let shape =
                self.weight_map().stored_shape(&name, &[experts.count, width, experts.inner]);
            (name, shape)
        });
        [table]
            .into_iter()
            .chain(experts)
            .chain(self.blocks.defining_layers(&self.settings).into_iter().map(in_last))
            .collect()
    }

    fn initial_spread(&self, _: &str) -> f64 {
        self.settings.initializer_range
    }

    fn build(&self, layers: &Layers<'_>) -> Result<Network> {
        let Settings { vocab_size, hidden_size, tie_word_embeddings, pad_token_id, .. } =
            self.settings;
        Ok(Network::Tokens(Box::new(DecoderNetwork {
            model: Stack {
                embed_tokens: layers.embedding(vocab_size, hidden_size)?.into(),
                body: self.blocks.build(&self.settings, layers)?,
            },
            lm_head: layers.language_output(hidden_size, vocab_size, tie_word_embeddings)?,
            padding: pad_token_id,
            ends: self.ends,
        })))
    }
}

#[derive(Module)]
struct DecoderNetwork {
    model: Stack,
    /// Absent when the head is tied to the token embedding.
    lm_head: Option<TokenTable<Linear>>,
    padding: Option<i64>,
    #[module(skip)]
    ends: Ends,
}

struct Stack {
    embed_tokens: TokenTable<Embedding>,
    body: Box<dyn Body>,
}

impl Module for Stack {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        visitor.field("embed_tokens", &self.embed_tokens);
        self.body.visit(visitor);
    }
}

impl Backbone for DecoderNetwork {
    fn states(&self, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        let mut embedded = self.model.embed_tokens.embed(&tokens.ids(), self.padding);
        if let Some(multiplier) = self.ends.embedding_multiplier {
            embedded = embedded * multiplier;
        }
        self.model.body.states(embedded, tokens, pass)
    }

    fn head(&self) -> Head<'_> {
        let mut head = LanguageHead::new(&self.model.embed_tokens, self.lm_head.as_ref());
        (head.divisor, head.soft_cap) =
            (self.ends.logits_scaling, self.ends.final_logit_softcapping);
        Head::Language(head)
    }
}
