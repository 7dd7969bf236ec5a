//! Attention and its gradients as cuDNN graphs.
//!
//! cuDNN matches these graphs against patterns. A form that is equal in arithmetic may find no
//! engine, a slow one or a wrong one, so change nothing here without running the tests on a GPU.

use cudarc::cudnn::sys::{
    cudnnDataType_t::{self as DataType, *},
    cudnnPointwiseMode_t::*,
    cudnnReduceTensorOp_t::*,
};
use rushlight_ir::library::{AttentionProblem, Role};
use rushlight_ir::plan::BUFFER_ALIGNMENT;
use rushlight_ir::{DType, Result};

use super::builder::{Binding, Builder, Spec, Tensor};
use super::layout::{Dims, Signature, vector_sizes};

/// The side of cuDNN's largest tiles.
pub(super) const TILE: usize = 128;
/// Up to 9.15.0, a replayed backward pass can read out of bounds in a partial tile without lengths.
const FIRST_SAFE_WITHOUT_LENGTHS: (usize, usize) = (9, 16);

/// Our own part of a step's workspace, which comes before cuDNN's.
#[derive(Default)]
pub(super) struct Scratch {
    pub bytes: usize,
    /// What each run fills in first: an offset, a number of 32-bit words and their value.
    pub fills: Vec<(usize, usize, u32)>,
}

impl Scratch {
    fn reserve(&mut self, words: usize, value: Option<u32>) -> Binding {
        let offset = self.bytes;
        self.bytes += (words * size_of::<u32>()).next_multiple_of(BUFFER_ALIGNMENT);
        if let Some(value) = value {
            self.fills.push((offset, words, value));
        }
        Binding::Scratch(offset)
    }
}

/// With very negative scores, the backward pass makes NaNs from the padding of a partial tile
/// unless a mask hides it. A causal mask does; otherwise the lengths are given as one.
pub(crate) fn needs_lengths(problem: &AttentionProblem, version: (usize, usize)) -> bool {
    let partial_tiles = !problem.queries.is_multiple_of(TILE) || !problem.keys.is_multiple_of(TILE);
    partial_tiles && (!problem.causal || version < FIRST_SAFE_WITHOUT_LENGTHS)
}

/// Writes the pass that `signature` describes, for this version of cuDNN.
pub(super) fn write(
    graph: &mut Builder,
    signature: &Signature,
    version: (usize, usize),
) -> Result<Scratch> {
    let problem = signature.problem;
    let AttentionProblem { batch, heads, queries, keys, .. } = problem;
    let mut scratch = Scratch::default();
    let (mut query_length, mut key_length) = (None, None);
    if needs_lengths(&problem, version) {
        let spec = Spec::dense([batch, 1, 1, 1], CUDNN_DATA_INT32);
        let mut all = |length: usize| scratch.reserve(batch, Some(length as u32));
        query_length = Some(graph.tensor(spec.bound(all(queries)))?);
        key_length = Some(graph.tensor(spec.bound(all(keys)))?);
    }
    let mut pass = Pass {
        scale: graph.scalar(CUDNN_DATA_FLOAT, Role::Scale.into())?,
        graph,
        signature,
        problem,
        scratch,
        dtype: if problem.dtype == DType::F16 { CUDNN_DATA_HALF } else { CUDNN_DATA_BFLOAT16 },
        square: [batch, heads, queries, keys],
        per_query: Spec::float([batch, heads, queries, 1]),
        query_length,
        key_length,
    };
    if signature.is_backward { pass.backward() } else { pass.forward() }?;
    Ok(pass.scratch)
}

struct Pass<'a> {
    graph: &'a mut Builder,
    signature: &'a Signature,
    problem: AttentionProblem,
    scratch: Scratch,
    dtype: DataType,
    /// The sizes of the scores.
    square: Dims,
    per_query: Spec,
    scale: Tensor,
    query_length: Option<Tensor>,
    key_length: Option<Tensor>,
}

impl Pass<'_> {
    fn forward(&mut self) -> Result<()> {
        let q = self.graph.tensor(self.heads(Role::Queries))?;
        let k_transposed = self.graph.tensor(self.heads(Role::Keys).transposed())?;
        let v = self.graph.tensor(self.heads(Role::Values))?;
        let scores = self.scores(q, k_transposed)?;
        let scores = self.hide_future(scores)?;
        let dropout = self.dropout()?;
        let (output, per_query) = (self.heads(Role::Output), self.per_query);

        let graph = &mut *self.graph;
        let largest = graph.reduce(CUDNN_REDUCE_TENSOR_MAX, scores, per_query)?;
        let shifted = graph.map(CUDNN_POINTWISE_SUB, &[scores, largest])?;
        let exponentials = graph.map(CUDNN_POINTWISE_EXP, &[shifted])?;
        let sum = graph.reduce(CUDNN_REDUCE_TENSOR_ADD, exponentials, per_query)?;
        let log = graph.map(CUDNN_POINTWISE_LOG, &[sum])?;
        let log_sum_exp = per_query.bound(Role::LogSumExp.into());
        graph.map_into(CUDNN_POINTWISE_ADD, &[largest, log], log_sum_exp)?;
        let narrow = Spec::dense(self.square, self.dtype);
        let weights = match dropout {
            None => graph.map_into(CUDNN_POINTWISE_DIV, &[exponentials, sum], narrow)?,
            Some((mask, boost)) => {
                let weights = graph.map(CUDNN_POINTWISE_DIV, &[exponentials, sum])?;
                let kept = graph.map(CUDNN_POINTWISE_MUL, &[weights, mask])?;
                graph.map_into(CUDNN_POINTWISE_MUL, &[kept, boost], narrow)?
            }
        };
        graph.matmul([weights, v], [self.query_length, None, self.key_length], output)?;
        Ok(())
    }

    fn backward(&mut self) -> Result<()> {
        let q = self.graph.tensor(self.heads(Role::Queries))?;
        let k_transposed = self.graph.tensor(self.heads(Role::Keys).transposed())?;
        let v_transposed = self.graph.tensor(self.heads(Role::Values).transposed())?;
        let d_output = self.graph.tensor(self.heads(Role::OutputGrad))?;
        let log_sum_exp = self.graph.tensor(self.per_query.bound(Role::LogSumExp.into()))?;
        let delta = self.delta(d_output)?;

        let scores = self.scores(q, k_transposed)?;
        let shifted = self.graph.map(CUDNN_POINTWISE_SUB, &[scores, log_sum_exp])?;
        let shifted = self.hide_future(shifted)?;
        let weights = self.graph.map(CUDNN_POINTWISE_EXP, &[shifted])?;
        let (mask, boost) = self.dropout()?.unzip();
        let kept = self.times(weights, mask)?;
        let kept = self.times(kept, boost)?;
        self.gradient_by_key(kept, d_output, Role::ValuesGrad)?;

        let (extents, square) =
            ([self.query_length, self.key_length, None], Spec::float(self.square));
        let d_kept = self.graph.matmul([d_output, v_transposed], extents, square)?;
        let d_weights = self.times(d_kept, mask)?;
        let centered = self.graph.map(CUDNN_POINTWISE_SUB, &[d_weights, delta])?;
        let d_scores = self.graph.map(CUDNN_POINTWISE_MUL, &[centered, weights])?;
        let d_scores = self.times(d_scores, boost)?;
        let d_product = self.graph.map(CUDNN_POINTWISE_MUL, &[d_scores, self.scale])?;
        self.gradient_by_key(d_product, q, Role::KeysGrad)?;

        // Writing dq directly, not through an f32 buffer, selects the engine that has no atomics.
        let (k, dq) =
            (self.graph.transpose(k_transposed, self.dtype)?, self.heads(Role::QueriesGrad));
        self.graph.matmul([d_product, k], [self.query_length, None, self.key_length], dq)?;
        Ok(())
    }

    fn heads(&self, operand: Role) -> Spec {
        let dims = vector_sizes(&self.problem, operand);
        let strides = self.signature.strides(operand);
        Spec { dims, strides, dtype: self.dtype, binding: Some(operand.into()) }
    }

    fn times(&mut self, value: Tensor, factor: Option<Tensor>) -> Result<Tensor> {
        let Some(factor) = factor else { return Ok(value) };
        self.graph.map(CUDNN_POINTWISE_MUL, &[value, factor])
    }

    /// The scaled scores, with the padding hidden where lengths are given.
    fn scores(&mut self, q: Tensor, k_transposed: Tensor) -> Result<Tensor> {
        let (graph, extents) = (&mut *self.graph, [self.query_length, self.key_length, None]);
        let product = graph.matmul([q, k_transposed], extents, Spec::float(self.square))?;
        let scores = graph.map(CUDNN_POINTWISE_MUL, &[product, self.scale])?;
        let (Some(queries), Some(keys)) = (self.query_length, self.key_length) else {
            return Ok(scores);
        };
        let [row, column] = graph.coordinates(scores, CUDNN_DATA_INT32)?;
        let real_row = graph.test(CUDNN_POINTWISE_CMP_LT, &[row, queries])?;
        let real_column = graph.test(CUDNN_POINTWISE_CMP_LT, &[column, keys])?;
        let real = graph.test(CUDNN_POINTWISE_LOGICAL_AND, &[real_row, real_column])?;
        self.hide_unless(real, scores)
    }

    fn hide_future(&mut self, scores: Tensor) -> Result<Tensor> {
        if !self.problem.causal {
            return Ok(scores);
        }
        // cuDNN skips the hidden tiles only for this way of writing the comparison.
        let coordinates = self.graph.coordinates(scores, CUDNN_DATA_FLOAT)?;
        let past = self.graph.test(CUDNN_POINTWISE_CMP_GE, &coordinates)?;
        self.hide_unless(past, scores)
    }

    fn hide_unless(&mut self, seen: Tensor, scores: Tensor) -> Result<Tensor> {
        let hidden = self.graph.constant(f32::NEG_INFINITY)?;
        self.graph.map(CUDNN_POINTWISE_BINARY_SELECT, &[scores, hidden, seen])
    }

    fn keep_rate(&self) -> f64 {
        1.0 - f64::from(self.problem.dropout())
    }

    /// The mask, and the factor for the weights that it keeps.
    fn dropout(&mut self) -> Result<Option<(Tensor, Tensor)>> {
        if self.problem.dropout_bits == 0 {
            return Ok(None);
        }
        let keep = self.keep_rate();
        // Each use has a key of its own, so the generator's offset is always 0.
        let seed = self.graph.scalar(CUDNN_DATA_INT64, Role::DropoutKey.into())?;
        let offset = self.graph.scalar(CUDNN_DATA_INT64, self.scratch.reserve(2, Some(0)))?;
        let mask = self.graph.bernoulli(keep, [seed, offset], self.square)?;
        Ok(Some((mask, self.graph.constant(keep.recip() as f32)?)))
    }

    /// For each query, the keep rate times the dot product of the output and its gradient.
    fn delta(&mut self, d_output: Tensor) -> Result<Tensor> {
        let output = self.graph.tensor(self.heads(Role::Output))?;
        let products = self.graph.map(CUDNN_POINTWISE_MUL, &[d_output, output])?;
        let sums = self.graph.reduce(CUDNN_REDUCE_TENSOR_ADD, products, self.per_query)?;
        // Without this product, even by 1, cuDNN reports success and never computes delta.
        let keep = self.graph.constant(self.keep_rate() as f32)?;
        let place = self.scratch.reserve(self.per_query.dims.iter().product(), None);
        self.graph.map_into(CUDNN_POINTWISE_MUL, &[sums, keep], self.per_query.bound(place))
    }

    /// Writes `squareᵀ by_query`, summed over the query heads that share a key head.
    fn gradient_by_key(&mut self, square: Tensor, by_query: Tensor, result: Role) -> Result<()> {
        let AttentionProblem { batch, heads, kv_heads, keys, head_size, .. } = self.problem;
        let factors = [self.graph.transpose(square, self.dtype)?, by_query];
        let (extents, result) = ([self.key_length, None, self.query_length], self.heads(result));
        if heads == kv_heads {
            self.graph.matmul(factors, extents, result)?;
        } else {
            let per_head = Spec::dense([batch, heads, keys, head_size], self.dtype);
            let per_head = self.graph.matmul(factors, extents, per_head)?;
            self.graph.reduce(CUDNN_REDUCE_TENSOR_ADD, per_head, result)?;
        }
        Ok(())
    }
}
