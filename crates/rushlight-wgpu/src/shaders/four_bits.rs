//! What the shaders that read a weight in four bits have in common.

use rushlight_ir::DType;
use rushlight_ir::library::{Call, FourBits, Role};

use super::job::{Arg, Args, Operand, axis};
use super::template::Template;

/// The code of `four_bits.wgsl`, and its operands. The `codes` are words. The weight has `lines` of
/// `length` values, of which each workgroup along a `dimension` takes `per_group`.
pub(super) fn reading(
    (four_bits, dtype): (FourBits, DType),
    call: &Call,
    [lines, length]: [usize; 2],
    [dimension, per_group]: [usize; 2],
    args: &mut Args,
) -> (String, Vec<Operand>) {
    let blocks = length / four_bits.block;
    let by_lines = |name, role, dtype, len: usize| {
        Operand::new(name, call.place(role), dtype)
            .walking(dimension, per_group, &[axis(lines, len)])
            .spanning(&[axis(len, 1)])
    };
    let table = |name, role, len| Operand::dense(name, call.place(role), DType::F32, len);
    let mut operands = vec![
        by_lines("codes", Role::Weight, DType::I32, length / 8),
        table("meanings", Role::Meanings, 16),
    ];
    if let Some(group) = four_bits.group {
        args.add("group", Arg::Size(group));
        args.add("zero", Arg::Bits(0));
        operands.extend([
            table("scales", Role::Scale, (lines * blocks).div_ceil(group)),
            by_lines("scale_codes", Role::ScaleCodes, DType::U8, blocks),
            table("scale_meanings", Role::ScaleMeanings, 257),
        ]);
    } else {
        operands.push(by_lines("scales", Role::Scale, DType::F32, blocks));
    }
    let mut roundings = vec![four_bits.dtype, dtype];
    roundings.dedup();
    let code = Template::default()
        .set("NESTED", four_bits.group.is_some())
        .list("ROUNDINGS", roundings)
        .expand(include_str!("wgsl/four_bits.wgsl"));
    (code, operands)
}
