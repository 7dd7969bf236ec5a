//! The attention that Llama and its relatives share.

use rushlight::nn::{Linear, Mode, Module, Visitor};
use rushlight::{AttentionOptions, DType, Parameter, Result, Tensor};

use super::attending::in_heads;
use super::{Angles, Layers, Projections, RmsForm, RmsNorm};
use crate::{Pass, Tokens};

/// The shape and the options of an [`Attention`].
#[derive(Clone, Copy, Debug, Default)]
pub struct AttentionSettings {
    /// The width of the states.
    pub width: usize,
    /// The heads of the queries.
    pub heads: usize,
    /// The heads of the keys and of the values, which divide those.
    pub key_value_heads: usize,
    /// The size of each head.
    pub head_size: usize,
    /// Whether the queries, keys and values have biases.
    pub qkv_bias: bool,
    /// Whether the output has one.
    pub output_bias: bool,
    /// Whether one layer, `qkv_proj`, makes the queries, keys and values.
    pub is_joined: bool,
    /// An RMS norm on each head of the queries and keys.
    pub head_norm: Option<RmsForm>,
    /// The most tokens that a query sees.
    pub window: Option<usize>,
    /// The factor on the scores, in place of one over the root of the head size.
    pub scale: Option<f64>,
    /// With `(β, span)`, a query is multiplied by `1 + β ln(1 + ⌊position / span⌋)`.
    pub query_growth: Option<(f64, usize)>,
    /// Whether the queries and keys go without rotary positions.
    pub ignores_angles: bool,
    /// Whether each head has a learned score, `sinks`, that takes a share of its weights.
    pub has_sinks: bool,
    /// Whether `q_proj` also makes a gate for the output, after the query of each head.
    pub is_gated: bool,
    /// The rate of dropout on the weights.
    pub dropout: f64,
}

/// Causal attention with grouped heads and rotary positions.
pub struct Attention {
    inputs: Projections,
    output: Linear,
    /// Of the queries and of the keys.
    norms: [Option<RmsNorm>; 2],
    sinks: Option<Parameter>,
    names: [&'static str; 3],
    mode: Mode,
    settings: AttentionSettings,
}

impl Module for Attention {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.inputs.visit(visitor);
        visitor.field(self.names[0], &self.output);
        visitor.field(self.names[1], &self.norms[0]);
        visitor.field(self.names[2], &self.norms[1]);
        visitor.field("sinks", &self.sinks);
        visitor.field("mode", &self.mode);
    }
}

impl Attention {
    /// A layer whose parameters have the names of Llama's.
    pub fn new(settings: AttentionSettings, layers: &Layers<'_>) -> Result<Self> {
        let AttentionSettings { width, head_size, qkv_bias, .. } = settings;
        let (queries, keys) = (settings.heads * head_size, settings.key_value_heads * head_size);
        let gates = if settings.is_gated { queries } else { 0 };
        let parts = [("q_proj", queries + gates), ("k_proj", keys), ("v_proj", keys)];
        let joined = settings.is_joined.then_some("qkv_proj");
        let norm =
            || settings.head_norm.map(|form| layers.rms_norm_of(head_size, form)).transpose();
        Ok(Self {
            inputs: Projections::new(width, &parts, joined, qkv_bias, layers)?,
            output: layers.linear(queries, width, settings.output_bias)?,
            norms: [norm()?, norm()?],
            sinks: settings.has_sinks.then(|| layers.zeros(&[settings.heads])).transpose()?,
            names: ["o_proj", "q_norm", "k_norm"],
            mode: Mode::default(),
            settings: AttentionSettings {
                dropout: layers.dropout_rate(settings.dropout),
                ..settings
            },
        })
    }

    /// Gives other names to `o_proj`, `q_norm` and `k_norm`.
    #[must_use]
    pub fn named(self, names: [&'static str; 3]) -> Self {
        Self { names, ..self }
    }

    pub(crate) fn has_window(&self) -> bool {
        self.settings.window.is_some()
    }

    /// Maps `[count, width]` to the same.
    pub fn forward(
        &self,
        x: &Tensor,
        tokens: &Tokens,
        angles: &Angles,
        pass: &mut Pass<'_>,
    ) -> Tensor {
        let AttentionSettings { head_size, window, scale, ignores_angles, .. } = self.settings;
        let [mut query, key, value] = self.inputs.forward(x).map(|all| in_heads(&all, head_size));
        let mut gate = None;
        if self.settings.is_gated {
            let parts =
                query.reshape([query.size(0), self.settings.heads, 2 * head_size]).chunk(2, 2);
            query = parts[0].clone();
            gate = Some(parts[1].to(DType::F32).sigmoid().flatten(1, 2));
        }
        if let Some((beta, span)) = self.settings.query_growth {
            let spans = tokens.positions().floor_divide(span).to(DType::F32);
            let growth = ((spans + 1.0).log() * beta + 1.0).reshape([tokens.count(), 1, 1]);
            query = (query.to(DType::F32) * growth).to(query.dtype());
        }
        let turn = |heads: Tensor, norm: &Option<RmsNorm>| {
            let normed = norm.as_ref().map_or_else(|| heads.clone(), |norm| norm.forward(&heads));
            if ignores_angles { normed } else { angles.turn(&normed) }
        };
        let parts = [turn(query, &self.norms[0]), turn(key, &self.norms[1]), value];
        let dropout = if self.mode.is_training() { self.settings.dropout } else { 0.0 };
        let mut options = AttentionOptions::new().dropout(dropout);
        if let Some(scale) = scale {
            options = options.scale(scale);
        }
        if let Some(sinks) = &self.sinks {
            options = options.sinks(&sinks.tensor());
        }
        let mut mixed = pass.attend_causally(tokens, parts, options, window);
        if let Some(gate) = gate {
            mixed = mixed * gate;
        }
        self.output.forward(&mixed)
    }
}
