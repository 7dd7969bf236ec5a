//! The loops of a product with few rows, which widen the matrix in registers as it streams by.
//!
//! The order of a sum depends on its depth alone, and not on where in a block it lies.

use std::array::from_fn;
use std::marker::PhantomData;

use super::view::View;
use crate::simd::{Element, Loop, Simd, WIDTH};

/// Up to this many rows, packing does not pay.
pub const FEW_ROWS: usize = 16;

/// How many rows, or columns, of the matrix are read side by side, to keep the memory busy. They
/// lie far apart, which makes each a stream of its own to the processor's prefetcher.
const ROWS: usize = 8;
pub const COLUMNS: usize = 4;
/// The rows whose sums with [`COLUMNS`] fit in registers.
const ROWS_OF_SUMS: usize = 3;

/// `sums [m, n] = factors [m, depth] * b [depth, n]`.
pub struct Block<'a, E> {
    factors: &'a [[f32; WIDTH]],
    b: View,
    depth: usize,
    n: usize,
    sums: &'a mut [f32],
    elements: PhantomData<&'a [E]>,
}

pub struct ByColumns<'a, E>(pub Block<'a, E>);
pub struct ByRows<'a, E>(pub Block<'a, E>);

impl<'a, E: Element> Block<'a, E> {
    /// The rows of `factors` and `sums` are filled up to whole vectors, the former with zeros.
    /// [`ByRows`] takes up to [`FEW_ROWS`] of them.
    ///
    /// # Safety
    /// `b` exists, is made of `E`, and stays unchanged during `'a`.
    pub unsafe fn new(
        factors: &'a [f32],
        b: View,
        [depth, n]: [usize; 2],
        sums: &'a mut [f32],
    ) -> Self {
        Block { factors: factors.as_chunks().0, b, depth, n, sums, elements: PhantomData }
    }

    /// # Safety
    /// `b` has this line.
    #[inline(always)]
    unsafe fn line(&self, line: usize) -> &'a [E] {
        let len = if self.b.transposed { self.depth } else { self.n };
        let start = self.b.address.plus(line * self.b.pitch * size_of::<E>());
        // SAFETY: the caller's promise, and that of `new`.
        unsafe { start.slice(len) }
    }

    /// Sets the sums of `M` rows from `first` with these columns.
    #[inline(always)]
    fn dot<S: Simd, const M: usize>(&mut self, simd: S, first: usize, at: [usize; COLUMNS]) {
        let (whole, vectors) = (self.depth / WIDTH, self.depth.div_ceil(WIDTH));
        let rows: [_; M] = from_fn(|row| &self.factors[(first + row) * vectors..][..vectors]);
        // SAFETY: no column is past the last.
        let columns: [_; COLUMNS] = from_fn(|i| unsafe { self.line(at[i].min(self.n - 1)) });
        let mut sums = [[simd.splat(0.0); COLUMNS]; M];
        for index in 0..whole {
            for (i, column) in columns.into_iter().enumerate() {
                // SAFETY: a column has `whole` vectors.
                let vector = unsafe { column.as_chunks().0.get_unchecked(index) };
                let vector = E::load(simd, vector);
                for row in 0..M {
                    // SAFETY: a row has no fewer.
                    let factor = simd.load(unsafe { rows[row].get_unchecked(index) });
                    sums[row][i] = simd.mul_add(factor, vector, sums[row][i]);
                }
            }
        }
        if whole < vectors {
            for (i, column) in columns.into_iter().enumerate() {
                let vector = E::load_part(simd, &column[whole * WIDTH..]);
                for row in 0..M {
                    sums[row][i] = simd.mul_add(simd.load(&rows[row][whole]), vector, sums[row][i]);
                }
            }
        }
        for (row, sums) in sums.into_iter().enumerate() {
            let results = &mut self.sums[(first + row) * self.n.next_multiple_of(WIDTH)..];
            for (column, total) in at.into_iter().zip(simd.totals(sums)) {
                if column < self.n {
                    results[column] = total;
                }
            }
        }
    }

    /// Adds these rows of `b`, times their factors, to each row of sums.
    #[inline(always)]
    fn add_rows<S: Simd, const N: usize>(&mut self, simd: S, at: [usize; N]) {
        assert!(at.iter().all(|&line| line < self.depth));
        // SAFETY: that was checked.
        let lines: [_; N] = from_fn(|i| unsafe { self.line(at[i]) });
        let (whole, vectors) = (self.n / WIDTH, self.n.div_ceil(WIDTH));
        let rows = self.factors.chunks_exact(self.depth.div_ceil(WIDTH));
        let (m, mut factors) = (rows.len(), [[0.0; N]; FEW_ROWS]);
        for (factors, row) in factors.iter_mut().zip(rows) {
            *factors = from_fn(|i| row.as_flattened()[at[i]]);
        }
        let (sums, mut loaded) = (self.sums.as_chunks_mut().0, [simd.splat(0.0); N]);
        for index in 0..whole {
            for i in 0..N {
                // SAFETY: a line has `whole` vectors.
                loaded[i] = E::load(simd, unsafe { lines[i].as_chunks().0.get_unchecked(index) });
            }
            add_weighted(simd, &factors[..m], loaded, &mut sums[index..], vectors);
        }
        if whole < vectors {
            for i in 0..N {
                loaded[i] = E::load_part(simd, &lines[i][whole * WIDTH..]);
            }
            add_weighted(simd, &factors[..m], loaded, &mut sums[whole..], vectors);
        }
    }
}

/// For each row of `factors`, adds its products with `vectors` to one of `sums`, `pitch` apart.
#[inline(always)]
fn add_weighted<S: Simd, const N: usize>(
    simd: S,
    factors: &[[f32; N]],
    vectors: [S::Vector; N],
    sums: &mut [[f32; WIDTH]],
    pitch: usize,
) {
    for (row, factors) in factors.iter().enumerate() {
        let mut part = simd.splat(0.0);
        for i in 0..N {
            part = simd.mul_add(simd.splat(factors[i]), vectors[i], part);
        }
        sums[row * pitch] = simd.to_array(simd.add(simd.load(&sums[row * pitch]), part));
    }
}

impl<E: Element> Loop for ByColumns<'_, E> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let ByColumns(mut block) = self;
        assert!(block.b.transposed);
        let m = block.factors.len() / block.depth.div_ceil(WIDTH);
        // One column from each of `COLUMNS` equal parts. `dot` drops those past the last.
        let gap = block.n.div_ceil(COLUMNS);
        for column in 0..gap {
            let columns = from_fn(|i| column + i * gap);
            for first in (0..m).step_by(ROWS_OF_SUMS) {
                match m - first {
                    1 => block.dot::<S, 1>(simd, first, columns),
                    2 => block.dot::<S, 2>(simd, first, columns),
                    _ => block.dot::<S, ROWS_OF_SUMS>(simd, first, columns),
                }
            }
        }
    }
}

impl<E: Element> Loop for ByRows<'_, E> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let ByRows(mut block) = self;
        assert!(!block.b.transposed);
        block.sums.fill(0.0);
        // One row from each of `ROWS` equal parts, and then the rest one by one.
        let gap = block.depth / ROWS;
        for row in 0..gap {
            block.add_rows::<S, ROWS>(simd, from_fn(|i| row + i * gap));
        }
        for row in gap * ROWS..block.depth {
            block.add_rows(simd, [row]);
        }
    }
}
