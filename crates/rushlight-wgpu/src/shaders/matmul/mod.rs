//! Matrix products: the choice of a tile, and of how many slices the depth is cut into.

mod cooperative;
mod few_rows;
mod plain;

use rushlight_ir::DType;
use rushlight_ir::layout::{Axis, reach};
use rushlight_ir::plan::{Matmul, Matrix, Place};

use self::cooperative::CooperativeTile;
pub(super) use self::few_rows::of_packed;
use self::plain::PlainTile;
use super::job::{Args, Job, Operand, WORK_OF_ACCESS, axis};
use super::template::Template;
use crate::capabilities::{Capabilities, THREADS};

/// Below this many multiply-adds, or elements of a result, a tile would be mostly empty.
const FEW_PRODUCTS: u64 = 1 << 15;
const FEW_ELEMENTS: usize = 64;
/// The longest sum that one thread takes on without a tile.
const LONGEST_PLAIN_SUM: usize = 256;
/// A longer slice would hold up its workgroup for too long.
const LONGEST_SLICE: usize = 1 << 15;
/// What divides the depth of every slice.
const DEPTH_UNIT: usize = 16;

/// A way for a workgroup to compute one tile of a product, over one slice of its depth.
trait Tile {
    fn name(&self) -> &'static str;

    /// Its rows and columns.
    fn size(&self) -> [usize; 2];

    /// The slices that it wants, where the product has this many tiles.
    fn slices(&self, product: &Matmul, tiles: usize, device: &Capabilities) -> usize;

    /// The elements of a factor that a thread fetches at once.
    fn unit(&self) -> usize;

    /// Its shader, which ends by calling [`finishing`].
    fn code(&self, product: &Matmul) -> String;

    /// [`Job::work`] for each element of the tile, and [`Job::rounds`].
    fn cost(&self, depth: usize) -> (u64, usize);
}

/// The tile, unless the product is too small for one, and the depth of a slice.
fn choose(product: &Matmul, device: &Capabilities) -> Option<(Box<dyn Tile>, usize)> {
    let Matmul { batch, m, n, k, .. } = *product;
    let products = [m, n, k].iter().fold(batch as u64, |all, &s| all.saturating_mul(s as u64));
    if k <= LONGEST_PLAIN_SUM && (products <= FEW_PRODUCTS || m * n <= FEW_ELEMENTS) {
        return None;
    }
    let tile: Box<dyn Tile> = match CooperativeTile::choose(product, device) {
        Some(tile) => Box::new(tile),
        None => Box::new(PlainTile::choose(product, device)),
    };
    let [rows, cols] = tile.size();
    let wanted = tile.slices(product, batch * m.div_ceil(rows) * n.div_ceil(cols), device);
    let depth = k.div_ceil(wanted.max(k.div_ceil(LONGEST_SLICE)));
    Some((tile, depth.next_multiple_of(DEPTH_UNIT)))
}

/// The names of the factors whose neighbours in memory are neighbouring terms of a sum.
fn along_depth(product: &Matmul) -> impl Iterator<Item = &'static str> {
    let factors = [("a", !product.a.transposed), ("b", product.b.transposed)];
    factors.into_iter().filter(|(_, is_along)| *is_along).map(|(name, _)| name)
}

pub(super) fn workspace_bytes(product: &Matmul, device: &Capabilities) -> usize {
    let Matmul { batch, m, n, k, .. } = *product;
    if few_rows::suits(product) {
        return 0;
    }
    match choose(product, device).map(|(_, depth)| k.div_ceil(depth)) {
        None | Some(1) => 0,
        Some(slices) => batch * slices * m * n.next_multiple_of(4) * size_of::<f32>(),
    }
}

pub(super) fn jobs(
    product: &Matmul,
    workspace: impl Fn() -> Place,
    device: &Capabilities,
) -> Vec<Job> {
    let Some((tile, depth)) = choose(product, device) else {
        return vec![by_elements(product, None)];
    };
    if few_rows::suits(product) {
        return vec![few_rows::of_floats(product, device)];
    }
    if depth >= product.k {
        return vec![by_tiles(product, &*tile, depth)];
    }
    let pitch = product.n.next_multiple_of(4);
    let sums =
        Matrix { place: workspace(), transposed: false, pitch, batch_stride: product.m * pitch };
    let sliced =
        Matmul { bias: None, addend: None, output: sums, output_dtype: DType::F32, ..*product };
    vec![
        by_tiles(&sliced, &*tile, depth),
        by_elements(product, Some((sums, product.k.div_ceil(depth)))),
    ]
}

/// From one row to the next, and from one column to the next.
fn strides(matrix: Matrix) -> [usize; 2] {
    if matrix.transposed { [1, matrix.pitch] } else { [matrix.pitch, 1] }
}

/// The bias as a matrix of equal rows, the addend and the output.
fn results(product: &Matmul) -> impl Iterator<Item = (&'static str, Matrix)> {
    let bias =
        product.bias.map(|place| Matrix { place, transposed: false, pitch: 0, batch_stride: 0 });
    let all = [("bias", bias), ("addend", product.addend), ("output", Some(product.output))];
    all.into_iter().filter_map(|(name, matrix)| Some((name, matrix?)))
}

fn operand(name: &str, matrix: Matrix, dtype: DType, args: &mut Args) -> Operand {
    args.sizes_of(name, [("pitch", matrix.pitch), ("batch_stride", matrix.batch_stride)]);
    let operand = Operand::new(name, matrix.place, dtype);
    if name == "output" { operand.written() } else { operand }
}

fn template(product: &Matmul) -> Template {
    Template::default().set("BIAS", product.bias.is_some()).set("ADDEND", product.addend.is_some())
}

/// The function that stores a quad of sums, with their bias and addend.
fn finishing(product: &Matmul) -> String {
    template(product).expand(include_str!("../wgsl/matmul_finish.wgsl"))
}

/// The operands of [`finishing`], where a workgroup has `rows` by `cols` sums of one slice.
fn tiled_results(
    product: &Matmul,
    [rows, cols]: [usize; 2],
    slices: usize,
    args: &mut Args,
) -> Vec<Operand> {
    let Matmul { batch, m, n, .. } = *product;
    let tiled = |(name, matrix): (&str, Matrix)| {
        operand(name, matrix, product.output_dtype, args)
            .in_quads(&[matrix.pitch, matrix.batch_stride])
            .in_lines_of(n)
            .walking(0, cols, &[axis(n, 1)])
            .walking(1, rows, &[axis(m, matrix.pitch)])
            .walking(2, 1, &[axis(batch * slices, matrix.batch_stride)])
    };
    results(product).map(tiled).collect()
}

fn by_tiles(product: &Matmul, tile: &dyn Tile, depth: usize) -> Job {
    let Matmul { batch, m, n, k, a, b, .. } = *product;
    let ([rows, cols], slices) = (tile.size(), k.div_ceil(depth));
    let mut args = Args::default();
    args.sizes([("lines_a", m), ("lines_b", n), ("k", k), ("slices", slices)]);
    args.sizes([("slice_depth", depth)]);

    let mut factor = |name, matrix: Matrix, dimension, per_group, lines: Axis, step: usize| {
        let entries = axis(batch, matrix.batch_stride);
        let mut factor = operand(name, matrix, product.input_dtype, &mut args)
            .in_units_of(tile.unit(), &[matrix.pitch, matrix.batch_stride])
            .walking(dimension, per_group, &[lines])
            .walking(2, 1, &[entries, axis(slices, depth * step)])
            .spanning(&[axis(depth, step)]);
        // The last slice may be shorter than the others.
        factor.len = reach(&[entries, lines, axis(k, step)]) + 1;
        factor
    };
    let mut operands = vec![
        factor("a", a, 1, rows, axis(m, strides(a)[0]), strides(a)[1]),
        factor("b", b, 0, cols, axis(n, strides(b)[1]), strides(b)[0]),
    ];
    operands.extend(tiled_results(product, [rows, cols], slices, &mut args));

    let (work, rounds) = tile.cost(depth);
    Job {
        name: tile.name().into(),
        code: finishing(product) + &tile.code(product),
        args,
        operands,
        checks_indices: false,
        groups: [n.div_ceil(cols), m.div_ceil(rows), batch * slices],
        work: (rows * cols) as u64 * (work + WORK_OF_ACCESS),
        rounds,
    }
}

/// With `sliced`, the sums of the slices and their number stand in for the factors.
fn by_elements(product: &Matmul, sliced: Option<(Matrix, usize)>) -> Job {
    let Matmul { batch, m, n, k, a, b, .. } = *product;
    let terms = sliced.map_or(k, |(_, slices)| slices);
    let mut args = Args::default();
    args.sizes([("elements", batch * m * n), ("m", m), ("n", n), ("terms", terms)]);
    let walking = |operand: Operand, [entry, row, column]: [usize; 3]| {
        operand.walking(0, THREADS, &[axis(batch, entry), axis(m, row), axis(n, column)])
    };
    let mut operands = Vec::new();
    if let Some((sums, _)) = sliced {
        let slices = operand("slices", sums, DType::F32, &mut args);
        let slices = walking(slices, [terms * sums.batch_stride, sums.pitch, 1]);
        operands.push(slices.spanning(&[axis(terms, sums.batch_stride)]));
    } else {
        for (name, matrix) in [("a", a), ("b", b)] {
            let [row, column] = strides(matrix);
            args.sizes_of(name, [("row_stride", row), ("column_stride", column)]);
            let (row, column, term) = if name == "a" { (row, 0, column) } else { (0, column, row) };
            let factor = operand(name, matrix, product.input_dtype, &mut args);
            let factor = walking(factor, [matrix.batch_stride, row, column]);
            operands.push(factor.spanning(&[axis(k, term)]));
        }
    }
    for (name, matrix) in results(product) {
        let result = operand(name, matrix, product.output_dtype, &mut args);
        operands.push(walking(result, [matrix.batch_stride, matrix.pitch, 1]));
    }
    let mut template = template(product).set("THREADS", THREADS).set("SLICED", sliced.is_some());
    Job {
        name: if sliced.is_some() { "the sum of a matmul's slices" } else { "a small matmul" }
            .into(),
        code: template.expand(include_str!("../wgsl/matmul_elements.wgsl")),
        args,
        operands,
        checks_indices: false,
        groups: [(batch * m * n).div_ceil(THREADS), 1, 1],
        work: (THREADS * (terms + 1)) as u64 * WORK_OF_ACCESS,
        rounds: terms,
    }
}
