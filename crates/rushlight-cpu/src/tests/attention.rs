use rushlight_ir::DType::{self, BF16, F32, I64};
use rushlight_ir::library::{AttentionProblem, Call, Heads, Library, Location, Role};
use rushlight_ir::random::uniform;

use super::{Arena, Expected};

const KEY: u64 = 0x1234_5678_9abc;

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add_scaled(sums: &mut [f64], factor: f64, terms: &[f64]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
}

/// The gradient, with random operands whose heads are interleaved.
fn gradient(problem: AttentionProblem, scale: f64, arena: &mut Arena) -> Call {
    Call::new(Library::AttentionGrad(problem), |operand| match (operand.role, &operand.shape[..]) {
        (Role::Scale, _) => Location::Dense(arena.push(F32, [scale])),
        (Role::DropoutKey, _) => Location::Dense(arena.push(I64, [KEY as f64])),
        (_, &[batch, heads, positions, head_size]) => {
            let position_stride = heads * head_size + 1;
            let batch_stride = positions * position_stride;
            let place = arena.random(operand.dtype, batch * batch_stride);
            Location::Heads(Heads { place, batch_stride, head_stride: head_size, position_stride })
        }
        _ => Location::Dense(arena.random(operand.dtype, operand.numel())),
    })
}

fn naive(problem: AttentionProblem, call: &Call, scale: f64, arena: &Arena) -> Expected {
    let AttentionProblem { batch, heads, kv_heads, queries, keys, head_size, dtype, .. } = problem;
    let rate = problem.dropout();
    let mut expected = Expected::default();
    for (entry, kv_head) in (0..batch * kv_heads).map(|i| (i / kv_heads, i % kv_heads)) {
        let span = |of: Heads, head: usize, position: usize| {
            let start = entry * of.batch_stride + head * of.head_stride;
            (start + position * of.position_stride..).take(head_size)
        };
        let read = |role, head, position| -> Vec<f64> {
            let of = call.heads(role);
            span(of, head, position).map(|i| arena.get(of.place, dtype, i)).collect()
        };
        let write = |expected: &mut Expected, role, head, position, values: &[f64]| {
            let of = call.heads(role);
            let elements = span(of, head, position).zip(values);
            elements.for_each(|(i, &value)| expected.set(of.place, dtype, i, value));
        };
        let [k, v] = [Role::Keys, Role::Values]
            .map(|of| (0..keys).map(|key| read(of, kv_head, key)).collect::<Vec<_>>());
        let [mut dk, mut dv] = [(); 2].map(|()| vec![vec![0.0; head_size]; keys]);
        let group = heads / kv_heads;
        for (head, query) in
            (0..group * queries).map(|i| (kv_head * group + i / queries, i % queries))
        {
            let row = (entry * heads + head) * queries + query;
            let [q, d_output] = [Role::Queries, Role::OutputGrad].map(|of| read(of, head, query));
            let seen = if problem.causal { keys.min(query + 1) } else { keys };
            let scores: Vec<f64> = k[..seen].iter().map(|k| scale * dot(&q, k)).collect();
            let log = scores.iter().map(|score| score.exp()).sum::<f64>().ln();
            let weight = |key: usize| (scores[key] - log).exp();
            let kept = |key: usize| {
                f64::from(uniform(KEY, (row * keys + key) as u64) >= rate) / f64::from(1.0 - rate)
            };
            let [mut output, mut dq] = [(); 2].map(|()| vec![0.0; head_size]);
            (0..seen).for_each(|key| add_scaled(&mut output, weight(key) * kept(key), &v[key]));
            let mean = dot(&output, &d_output);
            for key in 0..seen {
                let slope = scale * weight(key) * (kept(key) * dot(&d_output, &v[key]) - mean);
                add_scaled(&mut dq, slope, &k[key]);
                add_scaled(&mut dk[key], slope, &q);
                add_scaled(&mut dv[key], weight(key) * kept(key), &d_output);
            }
            expected.set(call.place(Role::LogSumExp), F32, row, log);
            write(&mut expected, Role::Output, head, query, &output);
            write(&mut expected, Role::QueriesGrad, head, query, &dq);
        }
        for key in 0..keys {
            write(&mut expected, Role::KeysGrad, kv_head, key, &dk[key]);
            write(&mut expected, Role::ValuesGrad, kv_head, key, &dv[key]);
        }
    }
    expected
}

fn check(sizes: [usize; 6], dtype: DType, causal: bool, rate: f32, scale: f64, tolerance: f64) {
    let [batch, heads, kv_heads, queries, keys, head_size] = sizes;
    let dropout_bits = rate.to_bits();
    let problem = AttentionProblem {
        batch,
        heads,
        kv_heads,
        queries,
        keys,
        head_size,
        dtype,
        causal,
        ranged: false,
        capped: false,
        has_sinks: false,
        dropout_bits,
    };
    let mut arena = Arena::default();
    let backward = gradient(problem, scale, &mut arena);
    let forward = Call::new(Library::Attention(problem), |it| backward.location(it.role).unwrap());
    let expected = naive(problem, &backward, scale, &arena);
    expected.check(&arena, &[forward.into(), backward.into()], tolerance);
}

#[test]
fn both_passes_match_naive_code() {
    let sizes = [
        [1, 1, 1, 1, 1, 1],
        [2, 4, 2, 1, 300, 16],
        [2, 6, 2, 49, 49, 20],
        [1, 2, 1, 290, 290, 8],
        [1, 1, 1, 20, 530, 5],
        [1, 2, 2, 70, 9, 300],
    ];
    for sizes in sizes {
        for (causal, rate) in [(false, 0.0), (true, 0.0), (true, 0.25)] {
            check(sizes, F32, causal, rate, 0.25, 1e-5);
        }
    }
}

#[test]
fn scores_beyond_the_range_of_exp_and_negative_scales_are_fine() {
    // A score near 200 is rounded to 8e-6, and the scale multiplies that again in the gradients.
    for scale in [64.0, -64.0] {
        check([1, 1, 1, 60, 300, 4], F32, true, 0.0, scale, 1e-3);
    }
}

#[test]
fn bf16_is_rounded_only_in_memory() {
    // The backward pass reads the rounded output, which the naive code does not.
    check([2, 4, 2, 49, 270, 24], BF16, true, 0.125, 0.25, 4e-3);
}
