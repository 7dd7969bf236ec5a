//! The definition of attention and of its gradients.

use std::iter::zip;
use std::ops::Range;

use super::array::{Array, dot};
use super::formulas::log_sum_exp;
use crate::library::{AttentionOptions, Role};
use crate::random;

pub(super) fn forward(options: AttentionOptions, args: &[&Array]) -> Vec<Array> {
    let problem = Problem::new(options, args);
    let (q, v) = (problem.q, options.argument(Role::Values, args).floats());
    let mut output = vec![0.0; q.len()];
    let mut totals = Vec::new();
    for query in problem.queries() {
        let (total, weights) = problem.weights(&query);
        for Weight { key, probability, kept, .. } in weights {
            add(&mut output[query.vector.result.clone()], probability * kept, &v[key.argument]);
        }
        totals.push(total);
    }
    vec![positions_first(q, output), Array::new(&[q.shape[0], q.shape[1], q.shape[2], 1], totals)]
}

/// Works from the arguments alone, without the forward pass's results.
pub(super) fn backward(options: AttentionOptions, args: &[&Array]) -> Vec<Array> {
    let problem = Problem::new(options, args);
    let arrays = [Role::Queries, Role::Keys, Role::Values].map(|role| options.argument(role, args));
    let [q, k, v] = arrays.map(|array| array.floats());
    let d_outputs = options.argument(Role::OutputGrad, args).floats();
    let [mut dq, mut dk, mut dv] = [q, k, v].map(|arg| vec![0.0; arg.len()]);
    for query in problem.queries() {
        let (_, weights) = problem.weights(&query);
        let Vector { argument, result } = query.vector;
        let d_output = &d_outputs[result.clone()];
        let d_probability = |w: &Weight| w.kept * dot(d_output, &v[w.key.argument.clone()]);
        let mean: f64 = weights.iter().map(|w| w.probability * d_probability(w)).sum();
        for weight in weights {
            let d_score = weight.steepness * weight.probability * (d_probability(&weight) - mean);
            let Weight { key, probability, kept, .. } = weight;
            add(&mut dq[result.clone()], d_score, &k[key.argument]);
            add(&mut dk[key.result.clone()], d_score, &q[argument.clone()]);
            add(&mut dv[key.result], probability * kept, d_output);
        }
    }
    zip(arrays, [dq, dk, dv]).map(|(arg, gradient)| positions_first(arg, gradient)).collect()
}

struct Problem<'a> {
    options: AttentionOptions,
    q: &'a Array,
    k: &'a Array,
    scale: f64,
    dropout_key: Option<u64>,
    mask: Option<Array>,
    ranges: Option<&'a Array>,
    cap: Option<f64>,
    sinks: Option<&'a Array>,
}

struct Query {
    /// Its number in `[batch, heads, queries]`.
    row: usize,
    coordinates: [usize; 3],
    vector: Vector,
}

/// Where one head's vector lies: arguments have heads before positions, results the other way.
struct Vector {
    argument: Range<usize>,
    result: Range<usize>,
}

/// What one query takes from one key that it sees.
struct Weight {
    key: Vector,
    probability: f64,
    /// Dropout's factor.
    kept: f64,
    /// The slope of the score by the product of the query and the key.
    steepness: f64,
}

impl<'a> Problem<'a> {
    fn new(options: AttentionOptions, args: &[&'a Array]) -> Problem<'a> {
        let [q, k, scale] =
            [Role::Queries, Role::Keys, Role::Scale].map(|role| *options.argument(role, args));
        let optional = |role| options.optional(role, args).copied();
        let scores = [q.shape[0], q.shape[1], q.shape[2], k.shape[2]];
        Problem {
            options,
            q,
            k,
            scale: scale.floats()[0],
            dropout_key: optional(Role::DropoutKey).map(|key| key.ints()[0] as u64),
            mask: optional(Role::Mask).map(|mask| mask.broadcast(&scores)),
            ranges: optional(Role::Ranges),
            cap: optional(Role::Cap).map(|cap| cap.floats()[0]),
            sinks: optional(Role::Sinks),
        }
    }

    fn queries(&self) -> impl Iterator<Item = Query> {
        let (batch, heads, positions) = (self.q.shape[0], self.q.shape[1], self.q.shape[2]);
        (0..batch * heads * positions).map(move |row| {
            let coordinates = [row / positions / heads, row / positions % heads, row % positions];
            Query { row, coordinates, vector: vector(self.q, coordinates) }
        })
    }

    /// The log-sum-exp of the query's scores, and its weights.
    fn weights(&self, query: &Query) -> (f64, Vec<Weight>) {
        let [entry, head, position] = query.coordinates;
        let (kv_head, keys) = (head / (self.q.shape[1] / self.k.shape[1]), self.k.shape[2]);
        let range = self.ranges.map_or(0..keys as i64, |ranges| {
            let at = 2 * (entry * self.q.shape[2] + position);
            ranges.ints()[at]..ranges.ints()[at + 1]
        });
        let is_seen = |&key: &usize| {
            (!self.options.causal || key <= position)
                && range.contains(&(key as i64))
                && self.mask.as_ref().is_none_or(|mask| mask.ints()[query.row * keys + key] != 0)
        };
        let seen: Vec<usize> = (0..keys).filter(is_seen).collect();
        let key_vector = |key| vector(self.k, [entry, kv_head, key]);
        let q = &self.q.floats()[query.vector.argument.clone()];
        let score = |&key: &usize| self.scale * dot(q, &self.k.floats()[key_vector(key).argument]);
        let capped = |score: f64| self.cap.map_or(score, |cap| cap * (score / cap).tanh());
        let mut scores: Vec<f64> = seen.iter().map(score).map(capped).collect();
        scores.extend(self.sinks.map(|sinks| sinks.floats()[head]));
        let total = log_sum_exp(&scores);
        let rate = self.options.dropout();
        let weights = zip(seen, scores).map(|(key, score)| {
            let draw = |dropout_key| random::uniform(dropout_key, (query.row * keys + key) as u64);
            let is_kept = self.dropout_key.is_none_or(|dropout_key| draw(dropout_key) >= rate);
            let kept = if is_kept { 1.0 / (1.0 - f64::from(rate)) } else { 0.0 };
            let steepness = self.scale * self.cap.map_or(1.0, |cap| 1.0 - (score / cap).powi(2));
            Weight { key: key_vector(key), probability: (score - total).exp(), kept, steepness }
        });
        (total, weights.collect())
    }
}

fn vector(array: &Array, [entry, head, position]: [usize; 3]) -> Vector {
    let (heads, positions, size) = (array.shape[1], array.shape[2], array.shape[3]);
    let run = |number: usize| number * size..(number + 1) * size;
    Vector {
        argument: run((entry * heads + head) * positions + position),
        result: run((entry * positions + position) * heads + head),
    }
}

fn positions_first(like: &Array, values: Vec<f64>) -> Array {
    Array::new(&[like.shape[0], like.shape[2], like.shape[1], like.shape[3]], values)
}

fn add(sums: &mut [f64], factor: f64, values: &[f64]) {
    zip(sums, values).for_each(|(sum, value)| *sum += factor * value);
}
