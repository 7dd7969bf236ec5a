//! Interprets operations on one tile.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use rushlight_ir::backend::IndexFault;
use rushlight_ir::{DType, Literal};

use super::code::{Code, Formula, Level, Op, Reg};
use super::lanes::{self, Pair, by_size, spread};
use super::transfer::{Elements, fetch, gather, store};
use super::walk::Walk;
use crate::cast::cast;
use crate::isa::Isa;
use crate::memory::Address;
use crate::workers::{carve, carved};

/// An index out of range, after the element where it was found, so that the first one is the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fault {
    element: usize,
    index: i64,
    limit: usize,
}

impl From<Fault> for IndexFault {
    fn from(fault: Fault) -> IndexFault {
        IndexFault { index: fault.index, limit: fault.limit }
    }
}

/// The state of one task.
pub struct Machine<'a> {
    code: &'a Code,
    isa: Isa,
    operands: &'a [Address],
    registers: Address,
    /// Where each register's values are: in its own memory, or borrowed from an operand.
    values: Vec<Address>,
    /// The indices that the current tile covers at each level.
    spans: [Range<usize>; 3],
    /// The running column sums, and where the current tile starts in those of each.
    sums: &'a mut [f64],
    sums_offset: usize,
    pub fault: Option<Fault>,
}

/// The floats that the registers and the column sums take.
fn scratch_parts(code: &Code) -> [usize; 2] {
    // Each running sum is an f64, and so takes two floats.
    [code.register_bytes / size_of::<f32>(), 2 * code.column_sums.len() * code.grid.accumulators()]
}

pub fn scratch_floats(code: &Code) -> usize {
    carved(scratch_parts(code))
}

impl<'a> Machine<'a> {
    /// # Safety
    /// `operands` keep the plan's promise for the kernel of `code`, and while the machine lives no
    /// other one is moved to the same tiles.
    pub unsafe fn new(
        code: &'a Code,
        isa: Isa,
        operands: &'a [Address],
        scratch: &'a mut [f32],
    ) -> Self {
        let ([registers, sums], _) = carve(scratch, scratch_parts(code));
        sums.fill(0.0);
        let registers = Address(registers.as_mut_ptr().cast());
        let mut machine = Machine {
            code,
            isa,
            operands,
            registers,
            values: code.registers.iter().map(|register| registers.plus(register.offset)).collect(),
            spans: [0..1, 0..0, 0..0],
            sums: cast_slice_mut(sums),
            sums_offset: 0,
            fault: None,
        };
        machine.run(&code.kernel_ops);
        machine
    }

    pub fn move_to_rows(&mut self, rows: Range<usize>) {
        self.spans[Level::Row as usize] = rows;
    }

    pub fn move_to_cols(&mut self, cols: Range<usize>, first_col_of_task: usize) {
        let rows = self.span(Level::Row);
        // A tile is whole rows or a part of one, so its elements have consecutive indices.
        let start = rows.start * self.code.grid.cols + cols.start;
        self.spans[Level::Element as usize] = start..start + rows.len() * cols.len();
        self.sums_offset = cols.start - first_col_of_task;
    }

    /// The first value of a register.
    pub fn get<T: Pod>(&self, register: Reg) -> T {
        cast_slice(self.read(register).1)[0]
    }

    pub fn put<T: Pod>(&mut self, register: Reg, value: T) {
        // SAFETY: the exclusive borrow ends all other uses of registers.
        cast_slice_mut(unsafe { self.write(register) })[0] = value;
    }

    pub fn run(&mut self, ops: &[Op]) {
        for op in ops {
            match *op {
                Op::Set(result, ref formula) => self.set(result, formula),
                Op::Store { operand, ref walk, value } => {
                    let (dtype, from) = self.read(value);
                    let to = self.elements(operand, walk, value);
                    // SAFETY: the tile is this machine's alone, and a stored register never borrows.
                    unsafe { by_size!(dtype, store(from, to)) };
                }
                Op::Accumulate { sum, value } => {
                    let len = self.span(Level::Element).len();
                    // SAFETY: as in `read`. The sums lie apart from registers and operands.
                    let terms = unsafe { self.values[value].slice(len) };
                    let start = sum * self.code.grid.accumulators() + self.sums_offset;
                    lanes::accumulate(self.isa, terms, &mut self.sums[start..][..len]);
                }
            }
        }
    }

    /// Writes the column sums of a task that has run all its tiles.
    pub fn store_column_sums(&mut self, block: usize, cols: Range<usize>) {
        const CHUNK: usize = 256;
        let grid = &self.code.grid;
        let all_sums = self.sums.chunks_exact_mut(grid.accumulators());
        for (target, sums) in self.code.column_sums.iter().zip(all_sums) {
            // Each row of a tile has had sums of its own, which now join those of the first.
            let (totals, other_rows) = sums.split_at_mut(grid.task_cols);
            for row in other_rows.chunks_exact(grid.task_cols) {
                totals.iter_mut().zip(row).for_each(|(total, sum)| *total += sum);
            }
            // The results are indexed as `[blocks, cols]`.
            let starts = (block * grid.cols + cols.start..).step_by(CHUNK);
            for (totals, start) in totals[..cols.len()].chunks(CHUNK).zip(starts) {
                let [mut singles, mut stored] = [[0f32; CHUNK]; 2];
                singles.iter_mut().zip(totals).for_each(|(single, &total)| *single = total as f32);
                let stored = &mut cast_slice_mut(&mut stored)[..totals.len() * target.dtype.size()];
                cast(
                    self.isa,
                    (DType::F32, cast_slice(&singles[..totals.len()])),
                    (target.dtype, stored),
                );
                let (address, indices) =
                    (self.operands[target.operand], start..start + totals.len());
                let to = Elements { address, walk: &target.walk, indices };
                // SAFETY: no other task has these columns of this block.
                unsafe { by_size!(target.dtype, store(stored, to)) };
            }
        }
    }

    fn set(&mut self, result: Reg, formula: &Formula) {
        let (isa, register) = (self.isa, self.code.registers[result]);
        let (dtype, span) = (register.dtype, self.span(register.level));
        if let Formula::Fetch { operand, ref walk, borrow: true } = *formula {
            if let Some(position) = walk.consecutive(&span) {
                self.values[result] = self.operands[operand].plus(position * dtype.size());
                return;
            }
            self.values[result] = self.registers.plus(register.offset);
        }
        // SAFETY: only the arguments are read below, and a result never shares their memory.
        let to = unsafe { self.write(result) };
        match *formula {
            Formula::Const(Literal::Float(bits)) => to.copy_from_slice(&bits.to_le_bytes()),
            Formula::Const(Literal::Int(value)) => {
                to.copy_from_slice(&value.to_le_bytes()[..to.len()])
            }
            Formula::Index { offset, ref walk } => match dtype {
                DType::I32 => lanes::positions(isa, walk, &span, to, |at| (offset + at) as i32),
                _ => lanes::positions(isa, walk, &span, to, |at| (offset + at) as i64),
            },
            // SAFETY: the plan's promise: only this machine may write the elements of its tile.
            Formula::Fetch { operand, ref walk, .. } => unsafe {
                by_size!(dtype, fetch(self.elements(operand, walk, result), to));
            },
            Formula::Gather { operand, ref walk, index, stride } => {
                let from = self.elements(operand, walk, result);
                // SAFETY: the plan's promise, which includes that the indices are in range.
                unsafe {
                    by_size!(dtype, gather(from, cast_slice(self.read(index).1), stride, to))
                };
            }
            Formula::Check { index, limit } => {
                let indices: &[i64] = cast_slice(self.read(index).1);
                if let Some(lane) = lanes::check(isa, indices, limit, cast_slice_mut(to)) {
                    // Faults are ordered by element, and that of a row counts at its first.
                    let scale = if register.level == Level::Row { self.code.grid.cols } else { 1 };
                    let fault =
                        Fault { element: (span.start + lane) * scale, index: indices[lane], limit };
                    self.fault = Some(self.fault.map_or(fault, |earlier| earlier.min(fault)));
                }
            }
            Formula::Unary(op, a) => lanes::unary(isa, op, self.read(a), to),
            Formula::Binary(op, a, b) => {
                self.pair(a, b, to).binary(op, self.code.registers[a].dtype)
            }
            Formula::Select(condition, a, b) => {
                self.pair(a, b, to).select(self.read(condition).1, dtype)
            }
            Formula::Random { key, index } => {
                self.pair(key, index, to).random(self.code.registers[index].dtype);
            }
            Formula::Cast(a) => cast(isa, self.read(a), (dtype, to)),
            Formula::Spread(a) => by_size!(dtype, spread(isa, self.read(a).1, to)),
            Formula::Reduce(op, a) => lanes::reduce(isa, op, self.read(a), to),
        }
    }

    fn span(&self, level: Level) -> Range<usize> {
        self.spans[level as usize].clone()
    }

    /// The part of an operand that goes with the values of `register`.
    fn elements<'w>(&self, operand: usize, walk: &'w Walk, register: Reg) -> Elements<'w> {
        let indices = self.span(self.code.registers[register].level);
        Elements { address: self.operands[operand], walk, indices }
    }

    fn pair<'p>(&'p self, a: Reg, b: Reg, to: &'p mut [u8]) -> Pair<'p> {
        Pair { isa: self.isa, a: self.read(a).1, b: self.read(b).1, to }
    }

    fn bytes(&self, register: Reg) -> usize {
        let register = &self.code.registers[register];
        self.span(register.level).len() * register.dtype.size()
    }

    fn read(&self, register: Reg) -> (DType, &[u8]) {
        // SAFETY: a register has room for a tile. Borrowed elements change only in this machine's
        // stores, which come after their last use.
        let values = unsafe { self.values[register].slice(self.bytes(register)) };
        (self.code.registers[register].dtype, values)
    }

    /// # Safety
    /// Nothing else uses the register's memory while the result lives.
    unsafe fn write(&self, register: Reg) -> &'a mut [u8] {
        let offset = self.code.registers[register].offset;
        // SAFETY: a register has room for a tile, in scratch that the machine borrows exclusively.
        unsafe { self.registers.plus(offset).slice_mut(self.bytes(register)) }
    }
}
