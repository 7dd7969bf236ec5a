//! Feed-forward layers of which each token takes a few.

use rushlight::nn::{Activation, GroupedLinear, Module};
use rushlight::{DType, Groups, Parameter, Result, Tensor};
use serde::Serialize;

use super::{Balance, Layers};
use crate::{Pass, Tokens};

/// The shape and the options of [`Experts`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct ExpertSettings {
    /// How many there are.
    pub count: usize,
    /// How many a token takes.
    pub chosen: usize,
    /// The width of the states within each.
    pub inner: usize,
    /// Whether the weights of the chosen ones are scaled to add up to 1.
    pub renormalizes: bool,
    /// The weight of the balancing loss, if training has one.
    pub balancing: Option<f64>,
    /// With `[α, limit]` they are those of gpt-oss. They have biases, their gates and what those gate
    /// alternate, and they compute `(up + 1) · gate · σ(α · gate)` with both bounded by the limit.
    pub bounded: Option<[f64; 2]>,
}

impl ExpertSettings {
    /// The most experts in a layer.
    pub(crate) const MOST: usize = 4096;
}

/// A [`GatedMlp`](super::GatedMlp) for each expert, in two stacks of matrices.
#[derive(Module)]
pub struct Experts {
    gate_up_proj: GroupedLinear,
    gate_up_proj_bias: Option<Parameter>,
    down_proj: GroupedLinear,
    down_proj_bias: Option<Parameter>,
    #[module(skip)]
    activation: Activation,
    #[module(skip)]
    settings: ExpertSettings,
}

/// What a router has made of some tokens.
pub struct Routing {
    /// Integers `[count, chosen]`.
    pub choices: Tensor,
    /// f32 `[count, experts]`, and 0 for those that a token has not chosen.
    pub weights: Tensor,
}

impl Experts {
    /// Experts for states of this `width`.
    pub fn new(
        width: usize,
        activation: Activation,
        settings: ExpertSettings,
        layers: &Layers<'_>,
    ) -> Result<Self> {
        let ExpertSettings { count, inner, bounded, .. } = settings;
        let bias = |outputs| bounded.map(|_| layers.zeros(&[count, outputs])).transpose();
        Ok(Self {
            gate_up_proj: layers.grouped_linear(count, width, 2 * inner)?,
            gate_up_proj_bias: bias(2 * inner)?,
            down_proj: layers.grouped_linear(count, inner, width)?,
            down_proj_bias: bias(width)?,
            activation,
            settings,
        })
    }

    /// Chooses by a router's `logits` of `[count, experts]`.
    pub fn route(&self, logits: &Tensor, tokens: &Tokens, pass: &mut Pass<'_>) -> Routing {
        let ExpertSettings { count, chosen, renormalizes, balancing, .. } = self.settings;
        let logits = logits.to(DType::F32);
        let choices = logits.detach().topk(chosen, 1, true).1;
        let experts = Tensor::arange(count, logits.device());
        let each = choices.chunk(chosen, 1).into_iter().map(|choice| choice.eq(&experts));
        let is_chosen = each.reduce(|any, one| any | one).expect("a token takes at least one");
        if let Some(weight) = balancing {
            let total = |of_tokens: Tensor| tokens.without_filler(&of_tokens).sum_dim(0, false);
            let mut balance = Balance {
                chosen: total(is_chosen.to(DType::F32)),
                likely: total(logits.softmax(1)),
                choices_of_token: chosen,
                weight,
            };
            if let Some(earlier) = pass.balance.take() {
                balance.chosen = earlier.chosen + balance.chosen;
                balance.likely = earlier.likely + balance.likely;
            }
            pass.balance = Some(balance);
        }
        let weights = if renormalizes {
            is_chosen.select(&logits, f64::NEG_INFINITY).softmax(1)
        } else {
            is_chosen.select(logits.softmax(1), 0.0)
        };
        Routing { choices, weights }
    }

    /// Maps `[count, width]` to the same.
    pub fn forward(
        &self,
        x: &Tensor,
        Routing { choices, weights }: &Routing,
        pass: &Pass<'_>,
    ) -> Tensor {
        let ExpertSettings { count, chosen, inner, .. } = self.settings;
        // Spreading the tokens copies them, which costs less in the narrow type.
        let x = x.autocast();
        pass.by_tiles_of(
            [&x, choices, weights],
            chosen * inner.max(x.size(1) / 2),
            |[x, choices, weights]| {
                let groups = Groups::new(choices, count);
                let both = self.gate_up_proj.forward(&groups.spread(x), &groups);
                // Weighted here, where rows are narrower, the experts' results need not be kept for the gradient.
                let gated = (self.gated(&both, &groups) * groups.pick(weights)).to(x.dtype());
                let mixed = groups.combine(&self.down_proj.forward(&gated, &groups));
                match &self.down_proj_bias {
                    Some(bias) => mixed + weights.linear(&bias.tensor().t().to(DType::F32), None),
                    None => mixed,
                }
            },
        )
    }

    /// Maps `[rows, 2 × inner]` to `[rows, inner]` in f32.
    fn gated(&self, both: &Tensor, groups: &Groups) -> Tensor {
        let Some(([alpha, limit], bias)) =
            self.settings.bounded.zip(self.gate_up_proj_bias.as_ref())
        else {
            let parts = both.chunk(2, 1);
            return self.activation.forward(&parts[0].to(DType::F32)) * &parts[1];
        };
        let both = both + groups.of_each_row(&bias.tensor()).to(both.dtype());
        let parts = both.unflatten(1, [self.settings.inner, 2]).chunk(2, 2);
        let [gate, up] = [0, 1].map(|part| parts[part].squeeze(2).to(DType::F32));
        let gate = gate.clamp(f64::NEG_INFINITY, limit);
        (up.clamp(-limit, limit) + 1.0) * &gate * (&gate * alpha).sigmoid()
    }
}
