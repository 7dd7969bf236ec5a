//! The steps that a back end runs with a library or a kernel of its own.

use std::sync::Arc;

use crate::convolution::{Convolution, ConvolutionProblem};
use crate::custom::CustomKernel;
use crate::layout::Layout;
use crate::passes::flow::{Flow, Product, Read, ValueId};
use crate::passes::operands::{HeadOrder, MatrixStrides, head_strides};
use crate::passes::storage::Storage;
use crate::plan::{
    Action, Attention, AttentionGrad, AttentionProblem, Heads, IndexAdd, Matmul, Matrix, Place,
    Sort,
};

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

pub(super) fn attention(
    flow: &Flow,
    id: ValueId,
    problem: AttentionProblem,
    storage: &Storage,
) -> Action {
    let results = [id + 1, id + 2].map(|part| storage.locate_whole(part));
    Action::Attention(Box::new(forward(&flow.values[id].reads, results, problem, storage)))
}

pub(super) fn attention_grad(
    flow: &Flow,
    id: ValueId,
    problem: AttentionProblem,
    storage: &Storage,
) -> Action {
    let [reads @ .., output, log_sum_exp, d_output] = &flow.values[id].reads[..] else {
        unreachable!("the gradient's reads end in the forward results");
    };
    let shapes = problem.shapes();
    let [dq, dk, dv] = [0, 1, 2].map(|part| {
        heads(storage.locate_whole(id + 1 + part), shapes[part], HeadOrder::PositionsFirst)
    });
    let results = [output, log_sum_exp].map(|read| storage.locate(read));
    Action::AttentionGrad(Box::new(AttentionGrad {
        forward: forward(reads, results, problem, storage),
        d_output: heads(storage.locate(d_output), shapes[0], HeadOrder::PositionsFirst),
        dq,
        dk,
        dv,
    }))
}

fn forward(
    reads: &[Read],
    [output, log_sum_exp]: [(Place, Layout); 2],
    problem: AttentionProblem,
    storage: &Storage,
) -> Attention {
    let shapes = problem.shapes();
    let [q, k, v] =
        [0, 1, 2].map(|i| heads(storage.locate(&reads[i]), shapes[i], HeadOrder::HeadsFirst));
    Attention {
        problem,
        q,
        k,
        v,
        scale: storage.locate(&reads[3]).0,
        dropout_key: (problem.dropout_bits != 0).then(|| storage.locate(&reads[4]).0),
        lengths: problem.padded.then(|| storage.locate(&reads[reads.len() - 1]).0),
        output: heads(output, shapes[0], HeadOrder::PositionsFirst),
        log_sum_exp: log_sum_exp.0,
    }
}

fn heads((place, layout): (Place, Layout), shape: [usize; 4], order: HeadOrder) -> Heads {
    let [batch_stride, head_stride, position_stride] =
        head_strides(&layout, shape, order, 1).expect("the operand holds whole heads");
    Heads { place, batch_stride, head_stride, position_stride }
}

pub(super) fn sort(
    flow: &Flow,
    id: ValueId,
    cols: usize,
    descending: bool,
    storage: &Storage,
) -> Action {
    let keys = &flow.values[id].reads[0];
    let rows = keys.layout.len() / cols;
    Action::Sort(Sort {
        rows,
        cols,
        kept: flow.values[id].len / rows,
        descending,
        dtype: flow.values[keys.value].dtype,
        keys: storage.locate(keys).0,
        positions: storage.locate_whole(id).0,
    })
}

pub(super) fn custom(
    flow: &Flow,
    id: ValueId,
    kernel: &Arc<CustomKernel>,
    storage: &Storage,
) -> Action {
    let inputs = flow.values[id].reads.iter().map(|read| storage.locate(read).0);
    let outputs = (1..=kernel.outputs.len()).map(|part| storage.locate_whole(id + part).0);
    Action::Custom { kernel: kernel.clone(), places: inputs.chain(outputs).collect() }
}

pub(super) fn convolution(
    flow: &Flow,
    id: ValueId,
    problem: ConvolutionProblem,
    storage: &Storage,
) -> Action {
    let args = [0, 1].map(|arg| storage.locate(&flow.values[id].reads[arg]).0);
    let places = problem.result.arrange(storage.locate_whole(id).0, args);
    Action::Convolution(Box::new(Convolution { problem, places }))
}

pub(super) fn index_add(flow: &Flow, id: ValueId, width: usize, storage: &Storage) -> Action {
    let value = &flow.values[id];
    Action::IndexAdd(IndexAdd {
        rows: value.len / width,
        width,
        count: value.reads[1].layout.len(),
        target: storage.locate_whole(id).0,
        indices: storage.locate(&value.reads[1]).0,
        values: storage.locate(&value.reads[2]).0,
    })
}
