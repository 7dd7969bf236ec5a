//! The one form of fused kernel: straight-line SSA over a grid of rows and columns.

use crate::layout::{Axes, Layout};
use crate::narrowing::Fp8;
use crate::ops::{BinaryOp, ReduceOp, UnaryOp};
use crate::place::Place;
use crate::{Class, DType, Literal};

/// An instruction's position in [`Kernel::body`].
pub type Value = usize;

/// A fused kernel. It holds no addresses, so equal kernels compile once.
///
/// The body runs for every `(row, column)`; neither count is 0, and their product may pass 2³².
/// A kernel that reduces nothing has one row. Results must not depend on the number of threads.
///
/// An [`StoreKind::Element`] store may share its memory with loads that have the same access, so
/// no element may be stored until the last load of that same element is done. Nothing else overlaps.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// The number of rows.
    pub rows: usize,
    /// The number of columns.
    pub cols: usize,
    /// How many consecutive rows each partial column sum covers (the last may cover fewer).
    /// It is set exactly when there is a [`StoreKind::ColumnSum`].
    pub rows_per_block: Option<usize>,
    /// The memory that the kernel touches. Each operand is either loaded or stored, not both.
    pub operands: Vec<Operand>,
    /// Each instruction with the class of its result. Every one is used.
    pub body: Vec<(Class, Instr)>,
    /// The results.
    pub stores: Vec<Store>,
}

/// Memory that a kernel reads or writes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    /// The stored type.
    pub dtype: DType,
    /// Where each element lies, from the operand's address.
    pub access: Access,
    /// A power of two, at most 16, that divides the operand's address.
    pub alignment: usize,
}

impl Operand {
    pub(crate) fn at(place: Place, dtype: DType, access: Access) -> Operand {
        // The lowest bit that is set is the largest power of two that divides the offset.
        Operand { dtype, access, alignment: 1 << (place.offset | 16).trailing_zeros() }
    }
}

/// The position `position(rows, row) + position(cols, column)`: see [`crate::layout::position`].
///
/// The sizes of a list multiply to the number of rows or columns, unless the list is empty, as it
/// is whenever the position does not depend on that coordinate. No axis has size 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Access {
    pub rows: Axes,
    pub cols: Axes,
}

impl Access {
    /// `layout` in rows of `cols`, if strides can express that.
    pub(crate) fn of(layout: &Layout, cols: usize) -> Option<Access> {
        let (rows, cols) = layout.split(cols)?;
        let unless_constant =
            |axes: Axes| if axes.iter().all(|axis| axis.stride == 0) { Axes::new() } else { axes };
        Some(Access { rows: unless_constant(rows), cols: unless_constant(cols) })
    }
}

/// One instruction.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Instr {
    Const(Literal),
    /// The integer `offset` plus the position of `access`.
    Index {
        offset: usize,
        access: Access,
    },
    /// The element of this operand, widened to its class.
    Load(usize),
    /// A load from `index * stride` elements further on. The index is an integer known to be in `0..limit`.
    Gather {
        operand: usize,
        index: Value,
        stride: usize,
        limit: usize,
    },
    /// The integer `index` if it lies in `0..limit`. Otherwise 0, and the device keeps an
    /// [`crate::backend::IndexFault`].
    CheckIndex {
        index: Value,
        limit: usize,
    },
    Unary(UnaryOp, Value),
    Binary(BinaryOp, Value, Value),
    /// `(condition, if true, if false)`.
    Select(Value, Value, Value),
    /// A value of any class as this type holds it, in the type's class.
    ///
    /// To a float: to f32 and then to the type, each to nearest even. Float to integer: towards
    /// zero, saturating at the limits of the class, with NaN as 0; then as integer to integer,
    /// which wraps. To a boolean: whether it differs from 0. A boolean is 0 or 1.
    Convert(Value, DType),
    /// [`crate::random::uniform`] of an `I64` key and an integer index.
    Random {
        key: Value,
        index: Value,
    },
    /// The reduction of a value over the columns of its row; the value may be the same in all of them.
    Reduce(ReduceOp, Value),
}

/// A result. Unless it is a code, the value has the class of the operand's type, and is converted to
/// that type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Store {
    pub kind: StoreKind,
    pub operand: usize,
    pub value: Value,
}

/// How often a result is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StoreKind {
    /// For each row and column.
    Element,
    /// For each row. Neither the value nor the access depends on the column.
    Row,
    /// For each block of rows and each column: the f32 sum of the value over the block. The block's
    /// number takes the place of the row in the operand's access.
    ColumnSum,
    /// Raises one of [`Narrowing::PARTS`](crate::plan::Narrowing::PARTS) floats to the largest magnitude of the value in
    /// bf16, with NaN on top. Only a device that takes 8-bit factors meets it.
    Largest,
    /// For each row and column: the code of the float, in a `u8`. Only such a device meets it.
    Codes(Fp8),
}

impl Instr {
    /// The earlier values that this instruction uses.
    pub fn args(&self) -> impl Iterator<Item = Value> {
        let args = match *self {
            Instr::Const(_) | Instr::Index { .. } | Instr::Load(_) => [None; 3],
            Instr::Gather { index: a, .. }
            | Instr::CheckIndex { index: a, .. }
            | Instr::Unary(_, a)
            | Instr::Convert(a, _)
            | Instr::Reduce(_, a) => [Some(a), None, None],
            Instr::Binary(_, a, b) | Instr::Random { key: a, index: b } => [Some(a), Some(b), None],
            Instr::Select(a, b, c) => [Some(a), Some(b), Some(c)],
        };
        args.into_iter().flatten()
    }

    /// This instruction with `rename` applied to each of its [`Instr::args`].
    pub(crate) fn renamed(self, rename: impl Fn(Value) -> Value) -> Instr {
        match self {
            Instr::Const(_) | Instr::Index { .. } | Instr::Load(_) => self,
            Instr::Gather { operand, index, stride, limit } => {
                Instr::Gather { operand, index: rename(index), stride, limit }
            }
            Instr::CheckIndex { index, limit } => Instr::CheckIndex { index: rename(index), limit },
            Instr::Unary(op, a) => Instr::Unary(op, rename(a)),
            Instr::Binary(op, a, b) => Instr::Binary(op, rename(a), rename(b)),
            Instr::Select(a, b, c) => Instr::Select(rename(a), rename(b), rename(c)),
            Instr::Convert(a, dtype) => Instr::Convert(rename(a), dtype),
            Instr::Random { key, index } => {
                Instr::Random { key: rename(key), index: rename(index) }
            }
            Instr::Reduce(op, a) => Instr::Reduce(op, rename(a)),
        }
    }
}

impl Kernel {
    /// The first value that is computed by `instr`.
    pub fn find(&self, instr: &Instr) -> Option<Value> {
        self.body.iter().position(|(_, it)| it == instr)
    }

    /// For each value, whether it can differ between the columns of a row.
    pub fn varies_by_column(&self) -> Vec<bool> {
        let mut varies: Vec<bool> = Vec::with_capacity(self.body.len());
        for (_, instr) in &self.body {
            let through_args = instr.args().any(|arg| varies[arg]);
            varies.push(match instr {
                Instr::Reduce(..) => false,
                Instr::Index { access, .. } => !access.cols.is_empty(),
                Instr::Load(operand) | Instr::Gather { operand, .. } => {
                    through_args || !self.operands[*operand].access.cols.is_empty()
                }
                _ => through_args,
            });
        }
        varies
    }

    /// For each value, how many passes over the row must end before it is known.
    pub fn passes_before(&self) -> Vec<usize> {
        let mut passes: Vec<usize> = Vec::with_capacity(self.body.len());
        for (_, instr) in &self.body {
            let latest = instr.args().map(|arg| passes[arg]).max().unwrap_or(0);
            passes.push(latest + usize::from(matches!(instr, Instr::Reduce(..))));
        }
        passes
    }

    /// The access of each operand and of each [`Instr::Index`]: all that a new grid changes.
    pub fn accesses_mut(&mut self) -> impl Iterator<Item = &mut Access> {
        let of_indices = self.body.iter_mut().filter_map(|(_, instr)| match instr {
            Instr::Index { access, .. } => Some(access),
            _ => None,
        });
        self.operands.iter_mut().map(|operand| &mut operand.access).chain(of_indices)
    }

    /// Drops the instructions that no store needs.
    pub(crate) fn remove_unused(&mut self) {
        let mut is_used = vec![false; self.body.len()];
        self.stores.iter().for_each(|store| is_used[store.value] = true);
        for (value, (_, instr)) in self.body.iter().enumerate().rev() {
            if is_used[value] {
                instr.args().for_each(|arg| is_used[arg] = true);
            }
        }
        let mut renamed = Vec::with_capacity(is_used.len());
        for ((class, instr), is_used) in std::mem::take(&mut self.body).into_iter().zip(is_used) {
            renamed.push(self.body.len());
            if is_used {
                self.body.push((class, instr.renamed(|arg| renamed[arg])));
            }
        }
        self.stores.iter_mut().for_each(|store| store.value = renamed[store.value]);
    }

    /// Whether an [`Instr::Gather`] reads `operand`.
    pub(crate) fn gathers_from(&self, operand: usize) -> bool {
        let gathers =
            |instr: &Instr| matches!(*instr, Instr::Gather { operand: it, .. } if it == operand);
        self.body.iter().any(|(_, instr)| gathers(instr))
    }

    /// Whether the kernel has an [`Instr::Reduce`].
    pub fn reduces_rows(&self) -> bool {
        self.body.iter().any(|(_, instr)| matches!(instr, Instr::Reduce(..)))
    }
}
