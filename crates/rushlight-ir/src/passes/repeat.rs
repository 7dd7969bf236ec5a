//! Computes trees of maps a second time, so that their results need not be kept.

use rustc_hash::FxHashMap;

use super::flow::{Flow, Home, Map, Value, ValueId, Work};
use crate::graph::Source;

/// For each root, the maps that compute it, in order. The root is the last.
pub(super) type Trees = FxHashMap<ValueId, Vec<ValueId>>;

pub(super) fn is_repeatable(value: &Value) -> bool {
    matches!(&value.work, Work::Map(map) if !matches!(map, Map::CheckIndex(_) | Map::Gather { .. }))
}

/// The flow with each tree copied once, before the first reader that takes the copy.
///
/// `takes_copy` is given a reader and a root, and `source_of_copy` that first reader and a member.
pub(super) fn with_trees_repeated(
    old: &Flow,
    trees: &Trees,
    takes_copy: impl Fn(ValueId, ValueId) -> bool,
    source_of_copy: impl Fn(&Value, &Value) -> Source,
) -> Flow {
    let mut new = Flow::default();
    let mut renamed: Vec<ValueId> = Vec::with_capacity(old.values.len());
    let mut copies: FxHashMap<ValueId, ValueId> = FxHashMap::default();
    for (id, reader) in old.values.iter().enumerate() {
        let mut value = reader.clone();
        for read in &mut value.reads {
            read.value = match trees.get(&read.value) {
                Some(tree) if takes_copy(id, read.value) => {
                    *copies.entry(read.value).or_insert_with(|| {
                        copy_tree(old, tree, &renamed, &mut new, |member| {
                            source_of_copy(reader, member)
                        })
                    })
                }
                _ => renamed[read.value],
            };
        }
        renamed.push(new.push(value));
    }
    new.pruned()
}

/// Returns the copy of the root.
fn copy_tree(
    old: &Flow,
    tree: &[ValueId],
    renamed: &[ValueId],
    new: &mut Flow,
    source_of_copy: impl Fn(&Value) -> Source,
) -> ValueId {
    let first = new.values.len();
    for member in tree.iter().map(|&id| &old.values[id]) {
        let mut copy = Value { home: Home::Free, source: source_of_copy(member), ..member.clone() };
        for read in &mut copy.reads {
            read.value = tree.binary_search(&read.value).map_or(renamed[read.value], |i| first + i);
        }
        new.push(copy);
    }
    new.values.len() - 1
}
