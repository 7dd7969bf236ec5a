//! Epilogue fusion: joins a matmul with the kernels that next read its result, where the target can
//! run them as one. The product is still stored if a later step reads it too.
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
//!
//! Several kernels may share out the columns, and one may read them in pairs, as rotary positions do:
//!
//! ```text
//! [q k v] = x w
//! q' = rotate(q)   →   [q' k' v] = [rotate rotate keep](x w)
//! k' = rotate(k)
//! ```

mod columns;

use std::sync::Arc;

use self::columns::{epilogue_of, idle_epilogue, keep_columns, may_touch};
use super::emit::Entry;
use super::footprint::{Footprint, users_of_temporaries};
use crate::Target;
use crate::kernel::{Instr, Store, StoreKind};
use crate::plan::{Action, Epilogue, FusedMatmul, Matmul, Place, Region, Step};
use crate::slice::Dimension;

/// How many steps a matmul may be put off to meet its kernels.
const DISTANCE: usize = 8;

/// `Region::Arena(i)` stands for a temporary of `temporaries[i]` bytes.
pub(super) fn attach(entries: &mut Vec<Entry>, temporaries: &mut [usize], target: &dyn Target) {
    let users = users_of_temporaries(entries, temporaries.len());
    let mut is_absorbed = vec![false; entries.len()];
    for first in 0..entries.len() {
        let Some(Joined { kernels, mut fused, rest }) = joined(entries, first, &users) else {
            continue;
        };
        let Some(sums) = partial_sums(entries, &fused, &users) else { continue };
        if kernels.iter().any(|&it| is_absorbed[it]) || !target.fuses_into_matmul(&fused) {
            continue;
        }
        let blocks = fused.matmul.m.div_ceil(FusedMatmul::BLOCK_ROWS);
        for (operand, temporary, total) in sums {
            let own = Arc::make_mut(&mut fused.epilogues[0].kernel);
            own.operands[operand].access.rows[0].size = blocks;
            temporaries[temporary] = blocks * own.cols * size_of::<f32>();
            let Action::Kernel { kernel, .. } = &mut entries[total].0.action else { continue };
            let kernel = Arc::make_mut(kernel);
            (kernel.rows, kernel.rows_per_block) = (blocks, Some(blocks));
            let by_block = kernel.operands.iter_mut().flat_map(|one| &mut one.access.rows);
            by_block.for_each(|axis| axis.size = blocks);
        }
        let (&last, earlier) = kernels.split_last().expect("a kernel was joined");
        entries[last].0.action = Action::FusedMatmul(Box::new(fused));
        for &position in earlier.iter().chain([&first]) {
            let origins = entries[position].1.clone();
            entries[last].1.extend(origins);
            is_absorbed[position] = true;
        }
        if let Some(rest) = rest {
            (entries[first].0.action, is_absorbed[first]) = (Action::Matmul(rest), false);
        }
    }
    let mut is_absorbed = is_absorbed.into_iter();
    entries.retain(|_| is_absorbed.next() == Some(false));
}

/// A matmul and the steps at the positions `kernels` as one, but for the `rest` of the matmul.
struct Joined {
    kernels: Vec<usize>,
    fused: FusedMatmul,
    rest: Option<Matmul>,
}

/// The matmul at `first` with the steps that first read its result.
fn joined(entries: &[Entry], first: usize, users: &[Vec<usize>]) -> Option<Joined> {
    let action = |position: usize| &entries[position].0.action;
    let Action::Matmul(whole @ Matmul { batch: 1, addend: None, output, .. }) = action(first)
    else {
        return None;
    };
    let Place { region: region @ Region::Arena(temporary), offset: 0 } = output.place else {
        return None;
    };
    let mut users = users[temporary].clone();
    users.dedup();
    let (&writer, readers) = users.split_first()?;
    if writer != first {
        return None;
    }
    let (mut matmul, rest) = match halves_for_gate(whole, action(*readers.first()?)) {
        Some([left, right]) => (right, Some(left)),
        None => (whole.clone(), None),
    };

    let mut epilogues: Vec<Epilogue> = Vec::new();
    for &reader in readers.iter().take_while(|&&reader| reader - first <= DISTANCE) {
        // The matmul and the kernels so far are put off until this one.
        let may_wait = |&position: &usize| {
            let own = Footprint::of(action(position));
            (position + 1..=reader)
                .all(|it| !own.conflicts_outside(&Footprint::of(action(it)), &[region]))
        };
        let Some(next) = epilogue_of(action(reader), &matmul, rest.as_ref()) else { break };
        let overlaps = |it: &Epilogue| {
            it.columns.start < next.columns.end && next.columns.start < it.columns.end
        };
        if epilogues.iter().any(overlaps) || !users[..=epilogues.len()].iter().all(may_wait) {
            break;
        }
        epilogues.push(next);
    }
    let (kernels, later) = readers.split_at(epilogues.len());
    let taken: usize = epilogues.iter().map(|it| it.columns.len()).sum();
    if 2 * taken <= matmul.n {
        return None;
    }

    let mut epilogues = with_gaps_filled(epilogues, &matmul);
    for epilogue in &mut epilogues {
        if later.iter().any(|&it| may_touch(action(it), &matmul, &epilogue.columns)) {
            keep_columns(epilogue);
        }
        for &product in &epilogue.products {
            epilogue.places[product] = FusedMatmul::NOWHERE;
        }
    }
    matmul.output.place = FusedMatmul::NOWHERE;
    Some(Joined { kernels: kernels.to_vec(), fused: FusedMatmul { matmul, epilogues }, rest })
}

/// The two halves of a product, if `reader` takes a column of each at a time.
fn halves_for_gate(whole: &Matmul, reader: &Action) -> Option<[Matmul; 2]> {
    let Epilogue { products, run, .. } = epilogue_of(reader, whole, None)?;
    let halves = || [0..run, run..whole.n].map(|half| whole.slice(Dimension::N, half));
    (products.len() == 2 && 2 * run == whole.n).then(halves)
}

fn with_gaps_filled(mut epilogues: Vec<Epilogue>, matmul: &Matmul) -> Vec<Epilogue> {
    epilogues.sort_by_key(|it| it.columns.start);
    let ends = [0].into_iter().chain(epilogues.iter().map(|it| it.columns.end));
    let starts = epilogues.iter().map(|it| it.columns.start).chain([matmul.n]);
    let gaps = Vec::from_iter(ends.zip(starts).filter(|(end, start)| end < start));
    epilogues.extend(gaps.into_iter().map(|(end, start)| idle_epilogue(matmul, end..start)));
    epilogues.sort_by_key(|it| it.columns.start);
    epilogues
}

/// For each of the kernel's partial column sums its operand, its temporary, and the step that adds
/// it up, if those can all take another number of blocks. Only a lone epilogue may have any.
fn partial_sums(
    entries: &[Entry],
    fused: &FusedMatmul,
    users: &[Vec<usize>],
) -> Option<Vec<(usize, usize, usize)>> {
    let [Epilogue { kernel: own, places: own_places, .. }] = &fused.epilogues[..] else {
        return fused.epilogues.iter().all(|it| it.kernel.rows_per_block.is_none()).then(Vec::new);
    };
    let stores = own.stores.iter().filter(|store| store.kind == StoreKind::ColumnSum);
    let partial = |&Store { operand, .. }: &Store| {
        let Region::Arena(temporary) = own_places[operand].region else { return None };
        let &[_, total] = &users[temporary][..] else { return None };
        let Step { action: Action::Kernel { kernel, places }, .. } = &entries[total].0 else {
            return None;
        };
        let access = &own.operands[operand].access;
        let only_adds_up = matches!(kernel.body[..], [(_, Instr::Load(loaded))]
                if places[loaded] == own_places[operand] && kernel.operands[loaded].access == *access)
            && kernel.rows_per_block == Some(kernel.rows)
            && kernel.stores.iter().all(|store| store.kind == StoreKind::ColumnSum);
        let has_blocks = access.rows.len() == 1 && fused.matmul.m > FusedMatmul::BLOCK_ROWS;
        (only_adds_up && has_blocks).then_some((operand, temporary, total))
    };
    stores.map(partial).collect()
}
