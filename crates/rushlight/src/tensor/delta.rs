//! The gated delta rule: as one op where a device has kernels for it, and else in plain ones.

use rushlight_ir::graph::Op;
use rushlight_ir::library::{self, DeltaSteps};

use crate::autograd::Region;
use crate::{DType, Tensor, autocast, custom_gradient};

/// The inputs of the gated delta rule, which is the linear attention of Qwen3.5.
///
/// Each head has a state `S` of `[key size, value size]`, and takes the tokens in turn:
///
/// ```text
/// S ← exp(log_decay) · S
/// S ← S + exp(log_strength) · key · (value - Sᵀ key)ᵀ
/// output = Sᵀ query
/// ```
///
/// That is stable if no key is longer than 1 and neither logarithm is above 0.
#[derive(Clone, Debug)]
pub struct DeltaRule {
    /// `[tokens, key heads, key size]`. Neighbouring heads share one.
    pub queries: Tensor,
    /// Likewise.
    pub keys: Tensor,
    /// `[tokens, heads, value size]`. The output has its shape and type.
    pub values: Tensor,
    /// `[tokens, heads]`, and finite.
    pub log_decays: Tensor,
    /// Likewise.
    pub log_strengths: Tensor,
}

impl DeltaRule {
    /// The output. The state is zero before the first token, and before each at which the booleans
    /// `starts` of `[tokens]` are true.
    ///
    /// # Panics
    /// If the shapes do not fit each other, or one is empty.
    #[track_caller]
    pub fn scan(&self, starts: &Tensor) -> Tensor {
        let (op, args) = self.arguments();
        let fits = starts.shape() == [op.tokens] && starts.dtype() == DType::Bool;
        assert!(fits, "{} tokens cannot have the starts {starts:?}", op.tokens);
        let (values, info) = (&self.values, self.values.device().info());
        let has_kernels = match info.backend() {
            "oracle" => true,
            // It plans as an H100 would.
            "dry" => op.suits_tensor_cores((9, 0)),
            _ => info.compute_capability().is_some_and(|it| op.suits_tensor_cores(it)),
        };
        if has_kernels {
            let args = Vec::from_iter(args.iter().chain([starts]));
            return Tensor::record(
                Op::DeltaRule(Box::new(op)),
                &args,
                values.own_shape(),
                values.dtype(),
            );
        }
        // Its states are many times as large as its inputs.
        let region = Region::begin();
        region.end(autocast(DType::F32, || by_chunks(&op, &args, starts)).to(values.dtype()))
    }

    /// For generation: the output for pieces of texts that go on from kept `states`, which are f32
    /// `[slots, heads × key size × value size]`, and the state after each piece. It has no gradient.
    ///
    /// The integers `ends` say where each piece ends, and must not fall. Tokens past the last get zeros.
    /// `slots` says where each piece's state is, with a negative number for zeros.
    ///
    /// # Panics
    /// If the shapes do not fit each other, or one is empty.
    #[track_caller]
    pub fn continued(&self, states: &Tensor, ends: &Tensor, slots: &Tensor) -> [Tensor; 2] {
        let ((rule, mut args), pieces) = (self.arguments(), ends.numel());
        let size = rule.heads * rule.key_size * rule.value_size;
        let fits = matches!(*states.shape(), [(1..), width] if width == size)
            && states.dtype() == DType::F32
            && pieces > 0
            && [ends, slots].iter().all(|list| list.shape() == [pieces]);
        assert!(fits, "{self:?} cannot go on from {states:?} with {ends:?} and {slots:?}");
        let (slots, ends) = (slots.narrow_indices(), ends.narrow_indices());
        let zero = slots.constant(0.0);
        let checked = slots.maximum(&zero).checked_below(states.size(0)).to(DType::I32);
        let slots = slots.lt(zero).select(&slots, checked);
        // Each pair shares a buffer, since WebGPU promises a shader only eight.
        let together = |pair: [&Tensor; 2]| {
            let both = Tensor::stack(&pair, 0);
            [0, 1].map(|part| both.fixed_slice(0, part, 1).squeeze(0))
        };
        let [ends, slots] = together([&ends, &slots]);
        [args[3], args[4]] = together([&args[3], &args[4]]);
        let op = Op::DeltaSteps(Box::new(DeltaSteps { rule, pieces, slots: states.size(0) }));
        let (args, values) =
            (Vec::from_iter(args.iter().chain([&ends, &slots, states])), &self.values);
        let results = Tensor::record_only(op, &args, values.own_shape(), values.dtype());
        [
            results.part(0, values.shape(), values.dtype()),
            results.part(1, &[pieces, size], DType::F32),
        ]
    }

    #[track_caller]
    fn arguments(&self) -> (library::DeltaRule, [Tensor; 5]) {
        let DeltaRule { queries, keys, values, log_decays, log_strengths } = self;
        values.check_float("the delta rule");
        let (
            &[tokens @ (1..), key_heads @ (1..), key_size @ (1..)],
            &[count, heads @ (1..), value_size @ (1..)],
        ) = (keys.shape(), values.shape())
        else {
            panic!("the delta rule needs heads of keys and values, not {self:?}")
        };
        let fits = count == tokens
            && heads.is_multiple_of(key_heads)
            && queries.shape() == keys.shape()
            && [log_decays, log_strengths].iter().all(|gates| gates.shape() == [tokens, heads]);
        assert!(fits, "the shapes of {self:?} do not fit each other");
        let dtype = values.dtype();
        let op = library::DeltaRule {
            tokens,
            key_heads,
            heads,
            key_size,
            value_size,
            dtype: dtype.ir(),
        };
        (
            op,
            [
                queries.to(dtype),
                keys.to(dtype),
                values.clone(),
                log_decays.to(DType::F32),
                log_strengths.to(DType::F32),
            ],
        )
    }
}

/// The rule as matrix products within chunks of tokens, and one more from each chunk to the next. Its
/// memory grows only with the tokens. CUDA's `chunks.cuh` explains the formulas.
#[track_caller]
fn by_chunks(op: &library::DeltaRule, args: &[Tensor; 5], starts: &Tensor) -> Tensor {
    let library::DeltaRule { tokens, heads, key_size, value_size, .. } = *op;
    let size = tokens.next_power_of_two().min(library::DeltaRule::CHUNK);
    let (count, device) = (tokens.div_ceil(size), starts.device());
    // From `[tokens, heads, width]` to `[chunks, heads, size, width]`.
    let in_chunks = |x: &Tensor| {
        let x = if x.rank() == 2 { x.unsqueeze(2) } else { x.clone() }.to(DType::F32);
        let filler = Tensor::zeros(x.shape_with(0, count * size - tokens), DType::F32, device);
        Tensor::cat(&[x, filler], 0).unflatten(0, [count, size]).transpose(1, 2)
    };
    let [queries, keys, values, decays, strengths] = args.each_ref().map(in_chunks);
    let [queries, keys] = [queries, keys].map(|it| it.repeat_interleave(heads / op.key_heads, 1));
    let (starts, beta, zero) =
        (in_chunks(&starts.unsqueeze(1)), strengths.exp(), values.constant(0.0));

    let earlier = Tensor::arange(size, device);
    let later = earlier.unsqueeze(1);
    let rows = earlier.le(&later).select(starts.t(), &zero).sum_dim(3, true);
    let sees = earlier.le(&later) & rows.eq(rows.t());
    let decays = starts.gt(&zero).select(&zero, decays);
    let each = sees.select(decays.t(), &zero);
    // Each span is summed by itself, since a difference of two long sums would lose its digits.
    let (decayed, spans) = (each.sum_dim(3, true), each.matmul(&earlier.lt(&later).to(DType::F32)));
    let shares = sees.select(spans.exp(), &zero);
    let a = rows.eq(&zero).select(decayed.exp(), &zero);
    let of_last = |all: &Tensor| all.fixed_slice(2, size - 1, 1);

    let inverse = inverse_of_unit_lower(
        &earlier.lt(&later).select(keys.matmul(&keys.t()) * &shares * &beta, &zero),
    );
    let (of_values, of_state) =
        (inverse.matmul(&(values * &beta)), inverse.matmul(&(&keys * (beta * &a))));
    let writers = (&keys * of_last(&shares).t()).t();
    let kept = of_last(&a) * Tensor::eye(key_size, DType::F32, device) - writers.matmul(&of_state);
    let added = writers.matmul(&of_values);
    let mut states = vec![Tensor::zeros([1, heads, key_size, value_size], DType::F32, device)];
    for chunk in 0..count - 1 {
        states.push(
            kept.fixed_slice(0, chunk, 1).matmul(&states[chunk]) + added.fixed_slice(0, chunk, 1),
        );
    }
    let states = Tensor::cat(&states, 0);
    let written = of_values - of_state.matmul(&states);
    let output =
        (&queries * a).matmul(&states) + (queries.matmul(&keys.t()) * shares).matmul(&written);
    output.transpose(1, 2).flatten(0, 1).fixed_slice(0, 0, tokens)
}

/// `(I + lower)⁻¹`, for matrices that are zero from their diagonal up and whose size is a power of two.
///
/// Each round joins the inverses of neighbouring blocks on the diagonal. A series in the powers of
/// `lower` would need as many products, but cancels terms of up to 10¹⁸ when keys are alike.
#[track_caller]
fn inverse_of_unit_lower(lower: &Tensor) -> Tensor {
    let invert = |[lower]: [&Tensor; 1]| {
        let size = lower.size(3);
        let joining = |block: usize| {
            let [rows, cols] = [2, 3].map(|axis| lower.positions_along(axis).floor_divide(block));
            let is_joint = rows.floor_divide(2).eq(cols.floor_divide(2)) & rows.gt(cols);
            is_joint.select(lower, lower.constant(0.0))
        };
        let mut inverse = Tensor::eye(size, DType::F32, lower.device()) - joining(1);
        for block in (1..size.ilog2()).map(|level| 1 << level) {
            inverse = &inverse - inverse.matmul(&joining(block)).matmul(&inverse);
        }
        inverse
    };
    custom_gradient([lower], invert, |_, inverse, g| {
        [Some(-inverse.t().matmul(g).matmul(&inverse.t()))]
    })
}
