//! The gated delta rule: linear attention whose state is a matrix for each head.

use std::fmt;

use super::{Form, LibraryOp, Operand, Role, product};
use crate::DType;

/// For each head and each token in turn, with a state `S [key size, value size]`:
///
/// ```text
/// S ← exp(decay) · S
/// S ← S + exp(strength) · key · (value - Sᵀ key)ᵀ
/// output = Sᵀ query
/// ```
///
/// | Role | What it is |
/// |---|---|
/// | `Queries`, `Keys` | `[tokens, key heads, key size]`. Neighbouring heads share one. |
/// | `Values`, `Output` | `[tokens, heads, value size]` |
/// | `Decays`, `Strengths` | `f32` `[tokens, heads]` |
/// | `Starts` | `bool` `[tokens]`: whether `S` is zero before this token, as it is before the first |
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct DeltaRule {
    pub tokens: usize,
    pub key_heads: usize,
    pub heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    pub dtype: DType,
}

/// The gradients of a [`DeltaRule`]'s first five arguments, from all of them and `OutputGrad`. Those of
/// the queries and keys have one entry for each head, also where heads share them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeltaRuleGrad(pub DeltaRule);

/// A [`DeltaRule`] on pieces of texts that go on from kept states. Its results are the output, and the
/// state after each piece as f32 `[pieces, heads, key size, value size]`.
///
/// | In the place of `Starts` | What it is |
/// |---|---|
/// | `Ends` | `i32` `[pieces]`: where each ends. It never falls, and tokens past the last get zeros. |
/// | `Indices` | `i32` `[pieces]`: the slot that each starts from, or a negative number for zeros |
/// | `Cache` | `f32` `[slots, heads, key size, value size]` |
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct DeltaSteps {
    pub rule: DeltaRule,
    pub pieces: usize,
    pub slots: usize,
}

impl DeltaRule {
    /// The tokens that kernels and the fallback take at a time.
    pub const CHUNK: usize = 64;

    /// Whether CUDA's kernels take it, on a GPU of this compute capability. No other back end has any.
    pub fn suits_tensor_cores(&self, compute_capability: (u32, u32)) -> bool {
        let fits = |size: usize| size.is_power_of_two() && (16..=128).contains(&size);
        compute_capability >= (8, 0)
            && self.dtype != DType::F32
            && fits(self.key_size)
            && fits(self.value_size)
            && self.heads < 1 << 16
    }

    fn vectors(&self, role: Role, heads: usize, size: usize) -> Operand {
        Operand::read(role, &[self.tokens, heads, size], self.dtype, Form::Aligned)
    }

    fn like_values(&self, role: Role) -> Operand {
        self.vectors(role, self.heads, self.value_size)
    }

    fn gates(&self, role: Role) -> Operand {
        Operand::read(role, &[self.tokens, self.heads], DType::F32, Form::Dense)
    }

    fn of_tokens(&self) -> Vec<Operand> {
        vec![
            self.vectors(Role::Queries, self.key_heads, self.key_size),
            self.vectors(Role::Keys, self.key_heads, self.key_size),
            self.like_values(Role::Values),
            self.gates(Role::Decays),
            self.gates(Role::Strengths),
        ]
    }

    fn with_starts(&self) -> Vec<Operand> {
        let starts = Operand::read(Role::Starts, &[self.tokens], DType::Bool, Form::Dense);
        [self.of_tokens(), vec![starts]].concat()
    }
}

impl LibraryOp for DeltaRule {
    fn operands(&self) -> Vec<Operand> {
        [self.with_starts(), vec![self.like_values(Role::Output).written()]].concat()
    }

    fn flops(&self) -> u64 {
        product(&[6, self.tokens, self.heads, self.key_size, self.value_size])
    }
}

impl LibraryOp for DeltaRuleGrad {
    fn operands(&self) -> Vec<Operand> {
        let DeltaRuleGrad(rule) = self;
        let results = [
            rule.vectors(Role::QueriesGrad, rule.heads, rule.key_size),
            rule.vectors(Role::KeysGrad, rule.heads, rule.key_size),
            rule.like_values(Role::ValuesGrad),
            rule.gates(Role::DecaysGrad),
            rule.gates(Role::StrengthsGrad),
        ];
        let gradient = vec![rule.like_values(Role::OutputGrad)];
        [rule.with_starts(), gradient, results.map(Operand::written).into()].concat()
    }

    fn flops(&self) -> u64 {
        2 * self.0.flops()
    }

    fn has_parts(&self) -> bool {
        true
    }
}

impl DeltaSteps {
    /// The numbers in the state of one head.
    pub fn state_size(&self) -> usize {
        self.rule.key_size * self.rule.value_size
    }
}

impl LibraryOp for DeltaSteps {
    fn operands(&self) -> Vec<Operand> {
        let DeltaSteps { rule, pieces, slots } = *self;
        let list = |role| Operand::read(role, &[pieces], DType::I32, Form::Dense);
        let states = |role, count| {
            Operand::read(role, &[count, rule.heads, self.state_size()], DType::F32, Form::Dense)
        };
        let own = vec![
            list(Role::Ends),
            list(Role::Indices),
            states(Role::Cache, slots),
            rule.like_values(Role::Output).written(),
            states(Role::Target, pieces).written(),
        ];
        [rule.of_tokens(), own].concat()
    }

    fn flops(&self) -> u64 {
        self.rule.flops()
    }

    fn has_parts(&self) -> bool {
        true
    }

    /// Of the cache, only the pieces' slots are read.
    fn bytes(&self) -> u64 {
        self.rule.bytes() + product(&[2, self.pieces, self.rule.heads, self.state_size(), 4])
    }
}

impl fmt::Display for DeltaRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let DeltaRule { tokens, heads, key_size, value_size, dtype, .. } = self;
        write!(f, "delta rule {dtype} {tokens} tokens, {heads} heads of {key_size}x{value_size}")
    }
}

impl fmt::Display for DeltaRuleGrad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "gradient of {}", self.0)
    }
}

impl fmt::Display for DeltaSteps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, from {} states", self.rule, self.pieces)
    }
}
