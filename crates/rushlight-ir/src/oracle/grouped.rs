//! The definitions of the grouped products.

use super::array::Array;
use super::decoding::decode;
use crate::library::{GroupedOuter, GroupedProduct};

fn group_of(row: usize, ends: &Array) -> usize {
    ends.ints().partition_point(|&end| end as usize <= row)
}

pub(super) fn multiply(op: &GroupedProduct, args: &[&Array]) -> Array {
    let GroupedProduct { rows, inputs, outputs, .. } = *op;
    assert!(op.further_inputs == 0, "only the compiler joins two products");
    let decoded = op.four_bits.map(|it| decode(it, &args[2..], op.weights(), op.dtype));
    let (x, weight) = (args[1].floats(), decoded.as_ref().unwrap_or(args[2]).floats());
    let element = |at: usize| {
        let (row, output) = (at / outputs, at % outputs);
        let matrix = &weight[group_of(row, args[0]) * inputs * outputs..];
        let place =
            |input| if op.is_turned { input * outputs + output } else { output * inputs + input };
        (0..inputs).map(|input| x[row * inputs + input] * matrix[place(input)]).sum::<f64>()
    };
    Array::new(&[rows, outputs], (0..rows * outputs).map(element))
}

pub(super) fn outer(op: &GroupedOuter, args: &[&Array]) -> Array {
    let GroupedOuter { rows, groups, height, width, .. } = *op;
    let (left, right) = (args[1].floats(), args[2].floats());
    let mut sums = vec![0.0; groups * height * width];
    for row in 0..rows {
        let own = &mut sums[group_of(row, args[0]) * height * width..][..height * width];
        for (at, sum) in own.iter_mut().enumerate() {
            *sum += left[row * height + at / width] * right[row * width + at % width];
        }
    }
    Array::new(&[groups, height, width], sums)
}
