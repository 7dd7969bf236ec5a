//! The definition of the gated delta rule, a token at a time.

use std::iter::zip;

use super::array::{Array, dot};
use crate::library::{DeltaRule, DeltaSteps};

/// One token's arguments for one head.
struct Token<'a> {
    query: &'a [f64],
    key: &'a [f64],
    value: &'a [f64],
    decay: f64,
    strength: f64,
}

impl<'a> Token<'a> {
    fn of(op: &DeltaRule, args: &[&'a Array], token: usize, head: usize) -> Self {
        let (own, shared) =
            (token * op.heads + head, token * op.key_heads + head / (op.heads / op.key_heads));
        let [query, key] =
            [0, 1].map(|at| &args[at].floats()[shared * op.key_size..][..op.key_size]);
        let [decay, strength] = [3, 4].map(|at| args[at].floats()[own].exp());
        let value = &args[2].floats()[own * op.value_size..][..op.value_size];
        Token { query, key, value, decay, strength }
    }

    /// How far the value is from what the `decayed` state has for the key.
    fn error(&self, decayed: &[f64]) -> Vec<f64> {
        zip(self.value, read(decayed, self.key)).map(|(value, known)| value - known).collect()
    }

    /// Returns the output.
    fn advance(&self, state: &mut [f64]) -> Vec<f64> {
        state.iter_mut().for_each(|it| *it *= self.decay);
        let error = self.error(state);
        add_outer(state, self.strength, self.key, &error);
        read(state, self.query)
    }
}

/// `stateᵀ key`.
fn read(state: &[f64], key: &[f64]) -> Vec<f64> {
    let width = state.len() / key.len();
    let column = |at: usize| zip(key, state[at..].iter().step_by(width)).map(|(a, b)| a * b).sum();
    (0..width).map(column).collect()
}

fn add_outer(state: &mut [f64], factor: f64, key: &[f64], value: &[f64]) {
    for (line, key) in zip(state.chunks_mut(value.len()), key) {
        zip(line, value).for_each(|(sum, value)| *sum += factor * key * value);
    }
}

fn like_values(op: &DeltaRule, all: Vec<f64>) -> Array {
    Array::new(&[op.tokens, op.heads, op.value_size], all)
}

fn put(all: &mut [f64], number: usize, vector: &[f64]) {
    all[number * vector.len()..][..vector.len()].copy_from_slice(vector);
}

pub(super) fn forward(op: &DeltaRule, args: &[&Array]) -> Array {
    let mut output = vec![0.0; args[2].len()];
    for head in 0..op.heads {
        let mut state = vec![0.0; op.key_size * op.value_size];
        for token in 0..op.tokens {
            if args[5].ints()[token] != 0 {
                state.fill(0.0);
            }
            let own = Token::of(op, args, token, head).advance(&mut state);
            put(&mut output, token * op.heads + head, &own);
        }
    }
    like_values(op, output)
}

pub(super) fn backward(op: &DeltaRule, args: &[&Array]) -> Vec<Array> {
    let DeltaRule { tokens, heads, key_size, value_size, .. } = *op;
    let sizes = [key_size, key_size, value_size, 1, 1];
    let mut results = sizes.map(|size| vec![0.0; tokens * heads * size]);
    let starts = |token: usize| args[5].ints()[token] != 0;
    for head in 0..heads {
        let (mut state, mut earlier) = (vec![0.0; key_size * value_size], Vec::new());
        for token in 0..tokens {
            if starts(token) {
                state.fill(0.0);
            }
            earlier.push(state.clone());
            Token::of(op, args, token, head).advance(&mut state);
        }
        let mut by_state = vec![0.0; state.len()];
        for (token, mut state) in earlier.into_iter().enumerate().rev() {
            let (own, number) = (Token::of(op, args, token, head), token * heads + head);
            let by_output = &args[6].floats()[number * value_size..][..value_size];
            let decayed = Vec::from_iter(state.iter().map(|it| it * own.decay));
            let error = own.error(&decayed);
            own.advance(&mut state);
            add_outer(&mut by_state, 1.0, own.query, by_output);
            let by_query = Vec::from_iter(state.chunks(value_size).map(|it| dot(it, by_output)));
            let by_value =
                Vec::from_iter(read(&by_state, own.key).iter().map(|it| it * own.strength));
            let lines = zip(by_state.chunks(value_size), decayed.chunks(value_size));
            let by_key = Vec::from_iter(
                lines.map(|(a, b)| own.strength * dot(a, &error) - dot(b, &by_value)),
            );
            add_outer(&mut by_state, -1.0, own.key, &by_value);
            let gates = [[dot(&by_state, &decayed)], [dot(&by_value, &error)]];
            let found: [&[f64]; 5] = [&by_query, &by_key, &by_value, &gates[0], &gates[1]];
            zip(&mut results, found).for_each(|(all, own)| put(all, number, own));
            by_state.iter_mut().for_each(|it| *it *= if starts(token) { 0.0 } else { own.decay });
        }
    }
    zip(sizes, results).map(|(size, all)| Array::new(&[tokens, heads, size], all)).collect()
}

pub(super) fn steps(op: &DeltaSteps, args: &[&Array]) -> Vec<Array> {
    let (rule, size) = (&op.rule, op.state_size());
    let (mut output, mut states, mut start) = (vec![0.0; args[2].len()], Vec::new(), 0);
    for (&end, &slot) in zip(args[5].ints(), args[6].ints()) {
        for head in 0..rule.heads {
            let mut state = match usize::try_from(slot) {
                Ok(slot) => args[7].floats()[(slot * rule.heads + head) * size..][..size].to_vec(),
                Err(_) => vec![0.0; size],
            };
            for token in start..end as usize {
                let own = Token::of(rule, args, token, head).advance(&mut state);
                put(&mut output, token * rule.heads + head, &own);
            }
            states.extend(state);
        }
        start = end as usize;
    }
    vec![like_values(rule, output), Array::new(&[op.pieces, rule.heads * size], states)]
}
