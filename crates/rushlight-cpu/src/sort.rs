//! Sorting rows.

use rushlight_ir::library::{Call, Role, Sort};
use rushlight_ir::{DType, Result};

use crate::launch::Launch;
use crate::workers::{Job, Workers};

const CYCLES_PER_KEY: usize = 40;

/// A key and its position, which breaks ties.
type Entry = [i64; 2];

pub fn prepare(sort: Sort, call: Call, workers: &Workers) -> Result<Launch> {
    let Sort { rows, cols, kept, dtype, descending } = sort;
    let job = Job { tasks: rows, cycles: rows * cols * CYCLES_PER_KEY };
    let floats = cols * size_of::<Entry>() / size_of::<f32>();
    workers.reserve(job, floats)?;
    Ok(Launch::of_tasks(job, move |run, row, scratch| {
        let entries: &mut [Entry] = bytemuck::cast_slice_mut(&mut scratch[..floats]);
        let keys = run.address(call.place(Role::Keys)).plus(row * cols * dtype.size());
        // Flipping all bits reverses the order of the keys, and leaves that of the positions.
        let inversion = if descending { !0 } else { 0 };
        for (position, entry) in entries.iter_mut().enumerate() {
            // SAFETY: by the plan's promise the row has `cols` keys of this type, which are only
            // read.
            let key = unsafe {
                match dtype {
                    DType::F32 => ordered(keys.slice(cols)[position]),
                    _ => keys.slice(cols)[position],
                }
            };
            *entry = [key ^ inversion, position as i64];
        }
        let order = |&[key, position]: &Entry| (key, position);
        if kept < cols {
            entries.select_nth_unstable_by_key(kept, order);
        }
        entries[..kept].sort_unstable_by_key(order);
        let positions = run.address(call.place(Role::Indices)).plus(row * kept * size_of::<i64>());
        // SAFETY: the plan's promise, and each task has a row of its own.
        let positions: &mut [i64] = unsafe { positions.slice_mut(kept) };
        positions.iter_mut().zip(entries).for_each(|(position, entry)| *position = entry[1]);
    }))
}

/// An integer that orders as the float does.
fn ordered(key: f32) -> i64 {
    let magnitude = i64::from(key.abs().to_bits());
    match key {
        _ if key.is_nan() => i64::MAX,
        ..0.0 => -magnitude,
        _ => magnitude,
    }
}
