//! Moves the work of a narrowing into the kernel that writes its matrix.
//!
//! That kernel finds the largest magnitude, which saves a pass. It also rounds, by the scale of the
//! plan's last run. Scales are so coarse that this guess is mostly right, and the narrowing then
//! only turns the codes, if even that. After a wrong guess it rounds the matrix itself, so no result
//! depends on the last run:
//!
//! ```text
//! x = gelu(p)          x, largest, x8 = gelu(p), rounded by the guess
//! x8 = narrow(x)   →   unless the scale for largest is the guess: x8 = narrow(x)
//! ```

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::lines::Lines;
use crate::kernel::{Access, Instr, Kernel, Operand, Store, StoreKind};
use crate::layout::Axes;
use crate::ops::BinaryOp;
use crate::passes::emit::Entry;
use crate::passes::footprint::Footprint;
use crate::plan::{Action, Fp8, Guess, Narrowing, Place, Region, Step};
use crate::{Class, DType};

const FLOAT: usize = size_of::<f32>();

/// Returns the size of [`Region::Guesses`]. One step clears the parts of all largest magnitudes, and
/// one copies all guesses, since a narrowing leaves its next guess while it still reads the last.
pub(super) fn move_into_writers(entries: &mut Vec<Entry>, temporaries: &mut Vec<usize>) -> usize {
    let start_of = |temporary| Place { region: Region::Arena(temporary), offset: 0 };
    let (all_parts, all_guesses) = (start_of(temporaries.len()), start_of(temporaries.len() + 1));
    let (mut parts_bytes, mut guess_bytes) = (0, 0);
    let mut writers: FxHashMap<Region, Vec<(usize, Footprint)>> = FxHashMap::default();
    let mut first = entries.len();
    for position in 0..entries.len() {
        let (earlier, [(step, _), ..]) = entries.split_at_mut(position) else { break };
        if let Action::Narrow(narrowing) = &mut step.action {
            let (read, matrix) = (Footprint::read_by(narrowing), Lines::of(narrowing));
            let mut all = writers.get(&matrix.place.region).into_iter().flatten();
            if let Some(&(last, _)) = all.rfind(|(_, footprint)| footprint.conflicts(&read))
                && let Some(scaling) = &mut narrowing.scaling
                && let Some(mut writer) = Writer::of(&mut earlier[last].0.action, matrix)
            {
                let parts = Place { offset: parts_bytes, ..all_parts };
                writer.find_largest(parts);
                scaling.largest = Some(parts);
                parts_bytes += Narrowing::PARTS * FLOAT;
                if let [Some(codes), _] = narrowing.copies {
                    let used = Place { offset: guess_bytes, ..all_guesses };
                    writer.round(codes, narrowing.format, used);
                    scaling.guess =
                        Some(Guess { used, next: Place { region: Region::Guesses, ..used } });
                    guess_bytes += FLOAT;
                }
                first = first.min(last);
            }
        }
        let footprint = Footprint::of(&step.action);
        for (region, _) in footprint.regions().filter(|&(_, is_written)| is_written) {
            writers.entry(region).or_default().push((position, footprint.clone()));
        }
    }
    if let Some((writer, origins)) = entries.get(first).cloned() {
        temporaries.extend([parts_bytes, guess_bytes]);
        let mut actions = vec![Action::Fill { to: all_parts, bytes: parts_bytes, byte: 0 }];
        if guess_bytes > 0 {
            let from = Place { region: Region::Guesses, offset: 0 };
            actions.push(Action::Copy { from, to: all_guesses, bytes: guess_bytes });
        }
        let entry = |action| (Step::new(action, writer.source), origins.clone());
        entries.splice(first..first, actions.into_iter().map(entry));
    }
    guess_bytes
}

/// A kernel with one `store` of the whole `matrix`.
struct Writer<'a> {
    kernel: &'a mut Kernel,
    places: &'a mut Vec<Place>,
    store: Store,
    matrix: Lines,
}

impl<'a> Writer<'a> {
    fn of(action: &'a mut Action, matrix: Lines) -> Option<Writer<'a>> {
        let Action::Kernel { kernel, places } = action else { return None };
        let is_whole = |store: &&Store| {
            let operand = &kernel.operands[store.operand];
            store.kind == StoreKind::Element
                && operand.dtype == DType::BF16
                && matrix.is_all_of(places[store.operand], &operand.access)
        };
        let store = *kernel.stores.iter().find(is_whole)?;
        Some(Writer { kernel: Arc::make_mut(kernel), places, store, matrix })
    }

    fn find_largest(&mut self, parts: Place) {
        let operand = self.add_float(parts);
        self.kernel.stores.push(Store { kind: StoreKind::Largest, operand, ..self.store });
    }

    fn round(&mut self, codes: Place, format: Fp8, guess: Place) {
        let load = Instr::Load(self.add_float(guess));
        let factor = self.push(load);
        let stored = self.push(Instr::Convert(self.store.value, DType::BF16));
        let value = self.push(Instr::Binary(BinaryOp::Mul, stored, factor));

        // The codes have no gaps between their lines.
        let Lines { length, pitch, .. } = self.matrix;
        let mut access = self.kernel.operands[self.store.operand].access.clone();
        for axis in access.rows.iter_mut().chain(&mut access.cols) {
            axis.stride = axis.stride / pitch * length + axis.stride % pitch;
        }
        let operand = self.add(Operand { dtype: DType::U8, access, alignment: Fp8::UNIT }, codes);
        self.kernel.stores.push(Store { kind: StoreKind::Codes(format), operand, value });
    }

    fn push(&mut self, instr: Instr) -> usize {
        self.kernel.body.push((Class::F32, instr));
        self.kernel.body.len() - 1
    }

    fn add_float(&mut self, place: Place) -> usize {
        let access = Access { rows: Axes::new(), cols: Axes::new() };
        self.add(Operand { dtype: DType::F32, access, alignment: FLOAT }, place)
    }

    fn add(&mut self, operand: Operand, place: Place) -> usize {
        self.kernel.operands.push(operand);
        self.places.push(place);
        self.places.len() - 1
    }
}
