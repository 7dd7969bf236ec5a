//! The layers of BERT and its relatives, which work on packed tokens.

use rushlight::nn::{Activation, Dropout, Embedding, LayerNorm, Linear, Module, Visitor};
use rushlight::{AttentionOptions, DType, Result, Tensor};

use super::{BertConfig, Family};
use crate::TextBatch;
use crate::architecture::Encoder;
use crate::attention::attend;
use crate::layers::{Layers, Recompute, embed};
use crate::paths::Paths;

pub(super) struct Bert {
    /// Every layer below, under its family's name for it.
    paths: Paths,
    embeddings: Embeddings,
    blocks: Vec<Block>,
    head: Head,
    recompute: Recompute,
}

struct Embeddings {
    words: Embedding,
    positions: Embedding,
    segments: Option<Embedding>,
    norm: LayerNorm,
    dropout: Dropout,
    word_padding: Option<usize>,
    position_padding: Option<usize>,
}

struct Block {
    query: Linear,
    key: Linear,
    value: Linear,
    attention_output: Linear,
    attention_norm: LayerNorm,
    widen: Linear,
    narrow: Linear,
    output_norm: LayerNorm,
    dropout: Dropout,
    drops_attention_output: bool,
    attention_dropout: f64,
    heads: usize,
    activation: Activation,
}

struct Head {
    pooler: Linear,
    output: Linear,
    dropout: Dropout,
    drops_input: bool,
    activation: Activation,
}

impl Module for Bert {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.paths.visit(visitor);
    }
}

impl Bert {
    pub fn new(config: &BertConfig, layers: &Layers<'_>) -> Result<Self> {
        let mut paths = Paths::default();
        let embeddings = Embeddings::new(config, layers, &mut paths)?;
        let blocks = (0..config.settings.num_hidden_layers)
            .map(|number| Block::new(config, number, layers, &mut paths))
            .collect::<Result<_>>()?;
        let head = Head::new(config, layers, &mut paths)?;
        Ok(Self { paths, embeddings, blocks, head, recompute: layers.recompute })
    }
}

impl Encoder for Bert {
    fn logits(&self, batch: &TextBatch) -> Tensor {
        let mut x = self.embeddings.forward(batch);
        for (block, number) in self.blocks.iter().zip(1..) {
            x = self.recompute.block(|| block.forward(&x, batch, number == self.blocks.len()));
        }
        self.head.forward(&x)
    }
}

impl Embeddings {
    fn new(config: &BertConfig, layers: &Layers<'_>, paths: &mut Paths) -> Result<Self> {
        let (settings, prefix) = (&config.settings, config.family.storage().prefix);
        let (width, at) = (settings.hidden_size, |name: &str| format!("{prefix}embeddings.{name}"));
        let mut table = |name: &str, count| -> Result<_> {
            Ok(paths.name(&at(name), layers.embedding(count, width)?))
        };
        Ok(Self {
            words: table("word_embeddings", settings.vocab_size)?,
            positions: table("position_embeddings", settings.max_position_embeddings)?,
            segments: (config.family != Family::DistilBert)
                .then(|| table("token_type_embeddings", settings.type_vocab_size))
                .transpose()?,
            norm: paths.name(&at("LayerNorm"), layers.layer_norm(width, settings.layer_norm_eps)?),
            dropout: paths.name(&at("dropout"), layers.dropout(settings.hidden_dropout_prob)),
            word_padding: settings.pad_token_id,
            position_padding: config.position_padding(),
        })
    }

    fn forward(&self, batch: &TextBatch) -> Tensor {
        let id = |padding: Option<usize>| padding.map(|id| id as i64);
        let positions = batch.position_ids(self.position_padding);
        let mut x = embed(&self.words, &batch.ids, id(self.word_padding));
        if let Some(segments) = &self.segments {
            // A single text lies wholly in the first segment.
            x = x + segments.weight().tensor().narrow(0, 0, 1).to(DType::F32);
        }
        let x = x + embed(&self.positions, &positions, id(self.position_padding));
        self.dropout.forward(&self.norm.forward(&x))
    }
}

impl Block {
    fn new(
        config: &BertConfig,
        number: usize,
        layers: &Layers<'_>,
        paths: &mut Paths,
    ) -> Result<Self> {
        let (settings, names) = (&config.settings, config.family.block_names());
        let (width, inner) = (settings.hidden_size, settings.intermediate_size);
        let prefix = config.family.storage().prefix;
        let at = |name: &str| format!("{prefix}{}.{number}.{name}", names.list);
        let square = || layers.linear(width, width, true);
        let norm = || layers.layer_norm(width, settings.layer_norm_eps);
        Ok(Self {
            query: paths.name(&at(names.query), square()?),
            key: paths.name(&at(names.key), square()?),
            value: paths.name(&at(names.value), square()?),
            attention_output: paths.name(&at(names.attention_output), square()?),
            attention_norm: paths.name(&at(names.attention_norm), norm()?),
            widen: paths.name(&at(names.widen), layers.linear(width, inner, true)?),
            narrow: paths.name(&at(names.narrow), layers.linear(inner, width, true)?),
            output_norm: paths.name(&at(names.output_norm), norm()?),
            dropout: paths.name(&at("dropout"), layers.dropout(settings.hidden_dropout_prob)),
            drops_attention_output: config.family != Family::DistilBert,
            attention_dropout: layers.dropout_rate(settings.attention_probs_dropout_prob),
            heads: settings.num_attention_heads,
            activation: config.activation,
        })
    }

    /// Maps `[tokens, width]` to the same. The head reads only each row's first token, so the last
    /// block gives just `[rows, width]`.
    fn forward(&self, all: &Tensor, batch: &TextBatch, is_last: bool) -> Tensor {
        let x = if is_last { batch.first_tokens(all) } else { all.clone() };
        let (query, key, value) =
            (self.query.forward(&x), self.key.forward(all), self.value.forward(all));
        let query = if is_last { query.unsqueeze(1) } else { batch.pad(&query) };
        let dropout = if self.dropout.is_training() { self.attention_dropout } else { 0.0 };
        let options = AttentionOptions::new().lengths(&batch.lengths).dropout(dropout);
        let mixed = attend([query, batch.pad(&key), batch.pad(&value)], self.heads, &options);
        let mixed = if is_last { mixed.squeeze(1) } else { batch.pack(&mixed) };
        let mut change = self.attention_output.forward(&mixed);
        if self.drops_attention_output {
            change = self.dropout.forward(&change);
        }
        let x = self.attention_norm.forward(&(x + change));
        let change = self.narrow.forward(&self.activation.forward(&self.widen.forward(&x)));
        self.output_norm.forward(&(x + self.dropout.forward(&change)))
    }
}

impl Head {
    fn new(config: &BertConfig, layers: &Layers<'_>, paths: &mut Paths) -> Result<Self> {
        let (family, settings) = (config.family, &config.settings);
        let width = settings.hidden_size;
        let rate = settings.classifier_dropout.unwrap_or(settings.hidden_dropout_prob);
        Ok(Self {
            pooler: paths.name(family.pooler(), layers.linear(width, width, true)?),
            output: paths.name(family.storage().output, layers.linear(width, layers.labels, true)?),
            dropout: paths.name("dropout", layers.dropout(rate)),
            drops_input: family == Family::Roberta,
            activation: if family == Family::DistilBert {
                Activation::Relu
            } else {
                Activation::Tanh
            },
        })
    }

    fn forward(&self, first_tokens: &Tensor) -> Tensor {
        let x = if self.drops_input { &self.dropout.forward(first_tokens) } else { first_tokens };
        self.output
            .forward(&self.dropout.forward(&self.activation.forward(&self.pooler.forward(x))))
    }
}
