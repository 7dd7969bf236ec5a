//! Attention by whichever kernels the GPU, or `RUSHLIGHT_CUDA_TARGET`, gives it.

use rushlight_ir::DType::{BF16, F16, F32, I64};
use rushlight_ir::library::{AttentionProblem, Call, Heads, Library, Location, Role};

use super::*;
use crate::kernels::Source;
use crate::launch::generated;
use crate::nvrtc::Nvrtc;
use crate::offline::{H100, OFFLINE_H100};
use crate::threads::parallel_map;

pub(super) const BASE: AttentionProblem = AttentionProblem {
    batch: 2,
    heads: 2,
    kv_heads: 2,
    queries: 65,
    keys: 65,
    head_size: 64,
    dtype: BF16,
    causal: true,
    ranged: false,
    capped: false,
    has_sinks: false,
    dropout_bits: 0,
};
const SCALE: f64 = 0.5;

/// Both passes over q, k and v that are packed as `[batch, position, q k v heads, head_size]`.
struct Passes {
    case: Case,
    steps: Operands,
}

struct Operands {
    problem: AttentionProblem,
    q: Heads,
    k: Heads,
    v: Heads,
    scale: Place,
    dropout_key: Option<Place>,
    output: Heads,
    log_sum_exp: Place,
    d_output: Heads,
    dq: Heads,
    dk: Heads,
    dv: Heads,
}

impl Operands {
    fn action(&self, pass: fn(AttentionProblem) -> Library) -> Action {
        Action::from(Call::new(pass(self.problem), |operand| match operand.role {
            Role::Queries => Location::Heads(self.q),
            Role::Keys => Location::Heads(self.k),
            Role::Values => Location::Heads(self.v),
            Role::Output => Location::Heads(self.output),
            Role::OutputGrad => Location::Heads(self.d_output),
            Role::QueriesGrad => Location::Heads(self.dq),
            Role::KeysGrad => Location::Heads(self.dk),
            Role::ValuesGrad => Location::Heads(self.dv),
            Role::Scale => Location::Dense(self.scale),
            Role::DropoutKey => Location::Dense(self.dropout_key.unwrap()),
            Role::LogSumExp => Location::Dense(self.log_sum_exp),
            other => panic!("these tests give no {other:?}"),
        }))
    }
}

impl Passes {
    /// `fill` may replace each random element, given 0, 1 or 2 for q, k or v, its position and lane.
    fn new(
        problem: AttentionProblem,
        key: f64,
        fill: impl Fn(usize, usize, usize) -> Option<f64>,
    ) -> Passes {
        let AttentionProblem { batch, heads, kv_heads, queries, keys, head_size, dtype, .. } =
            problem;
        let (positions, row) = (queries.max(keys), (heads + 2 * kv_heads) * head_size);
        let starts = [0, heads, heads + kv_heads].map(|head| head * head_size);
        let mut packed = noise(1, batch * positions * row, dtype);
        for (index, value) in packed.iter_mut().enumerate() {
            let part = starts.iter().rposition(|&start| start <= index % row).unwrap();
            *value = fill(part, index / row % positions, index % head_size).unwrap_or(*value);
        }
        let view = |place, positions, row| Heads {
            place,
            batch_stride: positions * row,
            head_stride: head_size,
            position_stride: row,
        };
        let unpack = |place: Place| {
            starts
                .map(|start| view(Place { offset: start * dtype.size(), ..place }, positions, row))
        };
        let (mut case, outputs) = (Case::default(), batch * queries * heads * head_size);
        let [q, k, v] = unpack(case.variable(&packed, dtype));
        let [dq, dk, dv] = unpack(case.variable(&vec![0.0; packed.len()], dtype));
        let [output, d_output] =
            [case.result(outputs, dtype), case.variable(&noise(2, outputs, dtype), dtype)]
                .map(|place| view(place, queries, heads * head_size));
        let scale = case.scalar(SCALE, F32);
        let dropout_key = (problem.dropout_bits != 0).then(|| case.scalar(key, I64));
        let log_sum_exp = case.result(batch * heads * queries, F32);
        let steps = Operands {
            problem,
            q,
            k,
            v,
            scale,
            dropout_key,
            output,
            log_sum_exp,
            d_output,
            dq,
            dk,
            dv,
        };
        Passes { case, steps }
    }

    fn run(&mut self, device: &Device) -> Outcome {
        self.case.actions =
            vec![self.steps.action(Library::Attention), self.steps.action(Library::AttentionGrad)];
        self.case.run(device)
    }

    /// Where the vector of a batch entry, head and position starts in its variable.
    fn start(&self, of: Heads, [entry, head, position]: [usize; 3]) -> usize {
        let first = of.place.offset / self.steps.problem.dtype.size();
        first + entry * of.batch_stride + head * of.head_stride + position * of.position_stride
    }

    /// Compares all results with plain arithmetic. `is_kept` tells the mask by query and key.
    fn check(&self, outcome: &Outcome, is_kept: impl Fn([usize; 3], usize) -> bool) {
        let Operands { problem, q, k, v, output, log_sum_exp, d_output, dq, dk, dv, .. } =
            self.steps;
        let AttentionProblem { batch, heads, kv_heads, queries, keys, head_size, .. } = problem;
        let (packed, upstream) = (outcome.values(q.place), outcome.values(d_output.place));
        let (mut outputs, mut gradients) = (vec![0.0; upstream.len()], vec![0.0; packed.len()]);
        let mut log_sums = Vec::new();
        let boost = 1.0 / (1.0 - f64::from(f32::from_bits(problem.dropout_bits)));
        let dot = |a: &[f64], b: &[f64]| (0..head_size).map(|lane| a[lane] * b[lane]).sum::<f64>();
        let add = |to: &mut [f64], factor: f64, from: &[f64]| {
            (0..head_size).for_each(|lane| to[lane] += factor * from[lane]);
        };
        for index in 0..batch * heads * queries {
            let at @ [entry, head, query] =
                [index / queries / heads, index / queries % heads, index % queries];
            let by_key = |of, key| self.start(of, [entry, head / (heads / kv_heads), key]);
            let (q_row, d_row) =
                (&packed[self.start(q, at)..], &upstream[self.start(d_output, at)..]);
            let seen = 0..if problem.causal { keys.min(query + 1) } else { keys };
            let scores: Vec<_> =
                seen.clone().map(|key| SCALE * dot(q_row, &packed[by_key(k, key)..])).collect();
            let log_sum = scores.iter().map(|score| score.exp()).sum::<f64>().ln();
            log_sums.push(log_sum);
            let weight = |key: usize| (scores[key] - log_sum).exp();
            let factor = |key| if is_kept(at, key) { boost } else { 0.0 };
            let result = &mut outputs[self.start(output, at)..];
            seen.clone()
                .for_each(|key| add(result, weight(key) * factor(key), &packed[by_key(v, key)..]));
            let delta = dot(result, d_row);
            for key in seen {
                let d_weight = factor(key) * dot(d_row, &packed[by_key(v, key)..]);
                let d_product = SCALE * weight(key) * (d_weight - delta);
                add(&mut gradients[self.start(dq, at)..], d_product, &packed[by_key(k, key)..]);
                add(&mut gradients[by_key(dk, key)..], d_product, q_row);
                add(&mut gradients[by_key(dv, key)..], weight(key) * factor(key), d_row);
            }
        }
        for (name, place, expected, dtype) in [
            ("log-sum-exp", log_sum_exp, log_sums, F32),
            ("output", output.place, outputs, problem.dtype),
            ("gradients", dq.place, gradients, problem.dtype),
        ] {
            let what = format!("the {name} of {problem:?}");
            assert_close(&what, &outcome.values(place), &expected, tolerance(dtype));
        }
    }
}

/// `problem` in f16 if the GPU's tensor cores have no bf16.
fn gpu_for(mut problem: AttentionProblem) -> Option<(Device, AttentionProblem)> {
    let device = gpu()?;
    if !device.info().fast_bf16 {
        problem.dtype = F16;
    }
    let declined = device.decline_attention(&problem).map(rushlight_ir::Error::Unsupported);
    or_skip("cuda", declined.map_or(Ok((device, problem)), Err))
}

fn check(problem: AttentionProblem, fill: impl Fn(usize, usize, usize) -> Option<f64>) {
    let Some((device, problem)) = gpu_for(problem) else { return };
    let mut passes = Passes::new(problem, 0.0, fill);
    let outcome = passes.run(&device);
    passes.check(&outcome, |_, _| true);
}

#[test]
fn causal_attention_is_right() {
    check(BASE, |_, _, _| None);
    check(
        AttentionProblem {
            batch: 1,
            heads: 1,
            kv_heads: 1,
            queries: 2,
            keys: 2,
            head_size: 8,
            ..BASE
        },
        |_, _, _| None,
    );
}

#[test]
fn grouped_heads_are_right() {
    check(AttentionProblem { heads: 6, ..BASE }, |_, _, _| None);
    check(AttentionProblem { kv_heads: 1, head_size: 128, dtype: F16, ..BASE }, |_, _, _| None);
}

#[test]
fn full_attention_is_right_also_with_unequal_lengths() {
    for (queries, keys) in [(128, 128), (20, 150), (150, 20)] {
        check(AttentionProblem { queries, keys, causal: false, ..BASE }, |_, _, _| None);
    }
}

/// Lengths on both sides of each tile's edge, and more pieces of work than multiprocessors.
fn own_gradient_problems() -> Vec<AttentionProblem> {
    let causal = [2, 64, 128, 129, 200, 384, 450].map(|length| (length, length, true));
    let full = [(64, 192, false), (197, 197, false), (300, 130, false)];
    let mut problems = Vec::new();
    for (head_size, kv_heads) in [(64, 2), (128, 1)] {
        let base = AttentionProblem { head_size, kv_heads, ..BASE };
        let sized = |(queries, keys, causal)| AttentionProblem { queries, keys, causal, ..base };
        problems.extend(causal.into_iter().chain(full).map(sized));
        problems.push(AttentionProblem { batch: 280 / kv_heads, queries: 20, keys: 20, ..base });
    }
    let many = AttentionProblem { batch: 34, queries: 260, keys: 260, ..BASE };
    problems.extend([many, AttentionProblem { causal: false, keys: 130, ..many }]);
    problems
}

#[test]
fn our_own_gradient_is_right_at_every_edge() {
    parallel_map(&own_gradient_problems(), |&problem| check(problem, |_, _, _| None));
}

/// Key heads that are cut into as many parts as they have query heads, into fewer, and into more
/// pieces of work than there are multiprocessors.
fn problems_in_parts() -> [AttentionProblem; 5] {
    let base = AttentionProblem { heads: 6, queries: 200, keys: 200, ..BASE };
    [
        base,
        AttentionProblem { heads: 7, kv_heads: 1, head_size: 128, queries: 256, keys: 256, ..base },
        AttentionProblem { keys: 70, causal: false, ..base },
        AttentionProblem { batch: 34, heads: 4, kv_heads: 1, queries: 130, keys: 130, ..base },
        AttentionProblem { batch: 10, heads: 7, kv_heads: 1, queries: 260, keys: 260, ..base },
    ]
}

#[test]
fn our_own_gradient_is_right_in_parts() {
    parallel_map(&problems_in_parts(), |&problem| check(problem, |_, _, _| None));
}

#[test]
fn key_heads_are_cut_into_parts_only_to_fill_the_gpu() {
    let blocks_by_key = |problem| own_sources(problem)[1].grid[0];
    assert_eq!(problems_in_parts().map(blocks_by_key), [2 * 6, 2 * 7, 2 * 6, 34 * 2, 132]);
    let nearly_full = AttentionProblem { batch: 60, heads: 6, ..BASE };
    assert_eq!(blocks_by_key(nearly_full), 60 * 2);
}

fn own_sources(problem: AttentionProblem) -> Vec<Source> {
    let steps = Passes::new(problem, 0.0, |_, _, _| None).steps;
    generated(&steps.action(Library::AttentionGrad), &OFFLINE_H100).unwrap()
}

#[test]
fn our_own_gradient_compiles_and_fits_a_multiprocessor() {
    let Some(nvrtc) = or_skip("nvrtc", Nvrtc::newest()) else { return };
    let full = AttentionProblem { head_size: 128, causal: false, ..BASE };
    for (problem, kernels) in [(BASE, 2), (full, 2), (problems_in_parts()[1], 3)] {
        let sources = own_sources(problem);
        assert_eq!(sources.len(), kernels);
        for source in sources {
            assert!(source.shared_bytes as usize <= H100.max_shared_bytes);
            nvrtc.compile(&source.code, H100.compute_capability).unwrap();
        }
    }
}

#[test]
fn other_heads_and_types_are_right() {
    let long = AttentionProblem { batch: 1, heads: 4, queries: 150, keys: 150, ..BASE };
    let mut problems = Vec::from_iter(
        [24, 32, 72, 96, 136, 192, 256, 384, 512]
            .map(|head_size| AttentionProblem { head_size, ..long }),
    );
    problems.push(AttentionProblem { keys: 150, causal: false, dtype: F16, ..BASE });
    parallel_map(&problems, |&problem| check(problem, |_, _, _| None));
}

#[test]
fn single_positions_and_causal_masks_of_unequal_lengths_are_right() {
    for (queries, keys, causal) in
        [(1, 70, false), (70, 1, false), (40, 200, true), (200, 40, true)]
    {
        check(AttentionProblem { queries, keys, causal, ..BASE }, |_, _, _| None);
    }
}

/// Each key outscores all before it, so the softmax is corrected again and again.
#[test]
fn scores_that_keep_rising_are_right() {
    let problem =
        AttentionProblem { queries: 20, keys: 256, head_size: 136, causal: false, ..BASE };
    check(problem, |part, position, lane| match (part, lane) {
        (0, 0) => Some(1.0),
        (1, 0) => Some(position as f64 / 2.0 - 128.0),
        _ => None,
    });
}

#[test]
fn each_operand_may_have_its_own_layout() {
    let shapes = [(2, 4, 4), (2, 4, 2), (1, 2, 1), (2, 8, 2)];
    for ((batch, heads, kv_heads), dtype) in
        shapes.into_iter().flat_map(|one| [(one, BF16), (one, F16)])
    {
        let problem = AttentionProblem { batch, heads, kv_heads, dtype, ..BASE };
        let Some((device, problem)) = gpu_for(problem) else { return };
        let mut passes = Passes::new(problem, 0.0, |_, _, _| None);
        let (size, head) = (problem.head_size, problem.queries * problem.head_size);
        let dense = |of: &mut Heads, heads: usize, heads_first: bool, heads_before: usize| {
            of.place.offset = batch * heads_before * head * problem.dtype.size();
            let [by_head, by_position] =
                if heads_first { [head, size] } else { [size, heads * size] };
            of.batch_stride = if batch == 1 { 8 } else { heads * head };
            of.head_stride = if heads == 1 { 8 } else { by_head };
            of.position_stride = by_position;
        };
        let Operands { q, k, output, d_output, dq, dk, dv, .. } = &mut passes.steps;
        dense(q, heads, true, 0);
        dense(k, kv_heads, true, heads);
        dense(output, heads, true, 0);
        dense(d_output, heads, true, 0);
        dense(dq, heads, false, 0);
        dense(dk, kv_heads, false, heads);
        dense(dv, kv_heads, true, heads + kv_heads);
        let outcome = passes.run(&device);
        passes.check(&outcome, |_, _| true);
    }
}

#[test]
fn very_negative_scores_in_a_partial_tile_give_finite_gradients() {
    for (length, head_size) in [(64, 64), (70, 64), (64, 80)] {
        let problem =
            AttentionProblem { queries: length, keys: length, head_size, causal: false, ..BASE };
        let Some((device, problem)) = gpu_for(problem) else { return };
        let mut passes = Passes::new(problem, 0.0, |part, _, _| Some([2.0, -2.0, 1.0][part]));
        let outcome = passes.run(&device);
        let output = outcome.values(passes.steps.output.place);
        assert!(output.iter().all(|&value| value == 1.0));
        assert!(outcome.values(passes.steps.dq.place).iter().all(|value| value.is_finite()));
    }
}

#[test]
fn dropout_follows_its_key_and_both_passes_share_the_mask() {
    for (causal, kv_heads) in [(true, 2), (false, 1)] {
        let dropout_bits = 0.25f32.to_bits();
        let problem =
            AttentionProblem { queries: 64, keys: 64, kv_heads, causal, dropout_bits, ..BASE };
        let Some((device, problem)) = gpu_for(problem) else { return };
        // With the identity for v, the output is the weights that were kept.
        let identity = |part, position, lane| (part == 2).then_some(f64::from(position == lane));
        let masks = [7.0, 8.0, 7.0 + (1u64 << 40) as f64].map(|key| {
            let mut passes = Passes::new(problem, key, identity);
            let (outcome, output) = (passes.run(&device), passes.steps.output);
            let mask: Vec<bool> = outcome.values(output.place).iter().map(|&x| x != 0.0).collect();
            passes.check(&outcome, |at, key| mask[passes.start(output, at) + key]);
            let seen = mask.len() as f64 * if causal { 65.0 / 128.0 } else { 1.0 };
            let share = mask.iter().filter(|&&kept| kept).count() as f64 / seen;
            assert!((share - 0.75).abs() < 0.02, "{share} of the weights were kept");
            mask
        });
        assert!(masks[0] != masks[1] && masks[0] != masks[2], "the key is ignored");
    }
}

#[test]
fn partial_tiles_get_lengths_unless_a_causal_mask_is_enough() {
    let needs = |positions, causal, version| {
        let problem = AttentionProblem { queries: positions, keys: positions, causal, ..BASE };
        crate::attention::needs_lengths(&problem, version)
    };
    assert!(needs(200, false, (9, 19)) && needs(200, true, (9, 15)));
    assert!(!needs(200, true, (9, 19)) && !needs(256, true, (9, 14)));
}
