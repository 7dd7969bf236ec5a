//! A shader and the grid that it runs over, before the device's limits cut it into dispatches.

use std::ops::Range;

use rushlight_ir::DType;
use rushlight_ir::layout::{Axis, reach};
use rushlight_ir::plan::Place;

/// Some of a job's workgroups.
pub(super) type Grid = [Range<usize>; 3];

pub(super) struct Job {
    /// What it does, for errors and the profile.
    pub name: String,
    /// WGSL that finds its workgroup with `first_group()`, its arguments in `args`, and its
    /// operands through the functions of `operand.wgsl`.
    pub code: String,
    pub args: Args,
    pub operands: Vec<Operand>,
    /// Whether the code calls the function of `fault.wgsl`.
    pub checks_indices: bool,
    pub groups: [usize; 3],
    /// Roughly how many floating-point operations take as long as one workgroup.
    pub work: u64,
    /// The most rounds that one thread makes in all of its loops together.
    pub rounds: usize,
}

/// The work that loading or storing one element counts as.
pub(super) const WORK_OF_ACCESS: u64 = 64;

/// The fields of a shader's uniform buffer, each a `u32`.
#[derive(Clone, Default)]
pub(super) struct Args(pub Vec<(String, Arg)>);

#[derive(Clone, Copy, Debug)]
pub(crate) enum Arg {
    /// A count, size or stride.
    Size(usize),
    Bits(u32),
    /// The word at this byte offset in the run's scalar slots.
    Scalar(usize),
}

impl Args {
    /// Adds a field and returns the expression that reads it.
    pub fn add(&mut self, name: impl Into<String>, arg: Arg) -> String {
        let name = name.into();
        let expression = format!("args.{name}");
        self.0.push((name, arg));
        expression
    }

    pub fn sizes<const N: usize>(&mut self, sizes: [(&str, usize); N]) {
        self.0.extend(sizes.map(|(name, size)| (name.into(), Arg::Size(size))));
    }

    /// Adds a field named `{size}_{operand}` for each size.
    pub fn sizes_of<const N: usize>(&mut self, operand: &str, sizes: [(&str, usize); N]) {
        self.0.extend(sizes.map(|(name, size)| (format!("{name}_{operand}"), Arg::Size(size))));
    }
}

/// Memory that a shader touches, and which part of it each workgroup reaches.
#[derive(Clone)]
pub(super) struct Operand {
    pub name: String,
    pub place: Place,
    pub dtype: DType,
    pub is_written: bool,
    /// The elements that a thread moves at once. If several, they fill whole words, and their
    /// position and address are multiples of that many.
    pub unit: usize,
    /// Whether a line may end within a unit.
    pub is_ragged: bool,
    /// The number of positions up to the last that is reached.
    pub len: usize,
    /// How far every workgroup may go from the position that `walks` give it.
    spread: usize,
    walks: Vec<Walk>,
}

/// Each workgroup along a dimension of the grid takes `per_group` more indices into `axes`.
#[derive(Clone)]
struct Walk {
    dimension: usize,
    per_group: usize,
    axes: Vec<Axis>,
}

pub(super) fn axis(size: usize, stride: usize) -> Axis {
    Axis { size, stride }
}

/// Whether `unit` elements divide an address and all of `sizes`.
pub(super) fn is_aligned(place: Place, dtype: DType, unit: usize, sizes: &[usize]) -> bool {
    place.offset.is_multiple_of(unit * dtype.size())
        && sizes.iter().all(|size| size.is_multiple_of(unit))
}

impl Operand {
    /// One element that is read.
    pub fn new(name: impl Into<String>, place: Place, dtype: DType) -> Operand {
        Operand {
            name: name.into(),
            place,
            dtype,
            is_written: false,
            unit: 1,
            is_ragged: false,
            len: 1,
            spread: 0,
            walks: Vec::new(),
        }
    }

    /// `len` elements in a row, any of which every workgroup may read.
    pub fn dense(name: &str, place: Place, dtype: DType, len: usize) -> Operand {
        Operand::new(name, place, dtype).spanning(&[axis(len, 1)])
    }

    pub fn written(self) -> Operand {
        Operand { is_written: true, ..self }
    }

    /// Moves four floats at once if the address and all of `sizes` allow it.
    pub fn in_quads(self, sizes: &[usize]) -> Operand {
        self.in_units_of(4, sizes)
    }

    /// Moves `unit` elements at once if the address and all of `sizes` allow it.
    pub fn in_units_of(self, unit: usize, sizes: &[usize]) -> Operand {
        let is_aligned = is_aligned(self.place, self.dtype, unit, sizes);
        Operand { unit: if is_aligned { unit } else { self.unit }, ..self }
    }

    /// Its lines have `length` elements.
    pub fn in_lines_of(self, length: usize) -> Operand {
        Operand { is_ragged: !length.is_multiple_of(self.unit), ..self }
    }

    /// Every workgroup goes over all of `axes`.
    pub fn spanning(self, axes: &[Axis]) -> Operand {
        Operand { len: self.len + reach(axes), spread: self.spread + reach(axes), ..self }
    }

    /// The workgroups along `dimension` go over `axes`, `per_group` indices each.
    pub fn walking(mut self, dimension: usize, per_group: usize, axes: &[Axis]) -> Operand {
        self.len += reach(axes);
        self.walks.push(Walk { dimension, per_group, axes: axes.to_vec() });
        self
    }

    /// The offsets in its region of the bytes that `grid` may touch.
    pub fn bytes(&self, grid: &Grid) -> Range<usize> {
        let (mut low, mut high) = (0, self.spread);
        for Walk { dimension, per_group, axes } in &self.walks {
            let last = axes.iter().map(|axis| axis.size).product::<usize>() - 1;
            let Range { start, end } = grid[*dimension];
            let indices = [start * per_group, end * per_group - 1].map(|index| index.min(last));
            let (least, greatest) = bounds(axes, indices);
            (low, high) = (low + least, high + greatest);
        }
        let offset = |position: usize| self.place.offset + position * self.dtype.size();
        offset(low)..offset(self.len.min(high + 1))
    }
}

/// Bounds on the positions of the indices from `first` to `last`.
fn bounds(axes: &[Axis], [first, last]: [usize; 2]) -> (usize, usize) {
    let Some((outer, inner)) = axes.split_first() else { return (0, 0) };
    let unit: usize = inner.iter().map(|axis| axis.size).product();
    let (least, greatest) = if first / unit == last / unit {
        bounds(inner, [first % unit, last % unit])
    } else {
        (0, reach(inner))
    };
    (first / unit * outer.stride + least, last / unit * outer.stride + greatest)
}
