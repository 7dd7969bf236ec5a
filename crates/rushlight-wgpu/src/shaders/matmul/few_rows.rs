//! Products of a few rows and a weight of floats or of four bits, which are bound by reading it.

use rushlight_ir::library::{Call, PackedProduct, Role};
use rushlight_ir::plan::{Matmul, Matrix};

use super::{finishing, operand, tiled_results};
use crate::capabilities::Capabilities;
use crate::shaders::four_bits;
use crate::shaders::job::{Args, Job, Operand, WORK_OF_ACCESS, axis};
use crate::shaders::template::Template;

const THREADS: usize = 64;
/// The sums of so many rows fill the workgroup memory that WebGPU promises.
const MOST_ROWS: usize = 16;
/// A longer sum is better cut into slices.
const LONGEST_SUM: usize = 1 << 15;
/// The pieces in a block of the depth. See `few_rows.wgsl`.
const PIECES_IN_BLOCK: usize = 8;
/// A smaller team would read too little of a line at once.
const FEWEST_LANES: usize = 16;

pub(super) fn suits(product: &Matmul) -> bool {
    let Matmul { m, k, a, b, .. } = *product;
    m <= MOST_ROWS && k <= LONGEST_SUM && !a.transposed && b.transposed
}

pub(super) fn of_floats(product: &Matmul, device: &Capabilities) -> Job {
    let Matmul { batch, n, k, b, .. } = *product;
    let (teams, mut args) = (Teams::of(product, device), Args::default());
    let weight = operand("b", b, product.input_dtype, &mut args)
        .in_quads(&[b.pitch, b.batch_stride, k])
        .walking(0, teams.lines(), &[axis(n, b.pitch)])
        .walking(2, 1, &[axis(batch, b.batch_stride)])
        .spanning(&[axis(k, 1)]);
    let fetch = Template::default().expand(include_str!("../wgsl/few_rows_floats.wgsl"));
    teams.job("a matmul of few rows", fetch, args, vec![weight])
}

pub(in crate::shaders) fn of_packed(op: &PackedProduct, call: &Call, device: &Capabilities) -> Job {
    let product = as_matmul(op, call);
    let (teams, mut args) = (Teams::of(&product, device), Args::default());
    let (decoding, weight) = four_bits::reading(
        (op.four_bits(), op.dtype),
        call,
        [op.outputs, op.inputs],
        [0, teams.lines()],
        &mut args,
    );
    let fetch =
        decoding + &Template::default().expand(include_str!("../wgsl/few_rows_packed.wgsl"));
    teams.job("a product in four bits", fetch, args, weight)
}

/// The product that `op` would be if its weight were floats.
fn as_matmul(op: &PackedProduct, call: &Call) -> Matmul {
    let matrix = |role, transposed, pitch| Matrix {
        place: call.place(role),
        transposed,
        pitch,
        batch_stride: 0,
    };
    Matmul {
        batch: 1,
        m: op.rows,
        n: op.outputs,
        k: op.inputs,
        input_dtype: op.dtype,
        output_dtype: op.dtype,
        a: matrix(Role::Input, false, op.inputs),
        b: matrix(Role::Weight, true, op.inputs),
        bias: None,
        addend: None,
        output: matrix(Role::Output, false, op.outputs),
        fp8: None,
        scales: None,
    }
}

/// How a product is dealt out to teams of threads.
struct Teams<'a> {
    product: &'a Matmul,
    /// The rows of a workgroup, in few sizes since each is a shader of its own.
    rows: usize,
    /// The pieces in a line of the weight, and the threads that share them.
    pieces: usize,
    lanes: usize,
}

impl Teams<'_> {
    fn of<'a>(product: &'a Matmul, device: &Capabilities) -> Teams<'a> {
        let Matmul { batch, m, n, k, .. } = *product;
        let rows = if m <= 2 { m } else { m.next_multiple_of(4).min(MOST_ROWS) };
        let pieces = k.div_ceil(PackedProduct::BLOCK) * PIECES_IN_BLOCK;
        let to_occupy = device.busy_threads / (batch * n.div_ceil(4));
        let lanes = 1 << to_occupy.clamp(FEWEST_LANES, THREADS).min(pieces).ilog2();
        Teams { product, rows, pieces, lanes }
    }

    /// The lines of the weight that a workgroup takes.
    fn lines(&self) -> usize {
        4 * THREADS / self.lanes
    }

    /// `fetch` defines `fetch_piece`, which reads `operands` with the help of `args`.
    fn job(&self, name: &str, fetch: String, mut args: Args, mut operands: Vec<Operand>) -> Job {
        let Teams { product, rows, pieces, lanes } = *self;
        let Matmul { batch, m, n, k, a, .. } = *product;
        args.sizes([("lines_a", m), ("lines_b", n), ("k", k), ("pieces", pieces)]);
        let input = operand("a", a, product.input_dtype, &mut args)
            .in_quads(&[a.pitch, a.batch_stride, k])
            .walking(1, rows, &[axis(m, a.pitch)])
            .walking(2, 1, &[axis(batch, a.batch_stride)])
            .spanning(&[axis(k, 1)]);
        operands.push(input);
        operands.extend(tiled_results(product, [rows, self.lines()], 1, &mut args));
        let main = Template::default()
            .set("THREADS", THREADS)
            .set("ROWS", rows)
            .set("LANES", lanes)
            .expand(include_str!("../wgsl/few_rows.wgsl"));
        Job {
            name: name.into(),
            code: fetch + &finishing(product) + &main,
            args,
            operands,
            checks_indices: false,
            groups: [n.div_ceil(self.lines()), m.div_ceil(rows), batch],
            work: (self.lines() * k) as u64 * (2 * rows as u64 + WORK_OF_ACCESS / 4),
            rounds: pieces.div_ceil(lanes) + (rows.div_ceil(lanes) + 1) * (lanes + 2),
        }
    }
}
