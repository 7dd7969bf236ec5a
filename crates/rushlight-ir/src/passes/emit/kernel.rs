//! Writes a group of maps and reductions as one kernel, computing nothing twice.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::Class;
use crate::kernel::{self, Access, Instr, Kernel, Operand, Store, StoreKind};
use crate::layout::Layout;
use crate::passes::flow::{Flow, Map, Read, Value, ValueId, Work};
use crate::passes::fuse::{Domain, GroupId, Groups};
use crate::passes::storage::Storage;
use crate::plan::{Action, Place};

pub(super) fn action(flow: &Flow, groups: &Groups, group: GroupId, storage: &Storage) -> Action {
    let domain = groups.domains[group].expect("the group is a kernel");
    let mut writer = Writer {
        flow,
        storage,
        domain,
        kernel: Kernel {
            rows: domain.rows(),
            cols: domain.cols,
            rows_per_block: domain.rows_per_block,
            operands: Vec::new(),
            body: Vec::new(),
            stores: Vec::new(),
        },
        places: Vec::new(),
        numbered: FxHashMap::default(),
        results: FxHashMap::default(),
    };
    let mut stored = Vec::new();
    for &id in &groups.members[group] {
        let unrounded = writer.member(id);
        if groups.is_stored(flow, id) {
            stored.push((id, unrounded));
        }
    }
    if let [(id, result)] = stored[..] {
        let (to, layout) = storage.locate_whole(id);
        let is_zero =
            matches!(writer.kernel.body[..], [(_, Instr::Const(value))] if value.is_zero());
        if is_zero && result == 0 && layout.is_contiguous() {
            return Action::Fill {
                to,
                bytes: layout.len() * flow.values[id].dtype.size(),
                byte: 0,
            };
        }
    }
    stored.into_iter().for_each(|(id, result)| writer.store(id, result));
    // A value that is only stored needs no rounding of its own.
    writer.kernel.remove_unused();
    Action::Kernel { kernel: Arc::new(writer.kernel), places: writer.places }
}

struct Writer<'a> {
    flow: &'a Flow,
    storage: &'a Storage,
    domain: Domain,
    kernel: Kernel,
    places: Vec<Place>,
    numbered: FxHashMap<(Class, Instr), kernel::Value>,
    /// Each member so far, rounded to its type.
    results: FxHashMap<ValueId, kernel::Value>,
}

impl Writer<'_> {
    /// Computes a member, and returns it as a store takes it: stores round by themselves.
    fn member(&mut self, id: ValueId) -> kernel::Value {
        let value = &self.flow.values[id];
        let unrounded = self.compute(value);
        let rounded = if value.dtype.is_narrow() && !self.is_exact(value) {
            self.push(value.dtype.class(), Instr::Convert(unrounded, value.dtype))
        } else {
            unrounded
        };
        self.results.insert(id, rounded);
        unrounded
    }

    fn compute(&mut self, value: &Value) -> kernel::Value {
        let class = value.dtype.class();
        let mut arg = |position: usize| self.read(&value.reads[position]);
        let instr = match &value.work {
            Work::ColumnSum { .. } => return arg(0),
            Work::RowReduce { op, .. } => Instr::Reduce(*op, arg(0)),
            Work::Map(Map::Const(literal)) => Instr::Const(*literal),
            Work::Map(Map::Index(layout)) => {
                Instr::Index { offset: layout.offset, access: self.access(layout) }
            }
            Work::Map(Map::Unary(op)) => Instr::Unary(*op, arg(0)),
            Work::Map(Map::Binary(op)) => Instr::Binary(*op, arg(0), arg(1)),
            Work::Map(Map::Select) => Instr::Select(arg(0), arg(1), arg(2)),
            Work::Map(Map::Random) => Instr::Random { key: arg(0), index: arg(1) },
            Work::Map(Map::CheckIndex(limit)) => Instr::CheckIndex { index: arg(0), limit: *limit },
            &Work::Map(Map::Gather { stride, limit }) => {
                let index = arg(1);
                Instr::Gather { operand: self.loaded(&value.reads[0]), index, stride, limit }
            }
            Work::Map(Map::Cast) => {
                let source = arg(0);
                if self.kernel.body[source].0 == class {
                    return source;
                }
                Instr::Convert(source, value.dtype)
            }
            _ => unreachable!("a kernel holds maps and reductions"),
        };
        self.push(class, instr)
    }

    /// Whether the value's type holds its result without rounding.
    fn is_exact(&self, value: &Value) -> bool {
        let dtype_of = |read: &Read| self.flow.values[read.value].dtype;
        match value.work {
            Work::Map(Map::Const(_) | Map::Gather { .. }) => true,
            Work::Map(Map::Select) => {
                value.reads[1..].iter().all(|read| dtype_of(read) == value.dtype)
            }
            Work::Map(Map::Cast) => {
                let source = dtype_of(&value.reads[0]);
                source == value.dtype || source.class() != value.dtype.class()
            }
            _ => false,
        }
    }

    fn read(&mut self, read: &Read) -> kernel::Value {
        if let Some(&result) = self.results.get(&read.value) {
            return result;
        }
        let operand = self.loaded(read);
        self.push(self.kernel.operands[operand].dtype.class(), Instr::Load(operand))
    }

    fn loaded(&mut self, read: &Read) -> usize {
        let (place, layout) = self.storage.locate(read);
        let operand = Operand::at(place, self.flow.values[read.value].dtype, self.access(&layout));
        let mut known = self.kernel.operands.iter().zip(&self.places);
        known
            .position(|known| known == (&operand, &place))
            .unwrap_or_else(|| self.bind(operand, place))
    }

    fn store(&mut self, id: ValueId, result: kernel::Value) {
        let value = &self.flow.values[id];
        let (place, layout) = self.storage.locate_whole(id);
        let (kind, access) = match value.work {
            Work::ColumnSum { cols, .. } => {
                let (rows, cols) = layout.split(cols).expect("partial sums are dense");
                (StoreKind::ColumnSum, Access { rows, cols })
            }
            _ if value.len == self.domain.len => (StoreKind::Element, self.access(&layout)),
            _ => (StoreKind::Row, self.access(&layout)),
        };
        let operand = self.bind(Operand::at(place, value.dtype, access), place);
        self.kernel.stores.push(Store { kind, operand, value: result });
    }

    fn access(&self, layout: &Layout) -> Access {
        self.domain.access(layout).expect("fusion has checked the layout")
    }

    fn bind(&mut self, operand: Operand, place: Place) -> usize {
        self.kernel.operands.push(operand);
        self.places.push(place);
        self.places.len() - 1
    }

    fn push(&mut self, class: Class, instr: Instr) -> kernel::Value {
        *self.numbered.entry((class, instr)).or_insert_with_key(|entry| {
            self.kernel.body.push(entry.clone());
            self.kernel.body.len() - 1
        })
    }
}
