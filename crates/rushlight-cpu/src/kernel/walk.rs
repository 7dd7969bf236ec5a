//! The positions that a strided access reaches for a range of consecutive indices.

use std::ops::Range;

use rushlight_ir::layout::{Axis, position};

/// A function from an index to a position, with as few axes as it can have.
pub struct Walk {
    outer: Vec<Axis>,
    middle: Axis,
    inner: Axis,
}

impl Walk {
    /// Joins lists of axes, the outermost first. Each comes with the count of its coordinate, on
    /// which the position does not depend if the list is empty.
    pub fn new(parts: &[(&[Axis], usize)]) -> Walk {
        let mut axes: Vec<Axis> = Vec::new();
        for &(part, size) in parts {
            let repeat = [Axis { size, stride: 0 }];
            let part = if part.is_empty() { &repeat } else { part };
            for &axis in part.iter().filter(|axis| axis.size != 1) {
                match axes.last_mut() {
                    // The outer axis steps just past the end of this one, so the two are one.
                    Some(outer) if outer.stride == axis.stride * axis.size => {
                        *outer = Axis { size: outer.size * axis.size, stride: axis.stride };
                    }
                    _ => axes.push(axis),
                }
            }
        }
        let [inner, middle] = [(); 2].map(|()| axes.pop().unwrap_or(Axis { size: 1, stride: 0 }));
        Walk { outer: axes, middle, inner }
    }

    /// The distance between the positions within a run.
    pub fn stride(&self) -> usize {
        self.inner.stride
    }

    /// The position of `indices`, if theirs are consecutive.
    pub fn consecutive(&self, indices: &Range<usize>) -> Option<usize> {
        let (line, within) = divide(indices.start, self.inner.size);
        let fits = self.inner.stride == 1 && within + indices.len() <= self.inner.size;
        fits.then(|| self.line_start(line).0 + within)
    }

    /// Splits `indices` into runs of evenly spaced positions. `visit` gets the part of the range
    /// that a run covers, counted from the range's start, and the run's first position.
    #[inline(always)]
    pub fn runs(&self, indices: &Range<usize>, mut visit: impl FnMut(Range<usize>, usize)) {
        // An index is `within` a line, which is one repeat of the inner axis. The next line starts
        // one `step` on along the middle axis, so only the end of that axis costs divisions.
        let (mut line, mut within) = divide(indices.start, self.inner.size);
        let (mut start, mut step) = self.line_start(line);
        let mut done = 0;
        while done < indices.len() {
            if step == self.middle.size {
                (start, step) = self.line_start(line);
            }
            let len = (self.inner.size - within).min(indices.len() - done);
            visit(done..done + len, start + within * self.inner.stride);
            (done, within, line) = (done + len, 0, line + 1);
            (start, step) = (start + self.middle.stride, step + 1);
        }
    }

    /// Where this repeat of the inner axis starts, and its coordinate on the middle one.
    fn line_start(&self, line: usize) -> (usize, usize) {
        let (plane, step) = divide(line, self.middle.size);
        (position(&self.outer, plane) + step * self.middle.stride, step)
    }
}

/// The quotient and the remainder, without a division in the usual case of a single axis.
#[inline(always)]
fn divide(index: usize, size: usize) -> (usize, usize) {
    if index < size { (0, index) } else { (index / size, index % size) }
}
