//! Memory planning: packs temporaries and workspaces into one arena, sharing memory where lifetimes
//! do not overlap. Here each takes 1024 bytes:
//!
//! ```text
//! a = x w          a at offset 0
//! b = a v          b at offset 1024
//! c = b u      →   c at offset 0, since a is dead
//! d = exp(c)       d at offset 0, written over c
//! y = d t
//! ```

use std::cmp::Reverse;

use crate::kernel::{Instr, Kernel, StoreKind};
use crate::plan::{
    Action, BUFFER_ALIGNMENT, Matmul, Matrix, POISON, Place, Region, Step, Temporary, Workspace,
};
use crate::{Result, Target};

/// Memory that is in use from the step `first` to the step `last`.
#[derive(Clone, Copy)]
struct Block {
    bytes: usize,
    first: usize,
    last: usize,
    /// The block whose memory this one takes over, which may be itself.
    owner: usize,
    offset: usize,
}

/// Moves each `Region::Arena(i)`, a temporary of `temporaries[i]` bytes, into the first arena, and
/// returns that arena's size and contents.
pub(super) fn place(
    steps: &mut Vec<Step>,
    mut temporaries: Vec<usize>,
    target: &dyn Target,
) -> Result<(usize, Vec<Temporary>)> {
    for step in steps.iter_mut() {
        let bytes = target.workspace_bytes(&step.action)?;
        if bytes > 0 {
            let place = Place { region: Region::Arena(temporaries.len()), offset: 0 };
            step.workspace = Some(Workspace { place, bytes });
            temporaries.push(bytes);
        }
    }
    let mut blocks = lifetimes(steps, &temporaries);
    keep_while_under_way(&mut blocks, steps);
    for (position, step) in steps.iter().enumerate() {
        match &step.action {
            Action::Kernel { kernel, places } => {
                overwrite_dying_operands(&mut blocks, position, kernel, places);
            }
            Action::Matmul(matmul) => overwrite_dying_addend(&mut blocks, position, matmul),
            _ => {}
        }
    }
    let size = pack(&mut blocks, target.page_bytes());
    for place in steps.iter_mut().flat_map(Step::places_mut) {
        if let Region::Arena(block) = place.region {
            let offset = blocks[blocks[block].owner].offset + place.offset;
            *place = Place { region: Region::Arena(0), offset };
        }
    }
    if cfg!(debug_assertions) {
        poison_freed_blocks(steps, &blocks);
    }
    let owners = blocks.iter().enumerate().filter(|(id, block)| block.owner == *id);
    let contents =
        owners.map(|(_, &Block { bytes, first, last, .. })| Temporary { bytes, first, last });
    Ok((size, contents.collect()))
}

fn lifetimes(steps: &mut [Step], temporaries: &[usize]) -> Vec<Block> {
    // One that no step touches has no owner, and so takes no memory.
    let unused = |&bytes| Block { bytes, first: usize::MAX, last: 0, owner: usize::MAX, offset: 0 };
    let mut blocks: Vec<Block> = temporaries.iter().map(unused).collect();
    for (position, step) in steps.iter_mut().enumerate() {
        for place in step.places_mut() {
            if let Region::Arena(block) = place.region {
                blocks[block].first = blocks[block].first.min(position);
                blocks[block].last = position;
                blocks[block].owner = block;
            }
        }
    }
    blocks
}

/// A collective runs beside the steps after it, which would have to wait if they took its input's
/// memory. So that stays until the result is used, or until the next sum over the ranks sets out.
fn keep_while_under_way(blocks: &mut [Block], steps: &mut [Step]) {
    // The block of an input, the region of its result, and whether that is a sum.
    let mut under_way: Vec<(usize, Region, bool)> = Vec::new();
    for (position, step) in steps.iter_mut().enumerate() {
        let collective = step.action.collective();
        let starts_sum = collective.is_some_and(|(op, _)| op.reduces());
        under_way.retain(|&(input, result, is_sum)| {
            blocks[input].last = blocks[input].last.max(position);
            !(is_sum && starts_sum) && step.places_mut().all(|place| place.region != result)
        });
        if let Some((op, [Place { region: Region::Arena(input), .. }, output])) = collective {
            under_way.push((input, output.region, op.reduces()));
        }
    }
}

/// Lets a result take the memory of an operand that the kernel is the last to read, element for
/// element. A loss's gradient thus replaces the logits, the largest tensor of a step.
fn overwrite_dying_operands(blocks: &mut [Block], step: usize, kernel: &Kernel, places: &[Place]) {
    let block_of = |operand: usize| match places[operand].region {
        Region::Arena(block) => Some(block),
        _ => None,
    };
    let is_alone =
        |operand: usize| places.iter().filter(|p| p.region == places[operand].region).count() == 1;
    for store in kernel.stores.iter().filter(|store| store.kind == StoreKind::Element) {
        let Some(new) = block_of(store.operand) else { continue };
        if blocks[new].first != step || !is_alone(store.operand) {
            continue;
        }
        let stored = &kernel.operands[store.operand];
        let old = kernel.body.iter().find_map(|(_, instr)| {
            let Instr::Load(operand) = *instr else { return None };
            let old = blocks[block_of(operand)?].owner;
            let loaded = &kernel.operands[operand];
            let coincides = loaded.access == stored.access
                && loaded.dtype.size() == stored.dtype.size()
                && places[operand].offset == places[store.operand].offset
                && blocks[old].bytes == blocks[new].bytes;
            let is_free =
                blocks[old].last == step && is_alone(operand) && !kernel.gathers_from(operand);
            (coincides && is_free && blocks[new].last > step).then_some(old)
        });
        if let Some(old) = old {
            blocks[new].owner = old;
            blocks[old].last = blocks[new].last;
        }
    }
}

/// Has a matmul add in place to an addend that nothing else needs.
fn overwrite_dying_addend(blocks: &mut [Block], step: usize, matmul: &Matmul) {
    let Matmul { a, b, bias, addend: Some(addend), output, .. } = *matmul else { return };
    let (Region::Arena(old), Region::Arena(new)) = (addend.place.region, output.place.region)
    else {
        return;
    };
    let old = blocks[old].owner;
    let place = Place { region: output.place.region, ..addend.place };
    let coincides = Matrix { place, ..addend } == output && blocks[old].bytes == blocks[new].bytes;
    let is_factor = [a.place, b.place]
        .into_iter()
        .chain(bias)
        .any(|place| matches!(place.region, Region::Arena(block) if blocks[block].owner == old));
    let takes_over =
        blocks[old].last == step && blocks[new].first == step && blocks[new].last > step;
    if coincides && takes_over && !is_factor {
        blocks[new].owner = old;
        blocks[old].last = blocks[new].last;
    }
}

/// Largest first, each at the lowest offset that is free for its whole life.
fn pack(blocks: &mut [Block], page_bytes: Option<usize>) -> usize {
    let mut by_size: Vec<usize> = (0..blocks.len()).filter(|&id| blocks[id].owner == id).collect();
    by_size.sort_by_key(|&id| (Reverse(blocks[id].bytes), blocks[id].first));
    let end = |block: &Block| (block.offset + block.bytes).next_multiple_of(BUFFER_ALIGNMENT);
    let mut by_offset: Vec<Block> = Vec::with_capacity(by_size.len());
    for id in by_size {
        let block = &mut blocks[id];
        let (first, last) = (block.first, block.last);
        for other in by_offset.iter().filter(|other| other.first <= last && first <= other.last) {
            if block.offset + block.bytes <= other.offset {
                break;
            }
            block.offset = block.offset.max(end(other));
            if let Some(page) = page_bytes
                && block.offset % page + block.bytes > page
            {
                block.offset = block.offset.next_multiple_of(page);
            }
        }
        by_offset.insert(by_offset.partition_point(|other| other.offset < block.offset), *block);
    }
    by_offset.iter().map(end).max().unwrap_or(0)
}

/// Turns a read of dead memory into NaN, which no test overlooks.
fn poison_freed_blocks(steps: &mut Vec<Step>, blocks: &[Block]) {
    let mut fills: Vec<Vec<Action>> = vec![Vec::new(); steps.len()];
    for (_, block) in blocks.iter().enumerate().filter(|(id, block)| block.owner == *id) {
        let to = Place { region: Region::Arena(0), offset: block.offset };
        fills[block.last].push(Action::Fill { to, bytes: block.bytes, byte: POISON });
    }
    for (step, fills) in std::mem::take(steps).into_iter().zip(fills) {
        let source = step.source;
        steps.push(step);
        steps.extend(fills.into_iter().map(|fill| Step::new(fill, source)));
    }
}
