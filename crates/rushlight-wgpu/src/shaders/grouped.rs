//! Products of rows in groups. `grouped.wgsl` has the method.

use rushlight_ir::DType;
use rushlight_ir::library::{Call, GroupedOuter, GroupedProduct, LibraryOp, Role};

use super::four_bits;
use super::job::{Arg, Args, Job, Operand, axis};
use super::template::Template;

const SOURCE: &str = include_str!("wgsl/grouped.wgsl");
const TILE: usize = 64;
const DEPTH: usize = 16;
/// Each group has a workgroup for each band of so many rows, and most of those find nothing to do.
const BAND: usize = 16 * TILE;
/// How much longer than a tuned matmul's these products take.
const SLOWNESS: u64 = 4;

fn job(
    op: &impl LibraryOp,
    code: String,
    args: Args,
    operands: Vec<Operand>,
    groups: [usize; 3],
) -> Job {
    let work = SLOWNESS * op.flops().div_ceil(groups.iter().product::<usize>() as u64);
    let name = "a grouped product".into();
    Job { name, code, args, operands, checks_indices: false, groups, work, rounds: 0 }
}

pub(super) fn product(op: &GroupedProduct, call: &Call) -> Job {
    let GroupedProduct { rows, groups, inputs, outputs, dtype, further_inputs, .. } = *op;
    let mut args = Args::default();
    args.sizes([("outputs", outputs), ("band", BAND)]);
    let by_rows = |name: &str, role, width| {
        Operand::new(name, call.place(role), dtype)
            .walking(1, BAND, &[axis(rows, width)])
            .spanning(&[axis(width, 1)])
    };
    let mut operands = vec![
        Operand::dense("ends", call.place(Role::Ends), DType::I32, groups),
        by_rows("output", Role::Output, outputs).in_quads(&[outputs]).written(),
    ];
    let stretches = [
        (Role::Input, Role::Weight, inputs),
        (Role::FurtherInput, Role::FurtherWeight, further_inputs),
    ];
    let (count, mut code) = (if further_inputs > 0 { 2 } else { 1 }, String::new());
    for (number, (input, weight, width)) in stretches.into_iter().enumerate().take(count) {
        args.add(format!("inputs_{number}"), Arg::Size(width));
        operands.push(by_rows(&format!("input_{number}"), input, width));
        let size = width * outputs;
        if let (Some(packing), Role::Weight) = (op.four_bits, weight) {
            let parts;
            (code, parts) =
                four_bits::reading((packing, dtype), call, [groups, size], [2, 1], &mut args);
            operands.extend(parts);
        } else {
            let all = Operand::new(format!("weight_{number}"), call.place(weight), dtype);
            operands.push(all.walking(2, 1, &[axis(groups, size)]).spanning(&[axis(size, 1)]));
        }
    }
    code += &Template::default()
        .set("OUTER", false)
        .set("PACKED", op.four_bits.is_some())
        .set("BLOCK", op.four_bits.map_or(0, |it| it.block))
        .set("TURNED", op.is_turned)
        .set("STRETCHES", count)
        .expand(SOURCE);
    let rounds = BAND / TILE * ((inputs + further_inputs) / DEPTH + 5);
    let grid = [outputs.div_ceil(TILE), rows.div_ceil(BAND), groups];
    Job { rounds, ..job(op, code, args, operands, grid) }
}

pub(super) fn outer(op: &GroupedOuter, call: &Call) -> Job {
    let GroupedOuter { rows, groups, height, width, dtype } = *op;
    let mut args = Args::default();
    args.sizes([("height", height), ("width", width)]);
    let whole = |name, role, width| {
        Operand::dense(name, call.place(role), dtype, rows * width).in_quads(&[width])
    };
    let output = Operand::new("output", call.place(Role::Output), dtype)
        .walking(2, 1, &[axis(groups, height * width)])
        .spanning(&[axis(height * width, 1)]);
    let operands = vec![
        Operand::dense("ends", call.place(Role::Ends), DType::I32, groups),
        whole("input_0", Role::Input, height),
        whole("input_1", Role::FurtherInput, width),
        output.in_quads(&[width]).written(),
    ];
    let code = Template::default().set("OUTER", true).expand(SOURCE);
    let grid = [width.div_ceil(TILE), height.div_ceil(TILE), groups];
    Job { rounds: rows.div_ceil(DEPTH) + 1, ..job(op, code, args, operands, grid) }
}
