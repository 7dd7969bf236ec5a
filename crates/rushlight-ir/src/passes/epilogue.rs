//! Epilogue fusion: joins a matmul with the kernel that next reads its result, where the target can
//! run the two as one. The product is still stored if a later step reads it too.
//!
//! ```text
//! p = x w       →   y = gelu(x w)
//! y = gelu(p)
//! ```
//!
//! A gated activation reads both halves of a merged product. There the first half stays a plain
//! matmul, and the second is joined with the kernel:
//!
//! ```text
//! [a b] = x [wa wb]   →   a = x wa
//! y = silu(a) * b         y = silu(a) * (x wb)
//! ```

use std::sync::Arc;

use super::emit::Entry;
use super::footprint::Footprint;
use crate::Target;
use crate::kernel::{Access, Instr, Kernel, Store, StoreKind};
use crate::layout::{Axes, Axis, Layout};
use crate::plan::{Action, FusedMatmul, Matmul, Place, Region, Step};
use crate::slice::Dimension;

/// How many steps a matmul may be put off to meet its kernel.
const DISTANCE: usize = 8;

/// `Region::Arena(i)` stands for a temporary of `temporaries[i]` bytes.
pub(super) fn attach(entries: &mut Vec<Entry>, temporaries: &mut [usize], target: &dyn Target) {
    // For each temporary, the position of a step for each time that the step names it.
    let mut users: Vec<Vec<usize>> = vec![Vec::new(); temporaries.len()];
    for (position, (step, _)) in entries.iter_mut().enumerate() {
        for place in step.places_mut() {
            if let Region::Arena(temporary) = place.region {
                users[temporary].push(position);
            }
        }
    }
    let mut is_absorbed = vec![false; entries.len()];
    for first in 0..entries.len() {
        let Some(Joined { second, mut fused, rest }) = joined(entries, first, &users) else {
            continue;
        };
        let Some(sums) = partial_sums(entries, &fused, &users) else { continue };
        if !target.fuses_into_matmul(&fused) {
            continue;
        }
        let blocks = fused.matmul.m.div_ceil(FusedMatmul::BLOCK_ROWS);
        for (operand, temporary, total) in sums {
            Arc::make_mut(&mut fused.kernel).operands[operand].access.rows[0].size = blocks;
            temporaries[temporary] = blocks * fused.matmul.n * size_of::<f32>();
            let Action::Kernel { kernel, .. } = &mut entries[total].0.action else { continue };
            let kernel = Arc::make_mut(kernel);
            (kernel.rows, kernel.rows_per_block) = (blocks, Some(blocks));
            let by_block = kernel.operands.iter_mut().flat_map(|one| &mut one.access.rows);
            by_block.for_each(|axis| axis.size = blocks);
        }
        let origins = entries[first].1.clone();
        entries[second].0.action = Action::FusedMatmul(Box::new(fused));
        entries[second].1.extend(origins);
        match rest {
            Some(rest) => entries[first].0.action = Action::Matmul(rest),
            None => is_absorbed[first] = true,
        }
    }
    let mut is_absorbed = is_absorbed.into_iter();
    entries.retain(|_| is_absorbed.next() == Some(false));
}

/// A matmul and the kernel at `second` as one, but for the `rest` of the matmul.
struct Joined {
    second: usize,
    fused: FusedMatmul,
    rest: Option<Matmul>,
}

/// The matmul at `first` with the step that first reads its result.
fn joined(entries: &[Entry], first: usize, users: &[Vec<usize>]) -> Option<Joined> {
    let action = &entries[first].0.action;
    let Action::Matmul(whole @ Matmul { batch: 1, addend: None, output, .. }) = action else {
        return None;
    };
    let Place { region: region @ Region::Arena(temporary), offset: 0 } = output.place else {
        return None;
    };
    let &[writer, second, ref later @ ..] = &users[temporary][..] else { return None };
    let Action::Kernel { kernel, places } = &entries[second].0.action else { return None };
    let (own, passed) = (Footprint::of(action), entries.get(first + 1..=second)?);
    let conflicts =
        |(step, _): &Entry| own.conflicts_outside(&Footprint::of(&step.action), &[region]);
    if writer != first || passed.len() > DISTANCE || passed.iter().any(conflicts) {
        return None;
    }
    // A kernel that names the result twice may be a gate, which reads its two halves.
    let (rest, mut matmul, later) = match later {
        [again, later @ ..] if *again == second && whole.n.is_multiple_of(2) => {
            let half = whole.n / 2;
            (
                Some(whole.slice(Dimension::N, 0..half)),
                whole.slice(Dimension::N, half..whole.n),
                later,
            )
        }
        _ => (None, whole.clone(), later),
    };
    if later.contains(&second) {
        return None;
    }

    let Matmul { m, n, output, .. } = matmul;
    let (mut kernel, mut places) = (in_rows_of(kernel, m, n)?, places.clone());
    let [rows, cols] = [(m, output.pitch), (n, 1)].map(|(size, stride)| [Axis { size, stride }]);
    let operand_of = |matmul: &Matmul| {
        let operand = places.iter().position(|place| *place == matmul.output.place)?;
        let access = &kernel.operands[operand].access;
        (access.rows[..] == rows && access.cols[..] == cols).then_some(operand)
    };
    let product = operand_of(&matmul)?;
    if rest.as_ref().is_some_and(|rest| operand_of(rest).is_none()) {
        return None;
    }
    let operand = kernel.operands[product].clone();
    let value = kernel.body.iter().position(|(_, instr)| *instr == Instr::Load(product))?;
    if !later.is_empty() {
        // Later steps read the product too, so the kernel stores it for them.
        kernel.stores.push(Store { kind: StoreKind::Element, operand: places.len(), value });
        kernel.operands.push(operand);
        places.push(output.place);
    }
    (matmul.output.place, places[product]) = (FusedMatmul::NOWHERE, FusedMatmul::NOWHERE);
    let fused = FusedMatmul { matmul, kernel: Arc::new(kernel), places, product };
    Some(Joined { second, fused, rest })
}

/// `kernel` over a grid of this shape, unless it has another or reduces rows.
fn in_rows_of(kernel: &Kernel, rows: usize, cols: usize) -> Option<Kernel> {
    if kernel.rows * kernel.cols != rows * cols || kernel.reduces_rows() {
        return None;
    }
    let mut shaped = Kernel { rows, cols, ..kernel.clone() };
    if kernel.rows_per_block.is_some() {
        shaped.rows_per_block = Some(FusedMatmul::BLOCK_ROWS);
        return (kernel.rows == rows).then_some(shaped);
    }
    for access in shaped.accesses_mut().filter(|access| !access.cols.is_empty()) {
        let axes: Axes = std::mem::take(&mut access.cols);
        *access = Access::of(&Layout { offset: 0, axes }, cols)?;
    }
    Some(shaped)
}

/// For each of the kernel's partial column sums its operand, its temporary, and the step that adds
/// it up, if those can all take another number of blocks.
fn partial_sums(
    entries: &[Entry],
    fused: &FusedMatmul,
    users: &[Vec<usize>],
) -> Option<Vec<(usize, usize, usize)>> {
    let stores = fused.kernel.stores.iter().filter(|store| store.kind == StoreKind::ColumnSum);
    let partial = |&Store { operand, .. }: &Store| {
        let Region::Arena(temporary) = fused.places[operand].region else { return None };
        let &[_, total] = &users[temporary][..] else { return None };
        let Step { action: Action::Kernel { kernel, places }, .. } = &entries[total].0 else {
            return None;
        };
        let access = &fused.kernel.operands[operand].access;
        let only_adds_up = matches!(kernel.body[..], [(_, Instr::Load(loaded))]
                if places[loaded] == fused.places[operand] && kernel.operands[loaded].access == *access)
            && kernel.rows_per_block == Some(kernel.rows)
            && kernel.stores.iter().all(|store| store.kind == StoreKind::ColumnSum);
        let has_blocks = access.rows.len() == 1 && fused.matmul.m > FusedMatmul::BLOCK_ROWS;
        (only_adds_up && has_blocks).then_some((operand, temporary, total))
    };
    stores.map(partial).collect()
}
