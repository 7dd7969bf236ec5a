//! A causal convolution of each channel over a few tokens, which starts afresh in each row.

use rushlight::nn::Module;
use rushlight::{DType, Parameter, Result, Tensor, custom_gradient};

use super::Layers;
use crate::{Pass, Tokens};

/// PyTorch's `Conv1d` with a group for each channel, padded on the left.
#[derive(Module)]
pub struct ShortConv {
    /// `[width, 1, taps]`. The last tap is the token's own.
    weight: Parameter,
    bias: Option<Parameter>,
}

impl ShortConv {
    /// Each tap is an operand of one kernel.
    pub(crate) const MOST_TAPS: usize = 16;

    /// One over `taps` tokens. In generation it keeps `width` numbers of each token.
    pub fn new(width: usize, taps: usize, bias: bool, layers: &Layers<'_>) -> Result<Self> {
        let bias = bias.then(|| layers.zeros(&[width])).transpose()?;
        Ok(Self { weight: layers.zeros(&[width, 1, taps])?, bias })
    }

    /// Maps `[count, width]` to the same in f32.
    pub fn forward(&self, x: &Tensor, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        self.convolve(x, tokens, |reach| pass.earlier(tokens, x, reach))
    }

    /// The same, but in generation it keeps only a text's last tokens, as [a state](Pass::recent).
    pub fn forward_with_state(&self, x: &Tensor, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        self.convolve(x, tokens, |reach| pass.recent(tokens, x, reach))
    }

    fn convolve(
        &self,
        x: &Tensor,
        tokens: &Tokens,
        earlier: impl FnOnce(usize) -> Vec<Tensor>,
    ) -> Tensor {
        // `[distance, width]`. Joining them makes a copy in which a tap's channels lie side by side.
        let weight = self.weight.tensor().squeeze(1).t().to(DType::F32);
        let taps =
            Tensor::cat(&Vec::from_iter(weight.chunk(weight.size(0), 0).into_iter().rev()), 0);
        let positions = tokens.positions().unsqueeze(1);
        let forward = |[x, taps, _]: [&Tensor; 3]| weighted_sum(taps, x, earlier(taps.size(0) - 1));
        let sum = custom_gradient([x, &taps, &positions], forward, gradients);
        match &self.bias {
            Some(bias) => sum + bias.tensor().to(DType::F32),
            None => sum,
        }
    }
}

/// Each tap times what is so far away from a token: its `own`, and then the `others`.
fn weighted_sum(taps: &Tensor, own: &Tensor, others: Vec<Tensor>) -> Tensor {
    let terms = [own.clone()].into_iter().chain(others).zip(taps.chunk(taps.size(0), 0));
    terms
        .map(|(x, tap)| x.to(DType::F32) * tap)
        .reduce(|sum, term| sum + term)
        .expect("there is a tap")
}

/// The input's gradient is the same convolution in the other direction. That is one kernel, where the
/// usual rules would store a shifted term for each tap.
fn gradients([x, taps, positions]: [&Tensor; 3], _: &Tensor, g: &Tensor) -> [Option<Tensor>; 3] {
    let (count, reach) = (x.size(0), taps.size(0) - 1);
    let padded = |all: &Tensor| {
        Tensor::cat(&[all, &Tensor::zeros([reach, all.size(1)], all.dtype(), all.device())], 0)
    };
    let all = [&g.to(x.dtype()), positions].map(padded);
    let own = all[0].split(&[count, reach], 0).swap_remove(0);
    let later = Vec::from_iter((1..=reach).map(|distance| {
        let [g, positions] = all
            .each_ref()
            .map(|it| it.split(&[distance, count, reach - distance], 0).swap_remove(1));
        positions.ge(distance).select(g, 0.0)
    }));
    let of_tap = |g: &Tensor| (g.to(DType::F32) * x).sum_dim(0, true);
    let by_taps = Tensor::cat(&Vec::from_iter([&own].into_iter().chain(&later).map(of_tap)), 0);
    [Some(weighted_sum(taps, &own, later)), Some(by_taps), None]
}
