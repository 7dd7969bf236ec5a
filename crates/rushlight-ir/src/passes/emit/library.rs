//! The steps that a back end runs with a library or a kernel of its own.

use crate::layout::Layout;
use crate::library::{Call, Library, Use};
use crate::passes::flow::{Flow, Product, ValueId};
use crate::passes::operands::MatrixStrides;
use crate::passes::storage::Storage;
use crate::plan::{Action, Matmul, Matrix, Place};

pub(super) fn matmul(flow: &Flow, id: ValueId, product: Product, storage: &Storage) -> Action {
    let value = &flow.values[id];
    let matrix = |(place, layout): (Place, Layout), shape| {
        let MatrixStrides { transposed, pitch, batch_stride } =
            MatrixStrides::of(&layout, shape).expect("the operand is a matrix");
        Matrix { place, transposed, pitch, batch_stride }
    };
    let read = |position: usize| storage.locate(&value.reads[position]);
    let [a, b, output] = product.shapes();
    Action::Matmul(Matmul {
        batch: product.batch,
        m: product.m,
        n: product.n,
        k: product.k,
        input_dtype: flow.values[value.reads[0].value].dtype,
        output_dtype: value.dtype,
        a: matrix(read(0), a),
        b: matrix(read(1), b),
        bias: product.has_bias.then(|| read(2).0),
        addend: product.has_addend.then(|| matrix(read(value.reads.len() - 1), output)),
        output: matrix(storage.locate_whole(id), output),
        fp8: product.fp8,
        scales: None,
    })
}

/// The copy that starts an op off from a variable, unless its result replaces that variable.
pub(super) fn start(flow: &Flow, id: ValueId, op: &Library, storage: &Storage) -> Option<Action> {
    let value = &flow.values[id];
    if !op.updates_in_place() {
        return None;
    }
    let updated = value.reads.first()?;
    let (from, to) = (storage.locate(updated).0, storage.locate_whole(id).0);
    (from != to).then_some(Action::Copy { from, to, bytes: value.len * value.dtype.size() })
}

pub(super) fn call(flow: &Flow, id: ValueId, op: &Library, storage: &Storage) -> Action {
    let value = &flow.values[id];
    let mut reads = value.reads.iter();
    let mut results = if value.parts() == 0 { id.. } else { id + 1.. };
    Action::from(Call::new(op.clone(), |operand| {
        let (place, layout) = match operand.usage {
            Use::Read => storage.locate(reads.next().expect("each argument has a read")),
            Use::Updated => {
                reads.next();
                storage.locate_whole(id)
            }
            Use::Written => storage.locate_whole(results.next().expect("the range has no end")),
        };
        operand.at(place, &layout)
    }))
}
