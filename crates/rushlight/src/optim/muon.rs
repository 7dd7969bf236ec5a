//! Muon: momentum, made orthogonal by a Newton-Schulz iteration.

use std::collections::HashSet;

use super::adam::AdamCoefficients;
use super::{AdamRule, Optimizer, StepSettings, UpdateRule, below_one};
use crate::nn::Module;
use crate::{DType, Parameter, Result, Tensor, VariableId};

/// Muon as in PyTorch for matrices, and AdamW with its default betas for all other parameters.
///
/// It starts with a learning rate of 1e-3, a weight decay of 0.1 and Nesterov momentum of 0.95.
pub type Muon = Optimizer<MuonRule>;

/// The rule of [`Muon`].
#[derive(Clone, Debug)]
pub struct MuonRule {
    momentum: f64,
    nesterov: bool,
    match_rms_adamw: bool,
    excluded: HashSet<VariableId>,
    adamw: AdamRule<true>,
}

impl Optimizer<MuonRule> {
    /// An optimizer that applies Muon to every parameter of two dimensions.
    pub fn new(model: &(impl Module + ?Sized)) -> Result<Muon> {
        Muon::excluding(model, &[])
    }

    /// An optimizer that also leaves to AdamW the matrices that `patterns` select, as is usual for
    /// embeddings and the output layer. Patterns are those of [`Module::freeze`].
    pub fn excluding(model: &(impl Module + ?Sized), patterns: &[&str]) -> Result<Muon> {
        let tree = model.tree()?;
        let mut excluded = HashSet::new();
        for pattern in patterns {
            excluded.extend(tree.select(pattern)?.iter().map(|parameter| parameter.id()));
        }
        let adamw = AdamRule::DEFAULT;
        let rule =
            MuonRule { momentum: 0.95, nesterov: true, match_rms_adamw: false, excluded, adamw };
        Ok(Optimizer::with_rule(model, rule)?.weight_decay(0.1))
    }

    /// Sets how much of the gradient's mean each step keeps.
    #[must_use]
    #[track_caller]
    pub fn momentum(mut self, momentum: f64) -> Muon {
        self.rule.momentum = below_one("momentum", momentum);
        self
    }

    /// Turns Nesterov's momentum on or off.
    #[must_use]
    pub fn nesterov(mut self, nesterov: bool) -> Muon {
        self.rule.nesterov = nesterov;
        self
    }

    /// Scales a matrix's learning rate by `0.2·√max(rows, columns)`, so that AdamW's rate suits it,
    /// and not by `√max(1, rows/columns)`.
    #[must_use]
    pub fn match_rms_adamw(mut self) -> Muon {
        self.rule.match_rms_adamw = true;
        self
    }
}

pub struct MuonCoefficients {
    lr: f64,
    decay: f64,
    adamw: AdamCoefficients,
}

impl UpdateRule for MuonRule {
    type Coefficients = MuonCoefficients;

    fn state_names(&self, parameter: &Parameter) -> &[&str] {
        if parameter.shape().len() == 2 && !self.excluded.contains(&parameter.id()) {
            &["momentum_buffer"]
        } else {
            self.adamw.state_names(parameter)
        }
    }

    fn coefficients(&self, settings: &StepSettings) -> MuonCoefficients {
        let decay = 1.0 - settings.lr * settings.weight_decay;
        MuonCoefficients { lr: settings.lr, decay, adamw: self.adamw.coefficients(settings) }
    }

    fn update(
        &self,
        c: &MuonCoefficients,
        value: &Tensor,
        grad: &Tensor,
        state: &mut [Tensor],
    ) -> Tensor {
        let [mean] = state else { return self.adamw.update(&c.adamw, value, grad, state) };
        *mean = mean.lerp(grad, 1.0 - self.momentum);
        let direction = if self.nesterov { grad.lerp(mean, self.momentum) } else { mean.clone() };
        let (rows, columns) = (value.size(0) as f64, value.size(1) as f64);
        let scale = if self.match_rms_adamw {
            0.2 * rows.max(columns).sqrt()
        } else {
            (rows / columns).max(1.0).sqrt()
        };
        value * c.decay - orthogonalize(&direction) * (c.lr * scale)
    }
}

/// Brings every singular value of `matrix` near 1, with matmuls in bf16.
fn orthogonalize(matrix: &Tensor) -> Tensor {
    const ITERATIONS: usize = 5;
    const POLYNOMIAL: [f64; 3] = [3.4445, -4.7750, 2.0315];
    let (narrow, widen) = (|x: Tensor| x.to(DType::BF16), |x: &Tensor| x.to(DType::F32));

    // The Gram matrix of the wide orientation is the smaller one.
    let is_tall = matrix.size(0) > matrix.size(1);
    let wide = if is_tall { matrix.t() } else { matrix.clone() };
    let mut x = narrow(&wide / wide.square().sum().sqrt().maximum(1e-7));
    let [linear, cubic, quintic] = POLYNOMIAL;
    for _ in 0..ITERATIONS {
        let gram = x.matmul(&x.t());
        let factor = narrow(widen(&gram) * cubic + widen(&gram.matmul(&gram)) * quintic);
        x = narrow(widen(&x) * linear + widen(&factor.matmul(&x)));
    }
    widen(&if is_tall { x.t() } else { x })
}
