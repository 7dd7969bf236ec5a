//! Has the kernel that writes a matrix find its largest magnitude, which saves the narrowing a pass.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::lines::Lines;
use crate::DType;
use crate::kernel::{Access, Operand, Store, StoreKind};
use crate::layout::Axes;
use crate::passes::emit::Entry;
use crate::passes::footprint::Footprint;
use crate::plan::{Action, Narrowing, Place, Region, Step};

const PARTS_BYTES: usize = Narrowing::PARTS * size_of::<f32>();

/// The parts of all matrices lie in one temporary, so that one step clears them.
pub(super) fn find_in_writers(entries: &mut Vec<Entry>, temporaries: &mut Vec<usize>) {
    let mut next = Place { region: Region::Arena(temporaries.len()), offset: 0 };
    let mut writers: FxHashMap<Region, Vec<(usize, Footprint)>> = FxHashMap::default();
    let mut first = entries.len();
    for position in 0..entries.len() {
        let (earlier, [(step, _), ..]) = entries.split_at_mut(position) else { break };
        if let Action::Narrow(narrowing) = &mut step.action {
            let (read, matrix) = (Footprint::read_by(narrowing), Lines::of(narrowing));
            let mut all = writers.get(&matrix.place.region).into_iter().flatten();
            if let Some(&(writer, _)) = all.rfind(|(_, footprint)| footprint.conflicts(&read))
                && let Some(scaling) = &mut narrowing.scaling
                && add_search(&mut earlier[writer].0.action, &matrix, next)
            {
                scaling.largest = Some(next);
                next.offset += PARTS_BYTES;
                first = first.min(writer);
            }
        }
        let footprint = Footprint::of(&step.action);
        for (region, _) in footprint.regions().filter(|&(_, is_written)| is_written) {
            writers.entry(region).or_default().push((position, footprint.clone()));
        }
    }
    if let Some((writer, origins)) = entries.get(first) {
        temporaries.push(next.offset);
        let clear = Action::Fill { to: Place { offset: 0, ..next }, bytes: next.offset, byte: 0 };
        entries.insert(first, (Step::new(clear, writer.source), origins.clone()));
    }
}

/// Fails unless `writer` is a kernel with one store of the whole `matrix`.
fn add_search(writer: &mut Action, matrix: &Lines, parts: Place) -> bool {
    let Action::Kernel { kernel, places } = writer else { return false };
    let is_whole = |store: &&Store| {
        let operand = &kernel.operands[store.operand];
        store.kind == StoreKind::Element
            && operand.dtype == DType::BF16
            && matrix.is_all_of(places[store.operand], &operand.access)
    };
    let Some(&Store { value, .. }) = kernel.stores.iter().find(is_whole) else { return false };
    let (kernel, access) = (Arc::make_mut(kernel), Access { rows: Axes::new(), cols: Axes::new() });
    kernel.stores.push(Store { kind: StoreKind::Largest, operand: places.len(), value });
    kernel.operands.push(Operand { dtype: DType::F32, access, alignment: DType::F32.size() });
    places.push(parts);
    true
}
