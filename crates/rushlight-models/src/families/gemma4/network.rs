//! Gemma 4's layers.

use std::f64::consts::FRAC_1_SQRT_2;

use rushlight::nn::{Activation, Embedding, Linear, Mode, Module, Visitor};
use rushlight::{AttentionOptions, DType, Parameter, Result, Tensor};

use super::Gemma4;
use crate::families::decoder::{Body, Settings};
use crate::families::gemma3::Block;
use crate::layers::attending::in_heads;
use crate::layers::{
    Angles, ExpertSettings, Experts, GatedMlp, Layers, MlpNames, RmsNorm, Rope, embed,
};
use crate::{Keys, Pass, Tokens};

/// A power of two, which changes no digit in f32 or bf16.
const SHRINKING: f64 = 1.0 / 64.0;

/// The three fields after the first are all there or all absent.
#[derive(Module)]
pub(super) struct Gemma4Body {
    layers: Vec<Layer>,
    embed_tokens_per_layer: Option<Embedding>,
    per_layer_model_projection: Option<Linear>,
    per_layer_projection_norm: Option<RmsNorm>,
    norm: RmsNorm,
    padding: Option<i64>,
    first_sharing: usize,
    #[module(skip)]
    ropes: [Rope; 2],
}

/// Gemma 3's block with what this generation adds, whose fields files list among the block's own.
struct Layer {
    block: Block<Attention>,
    /// It is never trained.
    layer_scalar: Parameter,
    own_input: Option<OwnInput>,
    sparse: Option<Sparse>,
}

/// What takes in a layer's part of the second embedding.
#[derive(Module)]
struct OwnInput {
    per_layer_input_gate: Linear,
    per_layer_projection: Linear,
    post_per_layer_input_norm: RmsNorm,
    #[module(skip)]
    activation: Activation,
}

/// The experts beside a block's feed-forward layer, and the norms around both.
#[derive(Module)]
struct Sparse {
    router: Router,
    experts: Experts,
    post_feedforward_layernorm_1: RmsNorm,
    post_feedforward_layernorm_2: RmsNorm,
    pre_feedforward_layernorm_2: RmsNorm,
}

#[derive(Module)]
struct Router {
    scale: Parameter,
    per_expert_scale: Parameter,
    proj: Linear,
    eps: f64,
}

impl Module for Layer {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.block.visit(visitor);
        visitor.field("layer_scalar", &self.layer_scalar);
        if let Some(own_input) = &self.own_input {
            own_input.visit(visitor);
        }
        if let Some(sparse) = &self.sparse {
            sparse.visit(visitor);
        }
    }
}

#[derive(Module)]
struct Attention {
    q_proj: Linear,
    q_norm: RmsNorm,
    /// A layer that shares another's keys has none of these three.
    k_proj: Option<Linear>,
    k_norm: Option<RmsNorm>,
    v_proj: Option<Linear>,
    o_proj: Linear,
    mode: Mode,
    head_size: usize,
    window: Option<usize>,
    eps: f64,
    dropout: f64,
}

impl Gemma4Body {
    pub fn new(config: &Gemma4, settings: &Settings, layers: &Layers<'_>) -> Result<Self> {
        let width = settings.hidden_size;
        let eps = settings.rms_norm_eps;
        let bias = config.attention_bias;
        let norm = |width| layers.rms_norm(width, eps);
        let own_width = config.per_layer_input.map(|[_, width]| width);
        let block = |layer: usize| {
            let (heads, makes_keys) = (config.heads_of(layer), layer < config.first_sharing);
            let queries = settings.num_attention_heads * heads.size;
            let keys = || layers.linear(width, heads.of_keys * heads.size, bias);
            let sizes = [width, config.inner_of(layer, settings)];
            Result::Ok(Block {
                input_layernorm: norm(width)?,
                self_attn: Attention {
                    q_proj: layers.linear(width, queries, bias)?,
                    q_norm: norm(heads.size)?,
                    k_proj: makes_keys.then(keys).transpose()?,
                    k_norm: makes_keys.then(|| norm(heads.size)).transpose()?,
                    v_proj: (makes_keys && heads.have_own_values).then(keys).transpose()?,
                    o_proj: layers.linear(queries, width, bias)?,
                    mode: Mode::default(),
                    head_size: heads.size,
                    window: config.windows[layer],
                    eps,
                    dropout: layers.dropout_rate(settings.attention_dropout),
                },
                post_attention_layernorm: norm(width)?,
                pre_feedforward_layernorm: norm(width)?,
                mlp: GatedMlp::new(sizes, false, settings.activation, MlpNames::USUAL, layers)?,
                post_feedforward_layernorm: norm(width)?,
            })
        };
        let own_input = |own: usize| {
            Result::Ok(OwnInput {
                per_layer_input_gate: layers.linear(width, own, false)?,
                per_layer_projection: layers.linear(own, width, false)?,
                post_per_layer_input_norm: norm(width)?,
                activation: settings.activation,
            })
        };
        let ones = |count| Parameter::new(&Tensor::ones([count], DType::F32, layers.device));
        let sparse = |experts: ExpertSettings| {
            let proj = layers.linear(width, experts.count, false)?;
            Result::Ok(Sparse {
                router: Router {
                    scale: ones(width)?,
                    per_expert_scale: ones(experts.count)?,
                    proj,
                    eps,
                },
                experts: Experts::new(width, settings.activation, experts, layers)?,
                post_feedforward_layernorm_1: norm(width)?,
                post_feedforward_layernorm_2: norm(width)?,
                pre_feedforward_layernorm_2: norm(width)?,
            })
        };
        let layer = |number| {
            let layer_scalar = ones(1)?;
            layer_scalar.set_trainable(false);
            Ok(Layer {
                block: block(number)?,
                layer_scalar,
                own_input: own_width.map(own_input).transpose()?,
                sparse: config.experts.map(sparse).transpose()?,
            })
        };
        let table = |[ids, own]: [usize; 2]| layers.lookup_table(ids, settings.layers * own);
        let projection = |own| layers.linear(width, settings.layers * own, false);
        Ok(Self {
            layers: (0..settings.layers).map(layer).collect::<Result<_>>()?,
            embed_tokens_per_layer: config.per_layer_input.map(table).transpose()?,
            per_layer_model_projection: own_width.map(projection).transpose()?,
            per_layer_projection_norm: own_width.map(norm).transpose()?,
            norm: norm(width)?,
            padding: settings.pad_token_id,
            first_sharing: config.first_sharing,
            ropes: config.ropes.clone().map(Rope::scaled),
        })
    }

    /// `[count, layers, width]`: what each layer gets of each token, beside the states.
    fn per_layer_inputs(&self, embedded: &Tensor, tokens: &Tokens) -> Option<Tensor> {
        let looked_up = embed(self.embed_tokens_per_layer.as_ref()?, &tokens.ids(), self.padding);
        let projected = self.per_layer_model_projection.as_ref()?.forward(embedded).to(DType::F32);
        let width = looked_up.size(1) / self.layers.len();
        let projected = in_heads(&(projected / (embedded.size(1) as f64).sqrt()), width);
        let normed = self.per_layer_projection_norm.as_ref()?.forward(&projected);
        Some((normed + in_heads(&looked_up, width) * (width as f64).sqrt()) * FRAC_1_SQRT_2)
    }
}

impl Body for Gemma4Body {
    fn states(&self, mut x: Tensor, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        let angles = self.ropes.each_ref().map(|rope| rope.angles(tokens));
        let inputs = self.per_layer_inputs(&x, tokens);
        let input_of = |layer| inputs.as_ref().map(|all| all.narrow(1, layer, 1).squeeze(1));
        let (makers, sharers) = self.layers.split_at(self.first_sharing);

        let mut latest: [Option<Keys>; 2] = [None, None];
        for (number, layer) in makers.iter().enumerate() {
            let attention = &layer.block.self_attn;
            let (kind, input) = (attention.kind(), input_of(number));
            x = pass.block(|pass| {
                let normed = layer.block.input_layernorm.forward(&x);
                let query = attention.query(&normed, &angles[kind]);
                let keys = latest[kind]
                    .insert(pass.keep_keys(tokens, attention.keys(&normed, &angles[kind])));
                let mixed =
                    pass.attend(tokens, &query, keys, attention.options(), attention.window);
                layer.finish(&x, &mixed, input.as_ref(), tokens, pass)
            });
        }
        // No later layer makes keys, so from here on only the scored tokens matter.
        let (mut x, angles) = (tokens.scored(&x), angles.map(|all| all.of_scored(tokens)));
        for (number, layer) in (makers.len()..).zip(sharers) {
            let attention = &layer.block.self_attn;
            let (kind, input) = (attention.kind(), input_of(number).map(|all| tokens.scored(&all)));
            let keys = latest[kind].as_ref().expect("the config was checked");
            x = pass.block(|pass| {
                let query =
                    attention.query(&layer.block.input_layernorm.forward(&x), &angles[kind]);
                let mixed = pass.attend_from_scored(
                    tokens,
                    &query,
                    keys,
                    attention.options(),
                    attention.window,
                );
                layer.finish(&x, &mixed, input.as_ref(), tokens, pass)
            });
        }
        self.norm.forward(&x)
    }
}

impl Attention {
    /// Its place in the pairs of settings.
    fn kind(&self) -> usize {
        self.window.is_some().into()
    }

    fn query(&self, x: &Tensor, angles: &Angles) -> Tensor {
        angles.turn(&self.q_norm.forward(&in_heads(&self.q_proj.forward(x), self.head_size)))
    }

    /// The keys and the values.
    fn keys(&self, x: &Tensor, angles: &Angles) -> [Tensor; 2] {
        let (layer, norm) = self.k_proj.as_ref().zip(self.k_norm.as_ref()).expect("it makes keys");
        let key = in_heads(&layer.forward(x), self.head_size);
        let value = match &self.v_proj {
            Some(own) => in_heads(&own.forward(x), self.head_size),
            None => key.clone(),
        };
        [angles.turn(&norm.forward(&key)), value.rms_norm(None, self.eps)]
    }

    fn options(&self) -> AttentionOptions {
        let dropout = if self.mode.is_training() { self.dropout } else { 0.0 };
        AttentionOptions::new().scale(1.0).dropout(dropout)
    }
}

impl Sparse {
    /// What the experts add for the states `x`.
    fn forward(&self, x: &Tensor, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        let Router { scale, per_expert_scale, proj, eps } = &self.router;
        let normed = x.rms_norm(Some(&scale.tensor()), *eps) / (x.size(1) as f64).sqrt();
        let mut routing = self.experts.route(&proj.forward(&normed), tokens, pass);
        routing.weights = routing.weights * per_expert_scale.tensor().to(DType::F32);
        let routed =
            self.experts.forward(&self.pre_feedforward_layernorm_2.forward(x), &routing, pass);
        self.post_feedforward_layernorm_2.forward_wide(&routed)
    }
}

impl Layer {
    /// All that follows attention, whose result is `mixed`.
    fn finish(
        &self,
        x: &Tensor,
        mixed: &Tensor,
        input: Option<&Tensor>,
        tokens: &Tokens,
        pass: &mut Pass<'_>,
    ) -> Tensor {
        let block = &self.block;
        let x = block.add_mixed(x, &block.self_attn.o_proj.forward(mixed));
        let mut x = match &self.sparse {
            None => block.feed_forward(&x, pass),
            Some(sparse) => {
                let routed = sparse.forward(&x, tokens, pass);
                pass.by_tiles_of([&x, &routed], block.mlp.inner(), |[x, routed]| {
                    let dense = sparse.post_feedforward_layernorm_1.forward_wide(&block.fed(x));
                    block.add_fed(x, &(dense + routed))
                })
            }
        };
        if let (Some(own_input), Some(input)) = (&self.own_input, input) {
            x = &x + own_input.forward(&x, input);
        }
        x * self.layer_scalar.tensor().to(DType::F32)
    }
}

impl OwnInput {
    fn forward(&self, x: &Tensor, input: &Tensor) -> Tensor {
        // No norm comes before this layer, and the states may be beyond the range of f16.
        let shrunk = self.per_layer_input_gate.forward(&(x * SHRINKING)).to(DType::F32);
        let gated = self.activation.forward(&(shrunk / SHRINKING)) * input;
        let branch = self.per_layer_projection.forward(&(gated * SHRINKING)).to(DType::F32);
        self.post_per_layer_input_norm.forward(&(branch / SHRINKING))
    }
}
