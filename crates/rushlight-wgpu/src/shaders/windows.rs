//! Which ranges of memory a dispatch binds, and the WGSL that reaches its operands through them.
//!
//! WebGPU forbids writable bindings that overlap, and a buffer that is bound both as read-only and
//! as writable. So operands that overlap share one window, and every window is writable.

use std::ops::Range;

use rushlight_ir::DType;
use rushlight_ir::plan::{BUFFER_ALIGNMENT, Region};

use super::Binding;
use super::job::{Arg, Args, Grid, Operand};
use super::template::Template;
use super::values::type_name;

/// What divides the size of every binding and buffer.
pub(crate) const QUAD_BYTES: usize = 16;
const WORD_BYTES: usize = 4;

pub(super) struct Window<'a> {
    region: Region,
    pub bytes: Range<usize>,
    pub operands: Vec<&'a Operand>,
}

/// The windows that the workgroups of `grid` need, in the order of their first operands.
pub(super) fn windows<'a>(operands: &'a [Operand], grid: &Grid) -> Vec<Window<'a>> {
    let mut windows: Vec<Window> = Vec::new();
    for operand in operands {
        let Range { start, end } = operand.bytes(grid);
        let bytes = start - start % BUFFER_ALIGNMENT..end.next_multiple_of(QUAD_BYTES);
        let mut new = Window { region: operand.place.region, bytes, operands: vec![operand] };
        let mut position = windows.len();
        while let Some(found) = windows.iter().position(|window| window.overlaps(&new)) {
            let old = windows.remove(found);
            new.bytes = old.bytes.start.min(new.bytes.start)..old.bytes.end.max(new.bytes.end);
            new.operands.extend(old.operands);
            position = position.min(found);
        }
        windows.insert(position, new);
    }
    windows
}

impl Window<'_> {
    fn overlaps(&self, other: &Window) -> bool {
        self.region == other.region
            && self.bytes.start < other.bytes.end
            && other.bytes.start < self.bytes.end
    }

    pub fn pages(&self, page_bytes: usize) -> Range<usize> {
        self.bytes.start / page_bytes..self.bytes.end.div_ceil(page_bytes)
    }

    /// Appends the window's bindings, its arguments and its WGSL to those of a dispatch.
    pub fn bind(
        &self,
        page_bytes: usize,
        bindings: &mut Vec<Binding>,
        args: &mut Args,
        code: &mut String,
    ) {
        let unit_bytes = |operand: &&Operand| match operand.unit {
            1 => WORD_BYTES,
            unit => unit * operand.dtype.size(),
        };
        let written = self.operands.iter().filter(|operand| operand.is_written);
        let is_atomic =
            written.clone().any(|operand| operand.unit * operand.dtype.size() < WORD_BYTES);
        // A store to part of a cell may write all of it, so no cell is wider than a writer's unit.
        let widest = self.operands.iter().map(unit_bytes).max().unwrap_or(WORD_BYTES);
        let cell_bytes = written.map(unit_bytes).min().unwrap_or(widest);
        let words = cell_bytes / WORD_BYTES;
        let value = if words == 1 { "u32".into() } else { format!("vec{words}u") };

        let (id, pages) = (bindings.len(), self.pages(page_bytes));
        for (number, page) in pages.clone().enumerate() {
            let offset = self.bytes.start.saturating_sub(page * page_bytes);
            let bytes = page_bytes.min(self.bytes.end - page * page_bytes) - offset;
            bindings.push(Binding { region: self.region, page, offset, bytes });
            if page + 1 < pages.end {
                args.add(format!("cells_{id}_{number}"), Arg::Size(bytes / cell_bytes));
            }
        }
        *code += &Template::default()
            .set("W", id)
            .set("BINDING", id + 1)
            .set("PAGES", pages.len())
            .set("LAST", pages.len() - 1)
            .set("VALUE", &value)
            .set("CELL", if is_atomic { "atomic<u32>" } else { &value })
            .set("ATOMIC", is_atomic)
            .set("WORDS", words)
            .expand(include_str!("wgsl/window.wgsl"));

        for operand in &self.operands {
            let size = operand.dtype.size();
            // The operand may start before the window, in which case its positions wrap around.
            let start = ((operand.place.offset / size) as u32)
                .wrapping_sub((self.bytes.start / size) as u32);
            args.add(format!("start_{}", operand.name), Arg::Bits(start));
            *code += &Template::default()
                .set("NAME", &operand.name)
                .set("W", id)
                .set("DTYPE", operand.dtype)
                .set("TYPE", type_name(operand.dtype.class()))
                .set("WIDE", operand.dtype == DType::I64)
                .set("NARROW", size < 4)
                .set("PER_WORD", 4 / size)
                .set("BITS", 8 * size)
                .set("MASK", if size == 1 { "0xff" } else { "0xffff" })
                .set("ALIGNED", operand.unit > 1)
                .set("IN_PAIRS", operand.unit > 1 && size == 2)
                .set("RAGGED", operand.is_ragged)
                .expand(include_str!("wgsl/operand.wgsl"));
        }
    }
}
