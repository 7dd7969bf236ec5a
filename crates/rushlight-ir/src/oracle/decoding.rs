//! The definitions of the ops that only decoding uses.

use std::iter::zip;

use super::array::{Array, dot};
use super::checked;
use crate::DType;
use crate::backend::IndexFault;
use crate::library::{FourBits, PackedProduct, PagedAttention, Role};

pub(super) fn attend(
    op: &PagedAttention,
    args: &[&Array],
    fault: &mut Option<IndexFault>,
) -> Array {
    let given = |role| op.arguments().iter().position(|&own| own == role).map(|at| args[at]);
    let arg = |role| given(role).expect("every paged attention has it");
    let (size, cache) = (op.head_size, arg(Role::Cache).floats());
    let mut output = Vec::new();
    for (number, query) in arg(Role::Queries).floats().chunks(size).enumerate() {
        let (row, head) = (number / op.heads, number % op.heads);
        let end = checked(arg(Role::Lengths).ints()[row], op.positions() + 1, fault);
        let seen = end.saturating_sub(arg(Role::Window).ints()[0] as usize)..end;
        let keys = Vec::from_iter(seen.map(|position| {
            let page = arg(Role::Pages).ints()[row * op.width + position / op.page_size];
            let token = checked(page, op.pages, fault) * op.page_size + position % op.page_size;
            token * op.token_size() + head / (op.heads / op.kv_heads) * size
        }));
        let score = |&key: &usize| {
            let score = arg(Role::Scale).floats()[0] * dot(query, &cache[key..]);
            given(Role::Cap).map_or(score, |cap| cap.floats()[0] * (score / cap.floats()[0]).tanh())
        };
        let mut scores = Vec::from_iter(keys.iter().map(score));
        scores.extend(given(Role::Sinks).map(|sinks| sinks.floats()[head]));
        let highest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let total: f64 = scores.iter().map(|score| (score - highest).exp()).sum();
        output.extend((0..size).map(|element| {
            let term = |(&key, score): (&usize, &f64)| {
                (score - highest).exp() / total * cache[key + op.token_size() / 2 + element]
            };
            zip(&keys, &scores).map(term).fold(0.0, |sum, term| sum + term)
        }));
    }
    Array::new(&[op.rows, op.heads, size], output)
}

/// The `values` of a weight whose operands are `args`, in `dtype`.
pub(super) fn decode(four_bits: FourBits, args: &[&Array], values: usize, dtype: DType) -> Array {
    let FourBits { block: size, group, .. } = four_bits;
    let float = |arg: usize, at: usize| args[arg].floats()[at] as f32;
    let scale = |block: usize| match group {
        Some(group) => {
            float(4, args[3].ints()[block] as usize) * float(2, block / group) + float(4, 256)
        }
        None => float(2, block),
    };
    let value = |at: usize| {
        let byte = args[0].ints()[at / size * (size / 2) + at % (size / 2)];
        let code = if at % size < size / 2 { byte >> 4 } else { byte & 15 };
        f64::from(float(1, code as usize) * scale(at / size))
    };
    let mut weight = Array::new(&[values], (0..values).map(value));
    weight.round_to(four_bits.dtype);
    weight.round_to(dtype);
    weight
}

pub(super) fn multiply(op: &PackedProduct, args: &[&Array]) -> Array {
    let weight = decode(op.four_bits(), &args[1..], op.outputs * op.inputs, op.dtype);
    let of_row = |row| weight.floats().chunks(op.inputs).map(move |weights| dot(row, weights));
    Array::new(&[op.rows, op.outputs], args[0].floats().chunks(op.inputs).flat_map(of_row))
}
