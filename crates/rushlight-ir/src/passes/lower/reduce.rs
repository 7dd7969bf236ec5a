//! Reductions become row reductions or column sums, in two stages where one would not fill a device.

use super::{Lowering, View};
use crate::DType;
use crate::graph::Node;
use crate::layout::{Layout, Shape};
use crate::ops::ReduceOp;
use crate::passes::flow::{Map, Read, Work};

/// Fewer rows than this, if they are long, are cut into pieces.
const FEW_ROWS: usize = 64;
const LONG_ROW: usize = 1 << 16;
/// The best length of a piece: a GPU holds it in registers.
const PIECE: usize = 4096;

/// The fewest rows that are worth a partial sum of their own.
const BLOCK_ROWS: usize = 8;
/// With this many partial sums there is work for any device.
const PARTIAL_SUMS: usize = 1 << 20;

impl Lowering<'_> {
    pub(super) fn reduce(&mut self, op: ReduceOp, node: &Node) -> View {
        let arg = node.args[0];
        let shape = &self.graph.nodes[arg].shape;
        let (kept, reduced): (Vec<usize>, Vec<usize>) =
            (0..shape.len()).partition(|&axis| node.shape[axis] == shape[axis]);
        let count: usize = reduced.iter().map(|&axis| shape[axis]).product();
        let dense = Layout::dense(shape);
        match (count, op) {
            (0, ReduceOp::Sum) => return self.filled(0.0, node),
            (0, ReduceOp::Max) => return self.filled(f64::NEG_INFINITY, node),
            (0, ReduceOp::Min) => return self.filled(f64::INFINITY, node),
            (1, _) => return self.view(arg, &dense),
            _ => {}
        }
        // A sum goes by columns if every reduced dimension comes before all that are kept.
        let first_kept = kept.iter().find(|&&axis| shape[axis] > 1);
        if op == ReduceOp::Sum && node.dtype.is_float() && first_kept > reduced.last() {
            return self.column_sums(self.read(arg), node.numel(), node.dtype);
        }
        let order: Shape = kept.into_iter().chain(reduced).collect();
        let read = self.view(arg, &dense.permuted(&order)).read;
        if node.numel() < FEW_ROWS
            && let Some(piece) = piece_length(count)
        {
            // The pieces' results are not rounded to the node's type.
            let partial = self.row_reduction(op, read, piece, node.dtype.class().full_type());
            return self.row_reduction(op, partial.read, count / piece, node.dtype);
        }
        self.row_reduction(op, read, count, node.dtype)
    }

    fn row_reduction(&mut self, op: ReduceOp, read: Read, cols: usize, dtype: DType) -> View {
        let rows = read.layout.len() / cols;
        let read = self.in_rows_of(cols, read);
        self.value(Work::RowReduce { op, cols }, [read], rows, dtype)
    }

    fn column_sums(&mut self, read: Read, cols: usize, dtype: DType) -> View {
        let rows = read.layout.len() / cols;
        let blocks = self.limits.column_blocks.min(rows / BLOCK_ROWS).min(PARTIAL_SUMS / cols);
        let rows_per_block = rows.div_ceil(blocks.max(1));
        let blocks = rows.div_ceil(rows_per_block);
        let read = self.in_rows_of(cols, read);
        let work = Work::ColumnSum { cols, rows_per_block };
        let mut sums = self.value(work, [read], blocks * cols, DType::F32);
        if blocks > 1 {
            let work = Work::ColumnSum { cols, rows_per_block: blocks };
            sums = self.value(work, [sums.read], cols, DType::F32);
        }
        if dtype == DType::F32 {
            sums
        } else {
            self.value(Work::Map(Map::Cast), [sums.read], cols, dtype)
        }
    }

    fn in_rows_of(&mut self, cols: usize, read: Read) -> Read {
        if read.layout.split(cols).is_some() { read } else { self.copy(read) }
    }
}

/// The divisor of a long row's length that is nearest to [`PIECE`] by ratio.
fn piece_length(cols: usize) -> Option<usize> {
    if cols <= LONG_ROW {
        return None;
    }
    let small = (2..=cols.isqrt()).filter(|divisor| cols.is_multiple_of(*divisor));
    let divisors = small.flat_map(|divisor| [divisor, cols / divisor]);
    divisors.min_by_key(|&piece| piece.max(PIECE) * 64 / piece.min(PIECE))
}
