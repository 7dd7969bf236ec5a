//! Shares the tiles of a kernel among threads, and joins their reductions.

use std::ops::Range;
use std::sync::Mutex;

use rushlight_ir::backend::IndexFault;

use super::code::{Code, Pass};
use super::machine::{Fault, Machine};
use super::total::{self, Total};
use crate::lock::lock;
use crate::memory::Address;
use crate::workers::{Job, Workers};

/// One run of a kernel.
pub struct Execution<'a> {
    code: &'a Code,
    workers: &'a Workers,
    operands: &'a [Address],
    fault: Mutex<Option<Fault>>,
}

impl<'a> Execution<'a> {
    /// # Safety
    /// `operands` keep the plan's promise for the kernel of `code` until it has run.
    pub unsafe fn new(code: &'a Code, workers: &'a Workers, operands: &'a [Address]) -> Self {
        Execution { code, workers, operands, fault: Mutex::new(None) }
    }

    /// Runs the whole kernel, and returns the first index that was out of range.
    pub fn run(self) -> Option<IndexFault> {
        let reduces = self.code.passes.iter().any(|pass| !pass.reductions.is_empty());
        if reduces && self.code.grid.segments() > 1 {
            self.pass_by_pass()
        } else {
            self.task_by_task(Some)
        }
        lock(&self.fault).map(Into::into)
    }

    /// Runs at least the flagged rows of a kernel that has no reductions and checks no indices.
    pub fn run_rows(self, flags: &[u8]) {
        self.task_by_task(|rows| {
            let mut flagged = rows.filter(|&row| flags[row] != 0);
            let first = flagged.next()?;
            Some(first..flagged.next_back().unwrap_or(first) + 1)
        });
    }

    /// Runs a kernel whose tasks need nothing from each other, on the `wanted` rows of each tile.
    fn task_by_task(&self, wanted: impl Fn(Range<usize>) -> Option<Range<usize>> + Sync) {
        let Code { grid, passes, final_ops, .. } = self.code;
        self.for_each_task(self.code.job(), |task, machine| {
            let (rows, cols) = grid.task(task);
            let mut totals = Vec::new();
            for row in rows.clone().step_by(grid.tile_rows) {
                let Some(rows) = wanted(row..rows.end.min(row + grid.tile_rows)) else { continue };
                machine.move_to_rows(rows);
                for pass in passes {
                    machine.run(&pass.row_ops);
                    self.sweep(machine, pass, &cols, &mut totals);
                    self.conclude(machine, pass, &totals);
                }
                if cols.start == 0 {
                    machine.run(final_ops);
                }
            }
            // Where there are column sums, a task's rows are one block of them.
            machine.store_column_sums(task / grid.segments(), cols);
        });
    }

    /// Runs a kernel whose tasks each have a part of one row, and so must meet after every pass.
    fn pass_by_pass(&self) {
        let Code { grid, passes, final_ops, .. } = self.code;
        // By row and pass.
        let mut known: Vec<Vec<Vec<Total>>> = vec![Vec::new(); grid.rows];
        let resume = |machine: &mut Machine<'_>, row: usize, known: &[Vec<Total>]| {
            machine.move_to_rows(row..row + 1);
            for (pass, totals) in passes.iter().zip(known) {
                machine.run(&pass.row_ops);
                self.conclude(machine, pass, totals);
            }
        };
        for pass in passes {
            let parts: Vec<_> =
                (0..self.code.job().tasks).map(|_| Mutex::new(Vec::new())).collect();
            self.for_each_task(self.code.job(), |task, machine| {
                let (rows, cols) = grid.task(task);
                resume(machine, rows.start, &known[rows.start]);
                machine.run(&pass.row_ops);
                self.sweep(machine, pass, &cols, &mut lock(&parts[task]));
            });
            for (known, parts) in known.iter_mut().zip(parts.chunks(grid.segments())) {
                let mut totals = Vec::new();
                for part in parts {
                    total::extend(&mut totals, &pass.reductions, lock(part).iter().copied());
                }
                known.push(totals);
            }
        }
        self.for_each_task(Job { tasks: grid.rows, cycles: 0 }, |row, machine| {
            resume(machine, row, &known[row]);
            machine.run(final_ops);
        });
    }

    /// Runs a pass over `cols` of the machine's rows. Where a row takes several tiles, its
    /// reductions are left in `totals`; otherwise they are in their registers already.
    fn sweep(
        &self,
        machine: &mut Machine<'_>,
        pass: &Pass,
        cols: &Range<usize>,
        totals: &mut Vec<Total>,
    ) {
        let grid = &self.code.grid;
        totals.clear();
        for col in cols.clone().step_by(grid.tile_cols) {
            machine.move_to_cols(col..cols.end.min(col + grid.tile_cols), cols.start);
            machine.run(&pass.element_ops);
            if grid.tile_cols < grid.cols {
                let read = |&(_, register)| Total::read(self.code, machine, register);
                total::extend(totals, &pass.reductions, pass.reductions.iter().map(read));
            }
        }
    }

    fn conclude(&self, machine: &mut Machine<'_>, pass: &Pass, totals: &[Total]) {
        for (total, &(_, register)) in totals.iter().zip(&pass.reductions) {
            total.write(self.code, machine, register);
        }
    }

    fn for_each_task(&self, job: Job, body: impl Fn(usize, &mut Machine<'_>) + Sync) {
        self.workers.run(job, &|task, scratch| {
            // SAFETY: the promise of `new`, and the grid gives no tile to two tasks.
            let mut machine =
                unsafe { Machine::new(self.code, self.workers.isa, self.operands, scratch) };
            body(task, &mut machine);
            if let Some(fault) = machine.fault {
                let mut first = lock(&self.fault);
                *first = Some(first.map_or(fault, |earlier| earlier.min(fault)));
            }
        });
    }
}
