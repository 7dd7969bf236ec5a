//! Places registers in scratch memory, reusing that of dead ones to stay in the L1 cache.

use super::code::{Code, Level, Op};
use crate::memory::CACHE_LINE;

pub fn place(code: &mut Code) {
    let Code { grid, registers, register_bytes, passes, .. } = code;
    // An odd number of lines keeps registers from competing for the same sets of the cache.
    let sizes: Vec<usize> = registers
        .iter()
        .map(|register| grid.capacity(register.level) * register.dtype.size())
        .map(|bytes| (bytes.div_ceil(CACHE_LINE) | 1) * CACHE_LINE)
        .collect();
    let mut fresh = |bytes: usize| {
        *register_bytes += bytes;
        *register_bytes - bytes
    };
    for (register, &bytes) in registers.iter_mut().zip(&sizes) {
        if register.level != Level::Element {
            register.offset = fresh(bytes);
        }
    }

    let ops = || passes.iter().flat_map(|pass| &pass.element_ops).enumerate();
    let mut last_use = vec![None; registers.len()];
    for (time, op) in ops() {
        op.args().into_iter().for_each(|arg| last_use[arg] = Some(time));
    }
    let mut dead: Vec<usize> = Vec::new();
    for (time, op) in ops() {
        // The result is placed before the arguments die, so it never overlaps them.
        if let Op::Set(result, _) = *op
            && registers[result].level == Level::Element
        {
            registers[result].offset = match dead.iter().rposition(|&r| sizes[r] == sizes[result]) {
                Some(position) => registers[dead.remove(position)].offset,
                None => fresh(sizes[result]),
            };
        }
        for arg in op.args() {
            let dies = last_use[arg].take_if(|last| *last == time).is_some();
            if dies && registers[arg].level == Level::Element {
                dead.push(arg);
            }
        }
    }
}
