//! The layers of BERT and its relatives, which work on packed tokens.

use rushlight::nn::{Activation, Dropout, Embedding, LayerNorm, Linear, Module, Visitor};
use rushlight::{AttentionOptions, DType, Result, Tensor};

use super::{BertConfig, Family};
use crate::heads::{Head, SequenceHead};
use crate::layers::attention::attend;
use crate::layers::paths::Paths;
use crate::layers::{Layers, embed};
use crate::{Backbone, Pass, Tokens};

pub(super) struct Bert {
    /// Every layer below, under its family's name for it.
    paths: Paths,
    embeddings: Embeddings,
    blocks: Vec<Block>,
    head: SequenceHead,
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
        let head = head(config, layers, &mut paths)?;
        Ok(Self { paths, embeddings, blocks, head })
    }
}

impl Backbone for Bert {
    fn states(&self, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        let mut x = self.embeddings.forward(tokens);
        for (block, number) in self.blocks.iter().zip(1..) {
            x = pass.block(|_| block.forward(&x, tokens, number == self.blocks.len()));
        }
        x
    }

    fn head(&self) -> Head<'_> {
        Head::Sequence(&self.head)
    }
}

impl Embeddings {
    fn new(config: &BertConfig, layers: &Layers<'_>, paths: &mut Paths) -> Result<Self> {
        let (settings, prefix) = (&config.settings, config.family.weight_map().prefix);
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

    fn forward(&self, tokens: &Tokens) -> Tensor {
        let id = |padding: Option<usize>| padding.map(|id| id as i64);
        let positions = match self.position_padding {
            Some(padding) => positions_after(padding, tokens),
            None => tokens.positions(),
        };
        let mut x = embed(&self.words, &tokens.ids(), id(self.word_padding));
        if let Some(segments) = &self.segments {
            // A single text lies wholly in the first segment.
            x = x + segments.weight().tensor().narrow(0, 0, 1).to(DType::F32);
        }
        let x = x + embed(&self.positions, &positions, id(self.position_padding));
        self.dropout.forward(&self.norm.forward(&x))
    }
}

/// RoBERTa's positions, which count from just after the `padding` id and pass over its tokens.
fn positions_after(padding: usize, tokens: &Tokens) -> Tensor {
    let mut positions = Vec::with_capacity(tokens.count());
    for row in tokens.packed_rows().expect("a classifier's rows are packed") {
        let mut last = padding;
        for &id in row {
            let is_padding = id as usize == padding;
            last += usize::from(!is_padding);
            positions.push(if is_padding { padding } else { last } as i64);
        }
    }
    positions.resize(tokens.count(), 0);
    Tensor::from_vec(positions, [tokens.count()], tokens.device())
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
        let prefix = config.family.weight_map().prefix;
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

    /// Maps `[count, width]` to the same. The head reads only the scored tokens, so the last block
    /// gives just those.
    fn forward(&self, all: &Tensor, tokens: &Tokens, is_last: bool) -> Tensor {
        let x = if is_last { tokens.scored(all) } else { all.clone() };
        let parts = [self.query.forward(&x), self.key.forward(all), self.value.forward(all)];
        let dropout = if self.dropout.is_training() { self.attention_dropout } else { 0.0 };
        let options = tokens.within_rows(AttentionOptions::new().dropout(dropout), is_last);
        let mixed = attend(parts.map(|part| part.unsqueeze(0)), self.heads, &options).squeeze(0);
        let mut change = self.attention_output.forward(&mixed);
        if self.drops_attention_output {
            change = self.dropout.forward(&change);
        }
        let x = self.attention_norm.forward(&(x + change));
        let change = self.narrow.forward(&self.activation.forward(&self.widen.forward(&x)));
        self.output_norm.forward(&(x + self.dropout.forward(&change)))
    }
}

fn head(config: &BertConfig, layers: &Layers<'_>, paths: &mut Paths) -> Result<SequenceHead> {
    let (family, settings) = (config.family, &config.settings);
    let width = settings.hidden_size;
    let rate = settings.classifier_dropout.unwrap_or(settings.hidden_dropout_prob);
    Ok(SequenceHead {
        pooler: paths.name(family.pooler(), layers.linear(width, width, true)?),
        output: paths.name(family.weight_map().output, layers.linear(width, layers.labels, true)?),
        dropout: paths.name("dropout", layers.dropout(rate)),
        drops_input: family == Family::Roberta,
        activation: if family == Family::DistilBert { Activation::Relu } else { Activation::Tanh },
    })
}
