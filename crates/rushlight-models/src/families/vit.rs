//! The vision transformer.

use std::sync::Arc;

use rushlight::nn::{Activation, Conv2d, Dropout, LayerNorm, Linear, Module, Visitor};
use rushlight::{AttentionOptions, ConvOptions, DType, Parameter, Result, Tensor};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::checks::{self, refuse_settings};
use crate::layers::attending::attend;
use crate::layers::paths::Paths;
use crate::layers::{Layers, Recompute};
use crate::small_file::SmallFile;
use crate::vision::CHANNELS;
use crate::{Architecture, ImageNetwork, ModelKind, Network, Sizes, WeightMap};

const PATCHES: &str = "vit.embeddings.patch_embeddings.projection";
const POSITIONS: &str = "vit.embeddings.position_embeddings";
const BLOCKS: &str = "vit.encoder.layer";

/// Fields have the names and defaults of `config.json`.
#[derive(Deserialize, Serialize)]
#[serde(default)]
struct Settings {
    hidden_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    intermediate_size: usize,
    hidden_act: String,
    hidden_dropout_prob: f64,
    attention_probs_dropout_prob: f64,
    initializer_range: f64,
    layer_norm_eps: f64,
    image_size: Sides,
    patch_size: Sides,
    num_channels: usize,
    qkv_bias: bool,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(untagged, expecting = "image_size and patch_size are one number or two")]
enum Sides {
    Both(usize),
    Each([usize; 2]),
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            hidden_size: 768,
            num_hidden_layers: 12,
            num_attention_heads: 12,
            intermediate_size: 3072,
            hidden_act: "gelu".into(),
            hidden_dropout_prob: 0.0,
            attention_probs_dropout_prob: 0.0,
            initializer_range: 0.02,
            layer_norm_eps: 1e-12,
            image_size: Sides::Both(224),
            patch_size: Sides::Both(16),
            num_channels: CHANNELS,
            qkv_bias: true,
        }
    }
}

struct VitConfig {
    settings: Settings,
    activation: Activation,
    image: [usize; 2],
    patch: [usize; 2],
}

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    Ok(Arc::new(VitConfig::checked(file)?))
}

impl VitConfig {
    fn checked(file: &SmallFile) -> Result<Self> {
        let settings: Settings = file.json()?;
        let channels = settings.num_channels;
        refuse_settings(file, &[(&format!("num_channels: {channels}"), channels != CHANNELS)])?;
        let activation = checks::activation(file, "hidden_act", &settings.hidden_act)?;
        let [image, patch] = [settings.image_size, settings.patch_size].map(|sides| match sides {
            Sides::Both(side) => [side; 2],
            Sides::Each(sides) => sides,
        });
        let width = ("hidden_size", settings.hidden_size);
        let heads = ("num_attention_heads", settings.num_attention_heads);
        checks::check_layers(file, ("num_hidden_layers", settings.num_hidden_layers))?;
        checks::check_sizes(
            file,
            &[width, heads, ("intermediate_size", settings.intermediate_size)],
        )?;
        checks::check_multiple(file, width, heads)?;
        for (image, patch) in image.into_iter().zip(patch) {
            checks::check_sizes(file, &[("image_size", image), ("patch_size", patch)])?;
            checks::check_sizes(file, &[("image_size over patch_size", image / patch)])?;
        }
        checks::check_fractions(
            file,
            &[
                ("hidden_dropout_prob", settings.hidden_dropout_prob),
                ("attention_probs_dropout_prob", settings.attention_probs_dropout_prob),
                ("layer_norm_eps", settings.layer_norm_eps),
            ],
        )?;
        Ok(Self { settings, activation, image, patch })
    }

    fn patches_shape(&self) -> Vec<usize> {
        vec![self.settings.hidden_size, CHANNELS, self.patch[0], self.patch[1]]
    }

    /// The class token comes before the patches.
    fn positions_shape(&self) -> Vec<usize> {
        let patches = (self.image[0] / self.patch[0]) * (self.image[1] / self.patch[1]);
        vec![1, 1 + patches, self.settings.hidden_size]
    }
}

impl Architecture for VitConfig {
    fn kind(&self) -> ModelKind {
        ModelKind::ImageClassifier
    }

    fn sizes(&self) -> Sizes {
        Sizes { width: self.settings.hidden_size, image: Some(self.image), ..Sizes::default() }
    }

    fn weight_map(&self) -> WeightMap {
        WeightMap {
            class: "ViTForImageClassification",
            prefix: "vit.",
            ignored: &["embeddings.mask_token"],
            other_heads: &["pooler.", "decoder."],
            renamed: &[
                ("encoder.layer.", "layers."),
                ("attention.attention.query", "attention.q_proj"),
                ("attention.attention.key", "attention.k_proj"),
                ("attention.attention.value", "attention.v_proj"),
                ("attention.output.dense", "attention.o_proj"),
                ("intermediate.dense", "mlp.fc1"),
                ("output.dense", "mlp.fc2"),
            ],
            head: &["classifier"],
            output: "classifier",
            lora_targets: &["query", "key", "value", "intermediate.dense", "output.dense"],
            ..WeightMap::default()
        }
    }

    fn describe(&self) -> Value {
        serde_json::json!(self.settings)
    }

    fn parameter_estimate(&self) -> f64 {
        let settings = &self.settings;
        let block = 4 * settings.hidden_size + 2 * settings.intermediate_size;
        (settings.num_hidden_layers * block) as f64 * settings.hidden_size as f64
    }

    fn defining_shapes(&self) -> Vec<(String, Vec<usize>)> {
        let Settings { hidden_size, intermediate_size, num_hidden_layers, .. } = self.settings;
        let widest = format!("{BLOCKS}.{}.intermediate.dense.weight", num_hidden_layers - 1);
        vec![
            (format!("{PATCHES}.weight"), self.patches_shape()),
            (POSITIONS.into(), self.positions_shape()),
            (widest, vec![intermediate_size, hidden_size]),
        ]
    }

    fn initial_spread(&self, _: &str) -> f64 {
        self.settings.initializer_range
    }

    fn build(&self, layers: &Layers<'_>) -> Result<Network> {
        let (settings, mut paths) = (&self.settings, Paths::default());
        let width = settings.hidden_size;
        let (weight, bias) = (layers.zeros(&self.patches_shape())?, layers.zeros(&[width])?);
        let patches =
            Conv2d::from_parameters(weight, Some(bias), ConvOptions::new().stride(self.patch))?;
        Ok(Network::Images(Box::new(Vit {
            class_token: paths.name("vit.embeddings.cls_token", layers.zeros(&[1, 1, width])?),
            positions: paths.name(POSITIONS, layers.zeros(&self.positions_shape())?),
            patches: paths.name(PATCHES, patches),
            dropout: paths
                .name("vit.embeddings.dropout", layers.dropout(settings.hidden_dropout_prob)),
            blocks: (0..settings.num_hidden_layers)
                .map(|number| Block::new(self, number, layers, &mut paths))
                .collect::<Result<_>>()?,
            norm: paths.name("vit.layernorm", layers.layer_norm(width, settings.layer_norm_eps)?),
            head: paths.name(self.weight_map().output, layers.linear(width, layers.labels, true)?),
            recompute: layers.recompute,
            paths,
        })))
    }
}

struct Vit {
    /// Every layer below, under its name in `transformers`.
    paths: Paths,
    class_token: Parameter,
    positions: Parameter,
    patches: Conv2d,
    dropout: Dropout,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
    recompute: Recompute,
}

struct Block {
    attention_norm: LayerNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    attention_output: Linear,
    feed_norm: LayerNorm,
    widen: Linear,
    narrow: Linear,
    dropout: Dropout,
    attention_dropout: f64,
    heads: usize,
    activation: Activation,
}

impl Module for Vit {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.paths.visit(visitor);
    }
}

impl ImageNetwork for Vit {
    fn logits(&self, images: &Tensor) -> Tensor {
        let patches = self.patches.forward(images).flatten(2, 3).t().to(DType::F32);
        let token = self.class_token.tensor().to(DType::F32);
        let tokens = Tensor::cat(&[token.expand([images.size(0), 1, patches.size(2)]), patches], 1);
        let mut x = self.dropout.forward(&(tokens + self.positions.tensor()));
        for (block, number) in self.blocks.iter().zip(1..) {
            x = self.recompute.block(|| block.forward(&x, number == self.blocks.len()));
        }
        self.head.forward(&self.norm.forward(&x.squeeze(1)))
    }
}

impl Block {
    fn new(
        config: &VitConfig,
        number: usize,
        layers: &Layers<'_>,
        paths: &mut Paths,
    ) -> Result<Self> {
        let settings = &config.settings;
        let (width, inner) = (settings.hidden_size, settings.intermediate_size);
        let at = |name: &str| format!("{BLOCKS}.{number}.{name}");
        let projection = || layers.linear(width, width, settings.qkv_bias);
        let norm = || layers.layer_norm(width, settings.layer_norm_eps);
        Ok(Self {
            attention_norm: paths.name(&at("layernorm_before"), norm()?),
            query: paths.name(&at("attention.attention.query"), projection()?),
            key: paths.name(&at("attention.attention.key"), projection()?),
            value: paths.name(&at("attention.attention.value"), projection()?),
            attention_output: paths
                .name(&at("attention.output.dense"), layers.linear(width, width, true)?),
            feed_norm: paths.name(&at("layernorm_after"), norm()?),
            widen: paths.name(&at("intermediate.dense"), layers.linear(width, inner, true)?),
            narrow: paths.name(&at("output.dense"), layers.linear(inner, width, true)?),
            dropout: paths.name(&at("dropout"), layers.dropout(settings.hidden_dropout_prob)),
            attention_dropout: layers.dropout_rate(settings.attention_probs_dropout_prob),
            heads: settings.num_attention_heads,
            activation: config.activation,
        })
    }

    /// Maps `[images, tokens, width]` to the same. The head reads only the class token, so the last
    /// block gives just that.
    fn forward(&self, x: &Tensor, is_last: bool) -> Tensor {
        let wanted = |x: &Tensor| {
            if is_last { x.split(&[1, x.size(1) - 1], 1).remove(0) } else { x.clone() }
        };
        let normed = self.attention_norm.forward(x);
        let parts = [
            self.query.forward(&wanted(&normed)),
            self.key.forward(&normed),
            self.value.forward(&normed),
        ];
        let dropout = if self.dropout.is_training() { self.attention_dropout } else { 0.0 };
        let mixed = attend(parts, self.heads, &AttentionOptions::new().dropout(dropout));
        let change = self.attention_output.forward(&mixed);
        let x = wanted(x) + self.dropout.forward(&change);
        let inner = self.activation.forward(&self.widen.forward(&self.feed_norm.forward(&x)));
        x + self.dropout.forward(&self.narrow.forward(&inner))
    }
}
