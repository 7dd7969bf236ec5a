//! Turns a kernel into [`Code`]: it hoists what changes seldom and splits the rest into passes.

use std::mem;
use std::sync::Arc;

use rushlight_ir::DType;
use rushlight_ir::kernel::{Access, Instr, Kernel, Store, StoreKind, Value};

use super::code::{Code, ColumnSum, Formula, Level, Op, Pass, Reg, Register};
use super::grid::Grid;
use super::registers;
use super::walk::Walk;

struct Lowering<'a> {
    kernel: &'a Kernel,
    levels: Vec<Level>,
    /// The register that holds each value at this point of the code.
    held_in: Vec<Option<Reg>>,
    /// The pass being written.
    pass: Pass,
    code: Code,
}

pub fn lower(kernel: &Kernel) -> Arc<Code> {
    let code = Code {
        grid: Grid::of(kernel),
        registers: Vec::new(),
        register_bytes: 0,
        kernel_ops: Vec::new(),
        passes: Vec::new(),
        final_ops: Vec::new(),
        column_sums: Vec::new(),
    };
    let held_in = vec![None; kernel.body.len()];
    let mut lowering =
        Lowering { kernel, levels: levels(kernel), held_in, pass: Pass::default(), code };
    lowering.all_passes();
    registers::place(&mut lowering.code);
    Arc::new(lowering.code)
}

fn levels(kernel: &Kernel) -> Vec<Level> {
    let of_access = |access: &Access| match (access.rows.is_empty(), access.cols.is_empty()) {
        (_, false) => Level::Element,
        (false, true) => Level::Row,
        (true, true) => Level::Kernel,
    };
    let mut levels: Vec<Level> = Vec::with_capacity(kernel.body.len());
    for (_, instr) in &kernel.body {
        let of_args = instr.args().map(|arg| levels[arg]).max().unwrap_or(Level::Kernel);
        levels.push(match instr {
            Instr::Reduce(..) => Level::Row,
            Instr::Index { access, .. } => of_access(access),
            Instr::Load(operand) | Instr::Gather { operand, .. } => {
                of_args.max(of_access(&kernel.operands[*operand].access))
            }
            _ => of_args,
        });
    }
    levels
}

impl Lowering<'_> {
    fn all_passes(&mut self) {
        let kernel = self.kernel;
        let known_after = kernel.passes_before();
        let (row_stores, element_stores): (Vec<Store>, Vec<Store>) =
            kernel.stores.iter().partition(|store| store.kind == StoreKind::Row);
        // Elements may replace those that loads read, so they are stored in the last pass only.
        let reducing = known_after.iter().copied().max().unwrap_or(0);
        let storing = element_stores.iter().map(|store| known_after[store.value] + 1);
        let passes = storing.fold(reducing, usize::max);
        for pass in 0..=passes {
            for (value, &after) in known_after.iter().enumerate() {
                if after == pass && self.levels[value] != Level::Element {
                    self.compute(value);
                }
            }
            if pass < passes {
                let reduced = |value: usize| {
                    known_after[value] == pass + 1
                        && matches!(kernel.body[value].1, Instr::Reduce(..))
                };
                let stores = if pass + 1 == passes { &element_stores[..] } else { &[] };
                self.one_pass((0..kernel.body.len()).map(reduced).collect(), stores);
            }
        }
        self.store(&row_stores);
        self.code.final_ops = mem::take(&mut self.pass.row_ops);
    }

    fn one_pass(&mut self, mut needed: Vec<bool>, stores: &[Store]) {
        stores.iter().for_each(|store| needed[store.value] = true);
        for value in (0..needed.len()).rev() {
            if needed[value] && self.held_in[value].is_none() {
                self.kernel.body[value].1.args().for_each(|arg| needed[arg] = true);
            }
        }
        (0..needed.len()).filter(|&value| needed[value]).for_each(|value| self.compute(value));
        self.store(stores);
        self.code.passes.push(mem::take(&mut self.pass));
        if self.code.grid.tile_cols < self.kernel.cols {
            // A row takes several tiles, so its elements are gone by the next pass.
            for (held_in, &level) in self.held_in.iter_mut().zip(&self.levels) {
                if level == Level::Element {
                    *held_in = None;
                }
            }
        }
    }

    /// Computes `value` unless a register holds it. Its arguments are in theirs.
    fn compute(&mut self, value: Value) {
        if self.held_in[value].is_some() {
            return;
        }
        let (class, ref instr) = self.kernel.body[value];
        let (level, full) = (self.levels[value], class.full_type());
        let (dtype, formula) = match *instr {
            Instr::Const(literal) => (full, Formula::Const(literal)),
            Instr::Index { offset, ref access } => {
                (full, Formula::Index { offset, walk: self.walk(access, level) })
            }
            Instr::Load(operand) => {
                let (dtype, walk) = self.operand(operand, level);
                (dtype, Formula::Fetch { operand, walk, borrow: level == Level::Element })
            }
            Instr::Gather { operand, index, stride, .. } => {
                let (dtype, walk) = self.operand(operand, level);
                let index = self.cast(self.register_of(index), DType::I64);
                let index = self.single_or_spread(index, level);
                (dtype, Formula::Gather { operand, walk, index, stride })
            }
            Instr::CheckIndex { index, limit } => (
                DType::I64,
                Formula::Check { index: self.cast(self.register_of(index), DType::I64), limit },
            ),
            Instr::Unary(op, a) => (full, Formula::Unary(op, self.register_of(a))),
            Instr::Binary(op, a, b) => {
                (full, Formula::Binary(op, self.argument(a, level), self.argument(b, level)))
            }
            Instr::Select(condition, a, b) => {
                let condition = self.spread(self.register_of(condition), level);
                (full, Formula::Select(condition, self.argument(a, level), self.argument(b, level)))
            }
            Instr::Random { key, index } => {
                let (key, index) = (self.argument(key, level), self.argument(index, level));
                (full, Formula::Random { key, index })
            }
            Instr::Convert(a, dtype) => {
                let in_class = self.cast(self.register_of(a), full);
                let rounded = self.cast(in_class, dtype);
                self.held_in[value] = Some(self.cast(rounded, full));
                return;
            }
            Instr::Reduce(op, a) => {
                let formula = Formula::Reduce(op, self.spread(self.register_of(a), Level::Element));
                let result = self.register(level, full);
                self.pass.element_ops.push(Op::Set(result, formula));
                self.pass.reductions.push((op, result));
                self.held_in[value] = Some(result);
                return;
            }
        };
        let result = self.set(level, dtype, formula);
        self.held_in[value] = Some(self.cast(result, full));
    }

    /// Writes the stores after all that they need, since they may overwrite borrowed elements.
    fn store(&mut self, stores: &[Store]) {
        let mut writes = Vec::new();
        for &Store { kind, operand, value } in stores {
            let level = if kind == StoreKind::Row { Level::Row } else { Level::Element };
            let (dtype, walk) = self.operand(operand, level);
            if kind == StoreKind::ColumnSum {
                let value = self.spread(self.register_of(value), level);
                self.pass
                    .element_ops
                    .push(Op::Accumulate { sum: self.code.column_sums.len(), value });
                let access = &self.kernel.operands[operand].access;
                let blocks = (&access.rows[..], self.code.grid.blocks());
                let walk = Walk::new(&[blocks, (&access.cols, self.kernel.cols)]);
                self.code.column_sums.push(ColumnSum { operand, walk, dtype });
                continue;
            }
            let stored = self.cast(self.register_of(value), dtype);
            let value = self.spread(stored, level);
            self.keep_copy(value);
            writes.push((level, Op::Store { operand, walk, value }));
        }
        writes.into_iter().for_each(|(level, write)| self.ops(level).push(write));
    }

    /// Makes sure that `register` holds its values itself, whatever is stored before it is read.
    fn keep_copy(&mut self, register: Reg) {
        let passes = self.code.passes.iter_mut().chain([&mut self.pass]);
        for op in passes.flat_map(|pass| &mut pass.element_ops) {
            if let Op::Set(result, Formula::Fetch { borrow, .. }) = op {
                *borrow &= *result != register;
            }
        }
    }

    fn register_of(&self, value: Value) -> Reg {
        self.held_in[value].expect("arguments are computed before their uses")
    }

    fn operand(&self, operand: usize, level: Level) -> (DType, Walk) {
        let operand = &self.kernel.operands[operand];
        (operand.dtype, self.walk(&operand.access, level))
    }

    fn walk(&self, access: &Access, level: Level) -> Walk {
        let parts = [(&access.rows[..], self.kernel.rows), (&access.cols[..], self.kernel.cols)];
        // A value of the kernel has no coordinate, one of a row has one, and an element has both.
        Walk::new(&parts[..level as usize])
    }

    /// `value` as a single one, or else at `level`.
    fn argument(&mut self, value: Value, level: Level) -> Reg {
        self.single_or_spread(self.register_of(value), level)
    }

    fn single_or_spread(&mut self, register: Reg, level: Level) -> Reg {
        let single = self.code.grid.capacity(self.code.registers[register].level) == 1;
        if single { register } else { self.spread(register, level) }
    }

    fn spread(&mut self, register: Reg, level: Level) -> Reg {
        let own = self.code.registers[register];
        if own.level == level {
            register
        } else {
            self.set(level, own.dtype, Formula::Spread(register))
        }
    }

    fn cast(&mut self, register: Reg, dtype: DType) -> Reg {
        let own = self.code.registers[register];
        if own.dtype == dtype {
            register
        } else {
            self.set(own.level, dtype, Formula::Cast(register))
        }
    }

    fn set(&mut self, level: Level, dtype: DType, formula: Formula) -> Reg {
        let result = self.register(level, dtype);
        self.ops(level).push(Op::Set(result, formula));
        result
    }

    fn register(&mut self, level: Level, dtype: DType) -> Reg {
        self.code.registers.push(Register { level, dtype, offset: 0 });
        self.code.registers.len() - 1
    }

    fn ops(&mut self, level: Level) -> &mut Vec<Op> {
        match level {
            Level::Kernel => &mut self.code.kernel_ops,
            Level::Row => &mut self.pass.row_ops,
            Level::Element => &mut self.pass.element_ops,
        }
    }
}
