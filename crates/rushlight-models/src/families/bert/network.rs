//! The layers of BERT and its relatives, which work on packed tokens.

use rushlight::nn::{Activation, Dropout, Embedding, LayerNorm, Linear, Module, Visitor};
use rushlight::{AttentionOptions, DType, Result, Tensor};

use super::relative::{BUCKETS, RelativeAttention};
use super::{BertConfig, Family};
use crate::heads::{Head, HiddenLayer, LabelHead, Pooling};
use crate::layers::attending::attend;
use crate::layers::paths::Paths;
use crate::layers::{Layers, embed};
use crate::{Architecture, Backbone, ModelKind, Pass, Tokens};

pub(super) struct Bert {
    /// Every layer below, under its family's name for it.
    paths: Paths,
    embeddings: Embeddings,
    blocks: Vec<Block>,
    /// Only MPNet has one.
    relative_bias: Option<Embedding>,
    head: Option<LabelHead>,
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
        let (settings, mut relative_bias) = (&config.settings, None);
        if config.family == Family::MpNet {
            let table = layers.embedding(BUCKETS, settings.num_attention_heads)?;
            relative_bias = Some(paths.name("mpnet.encoder.relative_attention_bias", table));
        }
        for pooler in config.weight_map().unused {
            let width = settings.hidden_size;
            paths.insert(&format!("{pooler}.dense"), layers.linear(width, width, true)?);
        }
        let head =
            config.kind.has_labels().then(|| head(config, layers, &mut paths)).transpose()?;
        Ok(Self { paths, embeddings, blocks, relative_bias, head })
    }
}

impl Backbone for Bert {
    fn states(&self, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        let mut x = self.embeddings.forward(tokens);
        if let Some(table) = &self.relative_bias {
            let attention = RelativeAttention::new(table, tokens);
            for block in &self.blocks {
                x = pass
                    .block(|_| block.forward(&x, &x, |parts, rate| attention.attend(parts, rate)));
            }
            return tokens.scored(&x);
        }
        for (block, number) in self.blocks.iter().zip(1..) {
            // The head reads only the scored tokens, so the last block gives just those.
            let is_last = number == self.blocks.len();
            let mix = |parts: [Tensor; 3], rate| {
                let options = tokens.within_rows(AttentionOptions::new().dropout(rate), is_last);
                attend(parts.map(|part| part.unsqueeze(0)), block.heads, &options).squeeze(0)
            };
            x = pass.block(|_| {
                block.forward(&if is_last { tokens.scored(&x) } else { x.clone() }, &x, mix)
            });
        }
        x
    }

    fn head(&self) -> Head<'_> {
        self.head.as_ref().map_or(Head::None, Head::Labels)
    }
}

impl Embeddings {
    fn new(config: &BertConfig, layers: &Layers<'_>, paths: &mut Paths) -> Result<Self> {
        let (settings, prefix) = (&config.settings, config.weight_map().prefix);
        let (width, at) = (settings.hidden_size, |name: &str| format!("{prefix}embeddings.{name}"));
        let mut table = |name: &str, count| -> Result<_> {
            Ok(paths.name(&at(name), layers.embedding(count, width)?))
        };
        Ok(Self {
            words: table("word_embeddings", settings.vocab_size)?,
            positions: table("position_embeddings", settings.max_position_embeddings)?,
            segments: (!matches!(config.family, Family::DistilBert | Family::MpNet))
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
            let table = segments.weight().tensor();
            let of_type = |kind| table.narrow(0, kind, 1).to(DType::F32);
            x = x + match tokens.second_texts() {
                Some(is_second) if table.size(0) > 1 => {
                    is_second.unsqueeze(1).select(of_type(1), of_type(0))
                }
                _ => of_type(0),
            };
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
        let prefix = config.weight_map().prefix;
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

    /// Maps the states `x` of some of `all` tokens to the same. `mix` is the attention of queries, keys
    /// and values, under a rate of dropout.
    fn forward(
        &self,
        x: &Tensor,
        all: &Tensor,
        mix: impl FnOnce([Tensor; 3], f64) -> Tensor,
    ) -> Tensor {
        let parts = [self.query.forward(x), self.key.forward(all), self.value.forward(all)];
        let mixed =
            mix(parts, if self.dropout.is_training() { self.attention_dropout } else { 0.0 });
        let mut change = self.attention_output.forward(&mixed);
        if self.drops_attention_output {
            change = self.dropout.forward(&change);
        }
        let x = self.attention_norm.forward(&(x + change));
        let change = self.narrow.forward(&self.activation.forward(&self.widen.forward(&x)));
        self.output_norm.forward(&(x + self.dropout.forward(&change)))
    }
}

fn head(config: &BertConfig, layers: &Layers<'_>, paths: &mut Paths) -> Result<LabelHead> {
    let (family, settings) = (config.family, &config.settings);
    let (width, is_on_texts) = (settings.hidden_size, config.kind == ModelKind::TextClassifier);
    let rate = match settings.classifier_dropout {
        Some(own) if is_on_texts || family != Family::DistilBert => own,
        _ => settings.hidden_dropout_prob,
    };
    let mut hidden = None;
    if is_on_texts {
        hidden = Some(HiddenLayer {
            drops_input: family.follows_roberta(),
            dense: paths.name(family.hidden_layer(), layers.linear(width, width, true)?),
            activation: if family == Family::DistilBert {
                Activation::Relu
            } else {
                Activation::Tanh
            },
            norm: None,
        });
    }
    Ok(LabelHead {
        pooling: Pooling::First,
        hidden,
        output: paths.name(config.weight_map().output, layers.linear(width, layers.labels, true)?),
        dropout: paths.name("dropout", layers.dropout(rate)),
    })
}
