//! Rows that are put in place by their indices, as bits of no particular type.

use rushlight_ir::DType;
use rushlight_ir::library::{Call, PutRows, Role};

use super::job::{Args, Job, Operand, WORK_OF_ACCESS, axis};
use super::moves::cell_type;
use super::template::Template;
use crate::capabilities::{Capabilities, THREADS};

pub(super) fn job(put: &PutRows, call: &Call, device: &Capabilities) -> Job {
    let PutRows { rows, count, .. } = *put;
    let [target, indices, values] =
        [Role::Target, Role::Indices, Role::Values].map(|role| call.place(role));
    let row_bytes = put.width * put.dtype.size();
    let cell = cell_type(&[target, values], row_bytes);
    let (width, band) = (row_bytes / cell.size(), device.page_bytes / cell.size());
    let mut args = Args::default();
    args.sizes([("rows", rows), ("width", width), ("cells", count * width), ("band", band)]);
    let of_each_cell = [axis(count, 1), axis(width, 0)];
    Job {
        name: "putting rows".into(),
        code: Template::default()
            .set("THREADS", THREADS)
            .expand(include_str!("wgsl/put_rows.wgsl")),
        args,
        operands: vec![
            Operand::new("rows", target, cell).walking(1, band, &[axis(rows * width, 1)]).written(),
            Operand::new("indices", indices, DType::I32).walking(0, THREADS, &of_each_cell),
            Operand::new("values", values, cell).walking(0, THREADS, &[axis(count * width, 1)]),
        ],
        checks_indices: true,
        groups: [(count * width).div_ceil(THREADS), (rows * width).div_ceil(band), 1],
        work: 3 * THREADS as u64 * WORK_OF_ACCESS,
        rounds: 0,
    }
}
