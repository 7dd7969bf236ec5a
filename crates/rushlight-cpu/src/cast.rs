//! Conversion of runs of elements from one type to another.

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use rushlight_ir::DType::{self, BF16, Bool, F16, F32, I32, I64, U8, U32};

use crate::isa::Isa;

/// Converts between a narrow type and the full type of its class, or between two full types.
pub fn cast(isa: Isa, (source, from): (DType, &[u8]), (target, to): (DType, &mut [u8])) {
    match (source, target) {
        _ if source == target => to.copy_from_slice(from),
        (BF16, F32) => isa.map(from, to, |_, x: u16| u32::from(x) << 16),
        (F32, BF16) => isa.map(from, to, |_, x: f32| bf16::from_f32(x).to_bits()),
        (F16, F32) => {
            let halves = cast_slice::<u8, u16>(from).reinterpret_cast::<f16>();
            halves.convert_to_f32_slice(cast_slice_mut(to));
        }
        (F32, F16) => {
            let halves = cast_slice_mut::<u8, u16>(to).reinterpret_cast_mut::<f16>();
            halves.convert_from_f32_slice(cast_slice(from));
        }
        (U8 | Bool, I32) => isa.map(from, to, |_, x: u8| i32::from(x)),
        (I32, U8) => isa.map(from, to, |_, x: i32| x as u8),
        (U32, I64) => isa.map(from, to, |_, x: u32| i64::from(x)),
        (I64, U32 | I32) => isa.map(from, to, |_, x: i64| x as i32),
        (I32, I64) => isa.map(from, to, |_, x: i32| i64::from(x)),
        (Bool, I64) => isa.map(from, to, |_, x: u8| i64::from(x)),
        (F32, I32) => isa.map(from, to, |_, x: f32| x as i32),
        (F32, I64) => isa.map(from, to, |_, x: f32| x as i64),
        (I32, F32) => isa.map(from, to, |_, x: i32| x as f32),
        (I64, F32) => isa.map(from, to, |_, x: i64| x as f32),
        (Bool, F32) => isa.map(from, to, |_, x: u8| f32::from(x)),
        (F32, Bool) => isa.map(from, to, |_, x: f32| u8::from(x != 0.0)),
        (I32, Bool) => isa.map(from, to, |_, x: i32| u8::from(x != 0)),
        (I64, Bool) => isa.map(from, to, |_, x: i64| u8::from(x != 0)),
        _ => unreachable!("{source} becomes {target} in two steps"),
    }
}
