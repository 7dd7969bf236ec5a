//! Fused kernels, interpreted one tile at a time so that intermediate values stay in the L1 cache.

mod code;
mod grid;
mod lanes;
mod lower;
mod machine;
mod registers;
mod total;
mod transfer;
mod walk;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use rushlight_ir::Result;
use rushlight_ir::plan::Place;

use crate::memory::Address;
use crate::program::Launch;
use crate::workers::{Job, Workers, lock};
use code::{Code, Pass};
pub use lower::lower;
use machine::{Fault, Machine};
use total::Total;

const VALUES_PER_CYCLE: usize = 4;

pub fn prepare(code: Arc<Code>, places: Vec<Place>, workers: &Workers) -> Result<Launch> {
    let grid = code.grid;
    let count = |ops: fn(&Pass) -> usize| code.passes.iter().map(ops).sum::<usize>();
    let per_row = count(|pass| pass.element_ops.len()).saturating_mul(grid.cols)
        + count(|pass| pass.row_ops.len());
    let cycles = per_row.saturating_mul(grid.rows) / VALUES_PER_CYCLE;
    let job = Job { tasks: grid.blocks() * grid.segments(), cycles };
    workers.reserve(job, machine::scratch_floats(&code))?;
    let shares_reductions = grid.segments() > 1 && count(|pass| pass.reductions.len()) > 0;
    Ok(Launch::new(job, move |run| {
        let operands = places.iter().map(|&place| run.address(place)).collect();
        let fault = Mutex::new(None);
        let launch = Execution { code: &code, workers: run.workers, job, operands, fault };
        if shares_reductions {
            launch.pass_by_pass()
        } else {
            launch.task_by_task()
        }
        lock(&launch.fault).map(Into::into)
    }))
}

/// One run of a kernel.
struct Execution<'a> {
    code: &'a Code,
    workers: &'a Workers,
    job: Job,
    operands: Vec<Address>,
    fault: Mutex<Option<Fault>>,
}

impl Execution<'_> {
    /// Runs a kernel whose tasks need nothing from each other.
    fn task_by_task(&self) {
        let Code { grid, passes, final_ops, .. } = self.code;
        self.for_each_task(self.job, |task, machine| {
            let (rows, cols) = grid.task(task);
            let mut totals = Vec::new();
            for row in rows.clone().step_by(grid.tile_rows) {
                machine.move_to_rows(row..rows.end.min(row + grid.tile_rows));
                for pass in passes {
                    machine.run(&pass.row_ops);
                    self.sweep(machine, pass, &cols, &mut totals);
                    self.conclude(machine, pass, &totals);
                }
                if cols.start == 0 {
                    machine.run(final_ops);
                }
            }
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
            let parts: Vec<_> = (0..self.job.tasks).map(|_| Mutex::new(Vec::new())).collect();
            self.for_each_task(self.job, |task, machine| {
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
            // SAFETY: the operands are the plan's, and the grid gives no tile to two tasks.
            let mut machine =
                unsafe { Machine::new(self.code, self.workers.isa, &self.operands, scratch) };
            body(task, &mut machine);
            if let Some(fault) = machine.fault {
                let mut first = lock(&self.fault);
                *first = Some(first.map_or(fault, |earlier| earlier.min(fault)));
            }
        });
    }
}
