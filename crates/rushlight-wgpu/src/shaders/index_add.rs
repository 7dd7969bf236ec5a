//! Index-add without atomics: a sort of the entries by index, and then a sum for each run.

use rushlight_ir::DType;
use rushlight_ir::library::{Call, IndexAdd, Role, Sort};
use rushlight_ir::plan::Place;

use super::job::{Args, Job, Operand, WORK_OF_ACCESS, axis};
use super::sort;
use super::template::Template;
use crate::capabilities::{Capabilities, THREADS};

/// The workspace holds that of the sort, and then the sum that each chunk starts with.
pub(super) fn workspace_bytes(add: &IndexAdd) -> usize {
    sort::workspace_bytes(add.count) + chunks(add) * add.width * size_of::<f32>()
}

/// With this many entries in a chunk, the sums within and across chunks are equally long.
fn chunk(add: &IndexAdd) -> usize {
    add.count.isqrt()
}

fn chunks(add: &IndexAdd) -> usize {
    add.count.div_ceil(chunk(add))
}

pub(super) fn jobs(
    add: &IndexAdd,
    call: &Call,
    workspace: Place,
    device: &Capabilities,
) -> Vec<Job> {
    let IndexAdd { rows, width, count } = *add;
    let [target, indices, values] =
        [Role::Target, Role::Indices, Role::Values].map(|role| call.place(role));
    let by_index = Sort { rows: 1, cols: count, kept: count, descending: false, dtype: DType::I64 };
    let mut jobs = sort::jobs(&by_index, indices, None, workspace);

    let read = [
        Operand::dense("indices", indices, DType::I64, count),
        sort::list("order", workspace, count, jobs.len()),
        Operand::dense("values", values, DType::F32, count * width),
    ];
    let behind_sort =
        Place { offset: workspace.offset + sort::workspace_bytes(count), ..workspace };
    let starts = Operand::dense("starts", behind_sort, DType::F32, chunks(add) * width);
    let band = (device.page_bytes / size_of::<f32>() / width).clamp(1, rows);
    let totals = Operand::new("totals", target, DType::F32)
        .walking(1, band, &[axis(rows, width)])
        .spanning(&[axis(width, 1)]);
    for (of_chunks, own) in
        [(true, vec![starts.clone().written()]), (false, vec![starts, totals.written()])]
    {
        let (sums, bands) = if of_chunks { (chunks(add), 1) } else { (count, rows.div_ceil(band)) };
        let mut args = Args::default();
        args.sizes([("count", count), ("width", width), ("elements", sums * width)]);
        args.sizes([("chunk", chunk(add)), ("band", band)]);
        let mut template =
            Template::default().set("THREADS", THREADS).set("STARTS_OF_CHUNKS", of_chunks);
        jobs.push(Job {
            name: "an index-add".into(),
            code: template.expand(include_str!("wgsl/index_add.wgsl")),
            args,
            operands: read.iter().cloned().chain(own).collect(),
            checks_indices: false,
            groups: [(sums * width).div_ceil(THREADS), bands, 1],
            work: (4 * THREADS * (count / sums)) as u64 * WORK_OF_ACCESS,
            rounds: chunk(add) + chunks(add) + 2,
        });
    }
    jobs
}
