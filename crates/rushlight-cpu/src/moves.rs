//! The steps that do little but move memory.

use rushlight_ir::Result;
use rushlight_ir::backend::IndexFault;
use rushlight_ir::library::{Call, Collective, IndexAdd, Peers, PutRows, Role};
use rushlight_ir::plan::Place;

use crate::launch::{Launch, Run};
use crate::workers::{Job, Workers};

const BYTES_PER_CYCLE: usize = 4;
const BYTES_PER_TASK: usize = 1 << 20;

pub fn copy(from: Place, to: Place, bytes: usize) -> Launch {
    write_in_parts(to, bytes, move |run, start, part| {
        // SAFETY: by the plan's promise, the source is as long as the target and apart from it.
        part.copy_from_slice(unsafe { run.address(from).plus(start).slice(part.len()) });
    })
}

pub fn fill(to: Place, bytes: usize, byte: u8) -> Launch {
    write_in_parts(to, bytes, move |_, _, part| part.fill(byte))
}

pub fn exchange(
    op: Collective,
    [from, to]: [Place; 2],
    run: &Run<'_>,
    peers: &dyn Peers,
) -> Result<()> {
    let [given, taken] = op.sizes();
    // SAFETY: by the plan's promise the input has this size, and nothing writes it meanwhile.
    let output = peers.exchange(op, unsafe { run.address(from).slice(given) }.to_vec())?;
    // SAFETY: by the plan's promise the output has this size, and nothing else uses it.
    unsafe { run.address(to).slice_mut(taken) }.copy_from_slice(&output);
    Ok(())
}

fn write_in_parts(
    to: Place,
    bytes: usize,
    write: impl Fn(&Run<'_>, usize, &mut [u8]) + Send + Sync + 'static,
) -> Launch {
    let job = Job { tasks: bytes.div_ceil(BYTES_PER_TASK), cycles: bytes / BYTES_PER_CYCLE };
    Launch::of_tasks(job, move |run, task, _| {
        let start = task * BYTES_PER_TASK;
        let len = BYTES_PER_TASK.min(bytes - start);
        // SAFETY: the plan's promise, and each task has a part of its own.
        write(run, start, unsafe { run.address(to).plus(start).slice_mut(len) });
    })
}

/// Each task owns some rows of the target, and adds to them in the order of the indices.
pub fn index_add(action: IndexAdd, call: Call, workers: &Workers) -> Launch {
    let row_bytes = action.width * size_of::<f32>();
    let cycles = action.count * row_bytes / BYTES_PER_CYCLE;
    // Every task reads every index, which pays only if rows are long.
    let tasks = workers.threads_for(cycles).min(action.width.div_ceil(16));
    Launch::of_tasks(Job { tasks, cycles }, move |run, task, _| {
        let [target, indices, values] =
            [Role::Target, Role::Indices, Role::Values].map(|role| run.address(call.place(role)));
        // SAFETY: by the plan's promise there are so many indices, which are only read.
        let indices: &[i64] = unsafe { indices.slice(action.count) };
        let rows = indices.iter().map(|&index| index as usize).enumerate();
        for (position, row) in rows.filter(|(_, row)| row % tasks == task) {
            assert!(row < action.rows, "the indices of an IndexAdd are checked before it");
            // SAFETY: the plan's promise, and no other task has this row.
            let (sums, terms): (&mut [f32], &[f32]) = unsafe {
                let sums = target.plus(row * row_bytes).slice_mut(action.width);
                (sums, values.plus(position * row_bytes).slice(action.width))
            };
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
    })
}

/// One thread does it all, since equal indices would have several write one row.
pub fn put_rows(put: PutRows, call: Call) -> Launch {
    let row_bytes = put.width * put.dtype.size();
    Launch::new(move |run| {
        let [target, indices, values] =
            [Role::Target, Role::Indices, Role::Values].map(|role| run.address(call.place(role)));
        // SAFETY: by the plan's promise the target lies apart from the others, and one thread runs.
        let (target, indices, values): (&mut [u8], &[i32], &[u8]) = unsafe {
            let target = target.slice_mut(put.rows * row_bytes);
            (target, indices.slice(put.count), values.slice(put.count * row_bytes))
        };
        let mut fault = None;
        for (&index, row) in indices.iter().zip(values.chunks_exact(row_bytes)) {
            match usize::try_from(index) {
                Ok(at) if at < put.rows => {
                    target[at * row_bytes..][..row_bytes].copy_from_slice(row)
                }
                Ok(_) => {
                    fault = fault.or(Some(IndexFault { index: index.into(), limit: put.rows }))
                }
                Err(_) => {}
            }
        }
        fault
    })
}
