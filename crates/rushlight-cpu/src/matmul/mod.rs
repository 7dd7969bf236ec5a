//! Matrix multiplication: the result is cut into tiles, and one thread computes the whole of each.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod grouped;
mod micro;
mod pack;
mod packed;
mod product;
mod streaming;
mod vector;
mod view;

use rushlight_ir::plan::{Matmul, Matrix};
use rushlight_ir::{DType, Result};

use crate::launch::{Launch, Run};
use crate::workers::{Job, LINE, Workers, carve, carved};
pub use grouped::{prepare_grouped, prepare_outer};
use micro::MicroKernels;
pub use packed::prepare_packed;
pub use product::{Product, scratch_floats};
pub use view::View;

/// The largest tile. It bounds the scratch, and is large enough that packing costs little.
const MOST_ROWS: usize = 1024;
const MOST_COLS: usize = 3072;

/// The multiply-adds that a core does in a cycle.
pub const PRODUCTS_PER_CYCLE: usize = 16;

/// How many multiply-adds take as long as fetching and packing one element.
const PACKING_COST: usize = 16;

struct Tiled {
    action: Matmul,
    rows: usize,
    cols: usize,
}

pub fn prepare(action: Matmul, workers: &Workers) -> Result<Launch> {
    let Matmul { batch, m, n, k, .. } = action;
    let cycles = cost(m, n).saturating_mul(k).saturating_mul(batch) / PRODUCTS_PER_CYCLE;
    let (rows, cols) =
        best_tile(&action, MicroKernels::of(workers.isa), workers.threads_for(cycles));
    let job = Job { tasks: batch * m.div_ceil(rows) * n.div_ceil(cols), cycles };
    let tiled = Tiled { action, rows, cols };
    workers
        .reserve(job, carved(tiled.scratch_parts()) + scratch_floats(workers.isa, rows, cols, k))?;
    Ok(Launch::of_tasks(job, move |run, task, scratch| tiled.run(run, task, scratch)))
}

/// The work for each `k`, in multiply-adds.
fn cost(rows: usize, cols: usize) -> usize {
    rows.saturating_mul(cols).saturating_add(PACKING_COST * (rows + cols))
}

/// The size of tile with which the busiest thread ends first.
fn best_tile(action: &Matmul, micro: MicroKernels, threads: usize) -> (usize, usize) {
    let sizes = |total: usize, most: usize, unit: usize| {
        let counts = total.div_ceil(most)..total.div_ceil(most) + threads;
        let mut sizes: Vec<usize> =
            counts.map(|count| total.div_ceil(count).next_multiple_of(unit).min(total)).collect();
        sizes.dedup();
        sizes
    };
    let heights = sizes(action.m, MOST_ROWS, micro.rows);
    let widths = sizes(action.n, MOST_COLS, micro.cols.max(LINE));
    let tiles = heights.iter().flat_map(|&rows| widths.iter().map(move |&cols| (rows, cols)));
    let time = |&(rows, cols): &(usize, usize)| {
        let tasks = action.batch * action.m.div_ceil(rows) * action.n.div_ceil(cols);
        tasks.div_ceil(threads).saturating_mul(cost(rows, cols))
    };
    tiles.min_by_key(time).expect("there is at least one thread")
}

impl Tiled {
    /// The floats for the bias, and for a tile that is rounded only when it is complete.
    fn scratch_parts(&self) -> [usize; 2] {
        [self.cols, if self.action.output_dtype == DType::F32 { 0 } else { self.rows * self.cols }]
    }

    fn run(&self, run: &Run<'_>, task: usize, scratch: &mut [f32]) {
        let (action, isa) = (&self.action, run.workers.isa);
        // Tasks are numbered over `[batch, tiles down, tiles across]`.
        let (down, across) = (action.m.div_ceil(self.rows), action.n.div_ceil(self.cols));
        let (row, col) = (task / across % down * self.rows, task % across * self.cols);
        let (m, n) = (self.rows.min(action.m - row), self.cols.min(action.n - col));
        let view = |matrix: Matrix, dtype: DType| {
            let offset = task / (down * across) * matrix.batch_stride * dtype.size();
            let address = run.address(matrix.place).plus(offset);
            View { address, dtype, transposed: matrix.transposed, pitch: matrix.pitch }
        };
        let like_output = |matrix| view(matrix, action.output_dtype).at(row, col);
        let output = like_output(action.output);
        let addend = action.addend.map(like_output);
        // With a pitch of 0, every row of this matrix is the bias.
        let bias =
            action.bias.map(|place| Matrix { place, transposed: false, pitch: 0, batch_stride: 0 });

        let ([bias_buffer, wide], scratch) = carve(scratch, self.scratch_parts());
        let c = if output.dtype == DType::F32 { output } else { View::of(wide, n) };
        let a = view(action.a, action.input_dtype).at(row, 0);
        let b = view(action.b, action.input_dtype).at(0, col);
        let product =
            Product { m, n, k: action.k, a, b, c, add: addend.is_some() || bias.is_some() };
        // SAFETY: the plan's promise, and no other task has this tile of the output and the addend.
        unsafe {
            let bias = bias.map(|bias| like_output(bias).read(isa, 0, &mut bias_buffer[..n]));
            for line in 0..m {
                let sums: &mut [f32] = c.line_start(line).slice_mut(n);
                if let Some(addend) = addend
                    && addend.address != c.address
                {
                    addend.read_into(isa, line, sums);
                }
                match (bias, addend) {
                    (Some(bias), None) => sums.copy_from_slice(bias),
                    (Some(bias), Some(_)) => {
                        sums.iter_mut().zip(bias).for_each(|(sum, b)| *sum += b)
                    }
                    (None, _) => {}
                }
            }
            // The whole matmul picks the way, since the height of a tile depends on the threads.
            if action.m <= streaming::FEW_ROWS {
                product.run(isa, scratch)
            } else {
                product.run_blocked(isa, scratch)
            }
            if c != output {
                output.write(isa, &wide[..m * n], n);
            }
        }
    }
}
