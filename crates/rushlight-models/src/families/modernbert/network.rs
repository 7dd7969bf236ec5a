//! ModernBERT's layers: norms before each branch, rotary positions, a gated MLP, and attention that
//! in most layers sees only a window on each side.

use rushlight::nn::{Activation, Dropout, Embedding, Linear, Module, Visitor};
use rushlight::{AttentionOptions, Result, Tensor};

use super::{LayerType, ModernBertConfig};
use crate::heads::{Head, HiddenLayer, LabelHead};
use crate::layers::attending::in_entries;
use crate::layers::paths::Paths;
use crate::layers::{Angles, Layers, Norm, Rope, embed};
use crate::{Backbone, Pass, Tokens};

pub(super) struct ModernBert {
    /// Every layer below, under its name in files.
    paths: Paths,
    words: Embedding,
    padding: Option<i64>,
    first_norm: Norm,
    dropout: Dropout,
    blocks: Vec<Block>,
    final_norm: Norm,
    /// Those of the global layers and of the local ones.
    ropes: [Rope; 2],
    /// The tokens on each side that a token of a local layer sees.
    reach: usize,
    head: Option<LabelHead>,
}

struct Block {
    layer_type: LayerType,
    /// The first block follows the embeddings' norm, and has none.
    attention_norm: Option<Norm>,
    qkv: Linear,
    attention_output: Linear,
    attention_dropout: Dropout,
    attention_rate: f64,
    heads: usize,
    mlp_norm: Norm,
    widen: Linear,
    activation: Activation,
    mlp_dropout: Dropout,
    narrow: Linear,
}

impl Module for ModernBert {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.paths.visit(visitor);
    }
}

impl ModernBertConfig {
    fn norm(&self, layers: &Layers<'_>) -> Result<Norm> {
        let settings = &self.settings;
        Norm::new(settings.hidden_size, settings.norm_eps, settings.norm_bias, layers)
    }
}

impl ModernBert {
    pub fn new(config: &ModernBertConfig, layers: &Layers<'_>) -> Result<Self> {
        let (settings, mut paths) = (&config.settings, Paths::default());
        let table = layers.embedding(settings.vocab_size, settings.hidden_size)?;
        let global = settings.global_rope_theta;
        let head_size = settings.hidden_size / settings.num_attention_heads;
        Ok(Self {
            words: paths.name("model.embeddings.tok_embeddings", table),
            padding: settings.pad_token_id,
            first_norm: paths.name("model.embeddings.norm", config.norm(layers)?),
            dropout: paths
                .name("model.embeddings.drop", layers.dropout(settings.embedding_dropout)),
            blocks: (0..settings.num_hidden_layers)
                .map(|number| Block::new(config, number, layers, &mut paths))
                .collect::<Result<_>>()?,
            final_norm: paths.name("model.final_norm", config.norm(layers)?),
            ropes: [global, settings.local_rope_theta.unwrap_or(global)]
                .map(|it| Rope::new(it, head_size)),
            reach: settings.local_attention / 2,
            head: config.kind.has_labels().then(|| head(config, layers, &mut paths)).transpose()?,
            paths,
        })
    }
}

impl Backbone for ModernBert {
    fn states(&self, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        let angles = self.ropes.each_ref().map(|rope| rope.angles(tokens));
        let [starts, ends] = tokens.row_bounds();
        let places = Tensor::arange(tokens.count(), tokens.device());
        let near = [starts.maximum(&places - self.reach), ends.minimum(&places + (self.reach + 1))];
        let ranges = [[starts, ends], near]
            .map(|[starts, ends]| AttentionOptions::new().ranges(&starts, &ends));

        let mut x = embed(&self.words, &tokens.ids(), self.padding);
        x = self.dropout.forward(&self.first_norm.forward(&x));
        for block in &self.blocks {
            let kind = usize::from(block.layer_type == LayerType::Local);
            x = pass.block(|_| {
                let x = &x + block.attend(&x, tokens, &angles[kind], &ranges[kind]);
                &x + block.feed_forward(&x)
            });
        }
        self.final_norm.forward(&tokens.scored(&x))
    }

    fn head(&self) -> Head<'_> {
        self.head.as_ref().map_or(Head::None, Head::Labels)
    }
}

impl Block {
    fn new(
        config: &ModernBertConfig,
        number: usize,
        layers: &Layers<'_>,
        paths: &mut Paths,
    ) -> Result<Self> {
        let settings = &config.settings;
        let at = |name: &str| format!("model.layers.{number}.{name}");
        let (width, inner) = (settings.hidden_size, settings.intermediate_size);
        let first_norm = (number > 0).then(|| config.norm(layers)).transpose()?;
        Ok(Self {
            layer_type: settings.layer_type(number),
            attention_norm: first_norm.map(|norm| paths.name(&at("attn_norm"), norm)),
            qkv: paths
                .name(&at("attn.Wqkv"), layers.linear(width, 3 * width, settings.attention_bias)?),
            attention_output: paths
                .name(&at("attn.Wo"), layers.linear(width, width, settings.attention_bias)?),
            attention_dropout: paths
                .name(&at("attn.out_drop"), layers.dropout(settings.attention_dropout)),
            attention_rate: layers.dropout_rate(settings.attention_dropout),
            heads: settings.num_attention_heads,
            mlp_norm: paths.name(&at("mlp_norm"), config.norm(layers)?),
            widen: paths.name(&at("mlp.Wi"), layers.linear(width, 2 * inner, settings.mlp_bias)?),
            activation: config.activation,
            mlp_dropout: paths.name(&at("mlp.drop"), layers.dropout(settings.mlp_dropout)),
            narrow: paths.name(&at("mlp.Wo"), layers.linear(inner, width, settings.mlp_bias)?),
        })
    }

    fn attend(
        &self,
        x: &Tensor,
        tokens: &Tokens,
        angles: &Angles,
        ranges: &AttentionOptions,
    ) -> Tensor {
        let normed = self.attention_norm.as_ref().map(|norm| norm.forward(x));
        let all = self.qkv.forward(normed.as_ref().unwrap_or(x)).chunk(3, 1);
        let heads = |part: &Tensor| part.unflatten(1, [self.heads, x.size(1) / self.heads]);
        let parts = [angles.turn(&heads(&all[0])), angles.turn(&heads(&all[1])), heads(&all[2])];
        let [query, key, value] = parts.map(|part| in_entries(&part, tokens));
        let rate = if self.attention_dropout.is_training() { self.attention_rate } else { 0.0 };
        let mixed = query.attention(&key, &value, &ranges.clone().dropout(rate));
        let output = self.attention_output.forward(&mixed.transpose(1, 2).reshape(x.shape()));
        self.attention_dropout.forward(&output)
    }

    fn feed_forward(&self, x: &Tensor) -> Tensor {
        let halves = self.widen.forward(&self.mlp_norm.forward(x)).chunk(2, 1);
        self.narrow
            .forward(&self.mlp_dropout.forward(&(self.activation.forward(&halves[0]) * &halves[1])))
    }
}

fn head(config: &ModernBertConfig, layers: &Layers<'_>, paths: &mut Paths) -> Result<LabelHead> {
    let (settings, width) = (&config.settings, config.settings.hidden_size);
    Ok(LabelHead {
        pooling: settings.classifier_pooling,
        hidden: Some(HiddenLayer {
            drops_input: false,
            dense: paths.name("head.dense", layers.linear(width, width, settings.classifier_bias)?),
            activation: config.head_activation,
            norm: Some(paths.name("head.norm", config.norm(layers)?)),
        }),
        dropout: paths.name("drop", layers.dropout(settings.classifier_dropout)),
        output: paths.name("classifier", layers.linear(width, layers.labels, true)?),
    })
}
