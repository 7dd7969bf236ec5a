//! Index-add without atomics: a sort of the entries by index, and then a sum for each run.

use rushlight_ir::DType;
use rushlight_ir::plan::{BUFFER_ALIGNMENT, IndexAdd, Place};

use super::job::{Args, Job, Operand, THREADS, WORK_OF_ACCESS, axis};
use super::template::Template;
use crate::capabilities::Capabilities;

/// How many sorted runs a round merges into one.
const WAYS: usize = 16;

/// The workspace holds two lists of entries, which the sort's rounds alternate between, and then
/// the sum that each chunk starts with.
pub(super) fn workspace_bytes(add: &IndexAdd) -> usize {
    2 * list_bytes(add) + chunks(add) * add.width * size_of::<f32>()
}

fn list_bytes(add: &IndexAdd) -> usize {
    (add.count * size_of::<u32>()).next_multiple_of(BUFFER_ALIGNMENT)
}

/// With this many entries in a chunk, the sums within and across chunks are equally long.
fn chunk(add: &IndexAdd) -> usize {
    add.count.isqrt()
}

fn chunks(add: &IndexAdd) -> usize {
    add.count.div_ceil(chunk(add))
}

pub(super) fn jobs(add: &IndexAdd, workspace: Place, device: &Capabilities) -> Vec<Job> {
    let IndexAdd { rows, width, count, .. } = *add;
    let scratch = |part| Place { offset: workspace.offset + part * list_bytes(add), ..workspace };
    let whole =
        |name, place, dtype, len| Operand::new(name, place, dtype).spanning(&[axis(len, 1)]);
    let list = |name, round: usize| whole(name, scratch(round % 2), DType::I32, count);
    let indices = whole("indices", add.indices, DType::I64, count);

    let mut jobs = Vec::new();
    let mut run = 1;
    while jobs.is_empty() || run < count {
        let round = jobs.len();
        let mut args = Args::default();
        args.sizes([("count", count), ("run", run), ("runs", count.div_ceil(run))]);
        let template = Template::default().set("WAYS", WAYS).set("FIRST_ROUND", round == 0);
        let rounds = WAYS * (run.ilog2() as usize + 3);
        jobs.push(Job {
            name: "the sort of an index-add".into(),
            code: template.set("THREADS", THREADS).expand(include_str!("wgsl/index_sort.wgsl")),
            args,
            operands: vec![
                indices.clone(),
                list("order", round),
                list("sorted", round + 1).written(),
            ],
            checks_indices: false,
            groups: [count.div_ceil(THREADS), 1, 1],
            work: (2 * THREADS * rounds) as u64 * WORK_OF_ACCESS,
            rounds,
        });
        run = run.saturating_mul(WAYS);
    }

    let values = whole("values", add.values, DType::F32, count * width);
    let read = [indices, list("order", jobs.len()), values];
    let starts = whole("starts", scratch(2), DType::F32, chunks(add) * width);
    let band = (device.page_bytes / size_of::<f32>() / width).clamp(1, rows);
    let totals = Operand::new("totals", add.target, DType::F32)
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
