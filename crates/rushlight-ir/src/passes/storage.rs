//! Buffer assignment: gives each stored value a buffer and a layout in it.
//!
//! A value lies in its [`Home`], or else in a temporary of its own. A temporary's rows are padded
//! if a matmul touches them and their length is awkward, here to a multiple of 128 bytes:
//!
//! ```text
//! logits: bf16 [rows, 50257]   →   temporary 0, with rows 50304 elements apart
//! loss: an output                  output 0
//! ```

use smallvec::smallvec;

use super::flow::{Flow, Home, Read, ValueId, Work};
use super::fuse::Groups;
use super::operands::MatrixStrides;
use crate::backend::Limits;
use crate::layout::{Axis, Layout};
use crate::plan::{Place, Region, SCALAR_SLOT_BYTES};

/// Matmuls are several times slower on rows whose bytes are no multiple of this.
const FAST_ROW_BYTES: usize = 16;

/// Until the arena is laid out, `Region::Arena(i)` stands for the temporary `i`.
pub(super) struct Storage {
    slots: Vec<Option<Slot>>,
    /// The size of each temporary.
    temporaries: Vec<usize>,
}

#[derive(Clone)]
struct Slot {
    start: Place,
    layout: Layout,
    element_bytes: usize,
}

impl Storage {
    pub fn assign(flow: &Flow, groups: &Groups, limits: &Limits) -> Storage {
        let mut storage = Storage { slots: vec![None; flow.values.len()], temporaries: Vec::new() };
        let start_of = |region| Place { region, offset: 0 };
        // Backwards, so that a value is placed before those that live within it.
        for (id, value) in flow.values.iter().enumerate().rev() {
            if value.len == 0 || !groups.is_stored(flow, id) {
                continue;
            }
            let element_bytes = value.dtype.size();
            let mut layout = Read::whole(id, value.len).layout;
            let start = match (&value.work, &value.home) {
                (&Work::Input(input), _) | (_, &Home::Variable(input)) => {
                    start_of(Region::Input(input))
                }
                (Work::Scalar(slot), _) => {
                    Place { region: Region::Scalars, offset: slot * SCALAR_SLOT_BYTES }
                }
                (_, Home::Output(output)) => start_of(Region::Output(*output)),
                // A part of an attention's gradient outlives a reader that nothing needs.
                (_, Home::Within(within)) if !groups.readers[id].is_empty() => {
                    layout = within.clone();
                    storage.slot(groups.readers[id][0].0).start
                }
                (_, home) => {
                    if *home == Home::Free {
                        layout = padded(flow, groups, id, limits).unwrap_or(layout);
                    }
                    let elements = layout.axes.first().map_or(1, |rows| rows.size * rows.stride);
                    storage.temporaries.push(elements * element_bytes);
                    start_of(Region::Arena(storage.temporaries.len() - 1))
                }
            };
            storage.slots[id] = Some(Slot { start, layout, element_bytes });
        }
        storage
    }

    pub fn into_temporaries(self) -> Vec<usize> {
        self.temporaries
    }

    /// The address of the first element that `read` reaches, and the positions from there.
    pub fn locate(&self, read: &Read) -> (Place, Layout) {
        let slot = self.slot(read.value);
        let layout = slot.layout.after(&read.layout).expect("the storage suits its readers");
        let offset = slot.start.offset + layout.offset * slot.element_bytes;
        (Place { offset, ..slot.start }, Layout { offset: 0, ..layout })
    }

    /// [`Storage::locate`] for all of a value.
    pub fn locate_whole(&self, id: ValueId) -> (Place, Layout) {
        let slot = self.slot(id);
        let offset = slot.start.offset + slot.layout.offset * slot.element_bytes;
        (Place { offset, ..slot.start }, Layout { offset: 0, ..slot.layout.clone() })
    }

    fn slot(&self, id: ValueId) -> &Slot {
        self.slots[id].as_ref().expect("the value is stored")
    }
}

/// A layout with a gap after each row, if a matmul gains from one and all steps can work with it.
fn padded(flow: &Flow, groups: &Groups, id: ValueId, limits: &Limits) -> Option<Layout> {
    let value = &flow.values[id];
    let row_of_reader = |&(reader, position): &(ValueId, usize)| {
        let reader = &flow.values[reader];
        let (Work::Matmul(product), 0 | 1) = (&reader.work, position) else { return None };
        Some(MatrixStrides::of(&reader.reads[position].layout, product.shapes()[position])?.pitch)
    };
    let cols = match value.work {
        Work::Matmul(product) => product.n,
        Work::Map(_) => groups.readers[id].iter().find_map(row_of_reader)?,
        _ => return None,
    };
    let row_bytes = cols * value.dtype.size();
    let is_worthwhile = !row_bytes.is_multiple_of(FAST_ROW_BYTES)
        && row_bytes >= 4 * limits.pitch_alignment
        && value.len > cols
        && value.len.is_multiple_of(cols);
    if !is_worthwhile {
        return None;
    }
    let pitch = row_bytes.next_multiple_of(limits.pitch_alignment) / value.dtype.size();
    let axes =
        smallvec![Axis { size: value.len / cols, stride: pitch }, Axis { size: cols, stride: 1 }];
    let layout = Layout { offset: 0, axes };

    if let Some(domain) = groups.domain_of(id) {
        domain.access(&layout)?;
    }
    for &(reader_id, position) in &groups.readers[id] {
        let reader = &flow.values[reader_id];
        let seen = layout.after(&reader.reads[position].layout)?;
        let suits = match (&reader.work, position) {
            (Work::Matmul(product), 0 | 1) => {
                MatrixStrides::of(&seen, product.shapes()[position]).is_some()
            }
            _ => reader.can_fuse(position) && groups.domain_of(reader_id)?.access(&seen).is_some(),
        };
        if !suits {
            return None;
        }
    }
    Some(layout)
}
