//! Has the backward pass read a ReLU's mask off the ReLU's result, where that is kept anyway.
//!
//! ```text
//! m = x <= 0                  m = x <= 0             m is no longer kept
//! y = select(m, 0, x)         y = select(m, 0, x)
//! ...                     →   ...
//! dw = yᵀ dz                  dw = yᵀ dz
//! dx = select(m, 0, dy)       dx = select(y <= 0, 0, dy)
//! ```

use rustc_hash::FxHashMap;

use super::flow::{Flow, Home, Map, Read, Value, ValueId, Work};
use crate::ops::BinaryOp;

pub(super) fn read_off_results(old: Flow) -> Flow {
    let mut is_kept = vec![false; old.values.len()];
    let late_reads = old.values.iter().filter(|it| it.source.backward).flat_map(|it| &it.reads);
    late_reads.for_each(|read| is_kept[read.value] = !old.values[read.value].source.backward);
    // The result of each kept mask, where that is kept too.
    let mut results: FxHashMap<ValueId, ValueId> = FxHashMap::default();
    for result in (0..old.values.len()).filter(|&id| is_kept[id]) {
        if let Some(mask) = mask_of(&old, result)
            && is_kept[mask]
        {
            results.insert(mask, result);
        }
    }
    if results.is_empty() {
        return old;
    }
    let mut new = Flow::default();
    let mut renamed: Vec<ValueId> = Vec::with_capacity(old.values.len());
    for (id, value) in old.values.iter().enumerate() {
        let mut value = value.clone();
        for read in &mut value.reads {
            read.value = match results.get(&read.value) {
                Some(&result) if value.source.backward && result < id => {
                    let mask = &new.values[renamed[read.value]];
                    let mut copy = Value { home: Home::Free, source: value.source, ..mask.clone() };
                    copy.reads[0] = Read::whole(renamed[result], copy.len);
                    new.push(copy)
                }
                _ => renamed[read.value],
            };
        }
        renamed.push(new.push(value));
    }
    new.pruned()
}

/// The mask `x <= floor`, if `result` selects the floor where it holds and `x` elsewhere. Then
/// `result <= floor` is the same mask.
fn mask_of(flow: &Flow, result: ValueId) -> Option<ValueId> {
    let value = &flow.values[result];
    let (Work::Map(Map::Select), [mask, floor, x]) = (&value.work, &value.reads[..]) else {
        return None;
    };
    let test = &flow.values[mask.value];
    let fits = matches!(test.work, Work::Map(Map::Binary(BinaryOp::Le)))
        && flow.is_whole(mask)
        && test.reads.iter().eq([x, floor])
        && [x, floor].iter().all(|read| flow.values[read.value].dtype == value.dtype);
    fits.then_some(mask.value)
}
