//! The memory that steps touch, and which of them may therefore change places.

use std::collections::BTreeSet;
use std::ops::Range;

use super::emit::Entry;
use crate::kernel::{Instr, Kernel};
use crate::layout::reach;
use crate::library::Use;
use crate::plan::{Action, Matmul, Matrix, Narrowing, Place, Region, Scaling, Step};
use crate::{DType, Plan};

/// The ranges of memory that a step may read or write.
#[derive(Clone, Debug)]
pub(super) struct Footprint {
    touches: Vec<Touch>,
    /// All ranks must keep the same order among those.
    is_collective: bool,
}

#[derive(Clone, Debug)]
struct Touch {
    region: Region,
    bytes: Range<usize>,
    is_written: bool,
}

impl Plan {
    /// The buffers that some step writes to.
    pub fn written_regions(&self) -> BTreeSet<Region> {
        let touches = self.steps.iter().flat_map(|step| Footprint::with_workspace(step).touches);
        touches.filter(|touch| touch.is_written).map(|touch| touch.region).collect()
    }
}

/// For each of so many temporaries, the position of a step for each time that the step names it.
pub(super) fn users_of_temporaries(entries: &mut [Entry], count: usize) -> Vec<Vec<usize>> {
    let mut users = vec![Vec::new(); count];
    for (position, (step, _)) in entries.iter_mut().enumerate() {
        for place in step.places_mut() {
            if let Region::Arena(temporary) = place.region {
                users[temporary].push(position);
            }
        }
    }
    users
}

impl Footprint {
    pub fn empty() -> Footprint {
        Footprint { touches: Vec::new(), is_collective: false }
    }

    /// That of `action`, without its workspace.
    pub fn of(action: &Action) -> Footprint {
        let mut own = Footprint::empty();
        match action {
            Action::Kernel { kernel, places } => own.kernel(kernel, places),
            Action::Twins { kernel, places } => {
                places.iter().for_each(|places| own.kernel(kernel, places));
            }
            Action::Matmul(matmul) => own.matmul(matmul),
            Action::Abreast(actions) => actions.iter().for_each(|it| own.extend(Footprint::of(it))),
            Action::FusedMatmul(fused) => {
                own.matmul(&fused.matmul);
                fused.epilogues.iter().for_each(|it| own.kernel(&it.kernel, &it.places));
            }
            Action::FusedLoss(fused) => {
                own.matmul(&fused.matmul);
                own.add(fused.labels, fused.matmul.m * DType::I32.size(), false);
                for column in [fused.losses, fused.row_factors] {
                    own.add(column, fused.matmul.m * DType::F32.size(), true);
                }
            }
            Action::Narrow(narrowing @ Narrowing { lines, length, scaling, copies, .. }) => {
                own = Footprint::read_by(narrowing);
                if let Some(Scaling { largest, guess, scale }) = *scaling {
                    own.add(scale, DType::F32.size(), true);
                    if let Some(largest) = largest {
                        own.add(largest, Narrowing::PARTS * DType::F32.size(), false);
                    }
                    if let Some(guess) = guess {
                        own.add(guess.used, DType::F32.size(), false);
                        own.add(guess.next, DType::F32.size(), true);
                    }
                }
                copies.iter().flatten().for_each(|&copy| own.add(copy, lines * length, true));
            }
            Action::Library(call) => {
                own.is_collective = action.collective().is_some();
                for (operand, location) in call.operands() {
                    own.add(location.place(), operand.reach(*location), operand.usage != Use::Read);
                }
            }
            &Action::Copy { from, to, bytes } => {
                own.add(from, bytes, false);
                own.add(to, bytes, true);
            }
            &Action::Fill { to, bytes, .. } => own.add(to, bytes, true),
        }
        own
    }

    pub fn with_workspace(step: &Step) -> Footprint {
        let mut own = Footprint::of(&step.action);
        if let Some(workspace) = step.workspace {
            own.add(workspace.place, workspace.bytes, true);
        }
        own
    }

    /// The region of each range, and whether it is written.
    pub fn regions(&self) -> impl Iterator<Item = (Region, bool)> {
        self.touches.iter().map(|touch| (touch.region, touch.is_written))
    }

    pub fn read_by(narrowing: &Narrowing) -> Footprint {
        let Narrowing { from, lines, length, pitch, .. } = *narrowing;
        let mut own = Footprint::empty();
        own.add(from, ((lines - 1) * pitch + length) * narrowing.element_bytes(), false);
        own
    }

    /// That of a step which only reads the same memory, and so conflicts with those that change any of it.
    pub fn into_reads(mut self) -> Footprint {
        self.touches.iter_mut().for_each(|touch| touch.is_written = false);
        self
    }

    /// Adds `bytes` from `place` on.
    fn add(&mut self, Place { region, offset }: Place, bytes: usize, is_written: bool) {
        if region != Region::Scalars {
            self.touches.push(Touch { region, bytes: offset..offset + bytes, is_written });
        }
    }

    pub fn extend(&mut self, other: Footprint) {
        self.touches.extend(other.touches);
        self.is_collective |= other.is_collective;
    }

    /// The whole size of each temporary that is read, or each that is written.
    pub fn arena_bytes(&self, temporaries: &[usize], is_written: bool) -> usize {
        let touches = self.touches.iter().filter(|touch| touch.is_written == is_written);
        let bytes = |touch: &Touch| match touch.region {
            Region::Arena(temporary) => temporaries[temporary],
            _ => 0,
        };
        touches.map(bytes).fold(0, usize::saturating_add)
    }

    /// Whether the order of the two steps matters.
    pub fn conflicts(&self, other: &Footprint) -> bool {
        self.conflicts_outside(other, &[])
    }

    /// Whether the order of the two steps matters to memory outside the `ignored` regions.
    pub fn conflicts_outside(&self, other: &Footprint, ignored: &[Region]) -> bool {
        let clash = |a: &Touch, b: &Touch| {
            (a.is_written || b.is_written)
                && a.bytes.start < b.bytes.end
                && b.bytes.start < a.bytes.end
                && a.region == b.region
                && !ignored.contains(&a.region)
        };
        (self.is_collective && other.is_collective)
            || self.touches.iter().any(|a| other.touches.iter().any(|b| clash(a, b)))
    }

    fn kernel(&mut self, kernel: &Kernel, places: &[Place]) {
        let mut gathered = vec![0; places.len()];
        for (_, instr) in &kernel.body {
            if let Instr::Gather { operand, stride, limit, .. } = *instr {
                gathered[operand] = gathered[operand].max(limit.saturating_sub(1) * stride);
            }
        }
        for (number, (operand, &place)) in kernel.operands.iter().zip(places).enumerate() {
            let last = reach(&operand.access.rows) + reach(&operand.access.cols) + gathered[number];
            let is_written = kernel.stores.iter().any(|store| store.operand == number);
            self.add(place, (last + 1) * operand.dtype.size(), is_written);
        }
    }

    fn matmul(&mut self, matmul: &Matmul) {
        let Matmul { batch, m, n, k, input_dtype, output_dtype, .. } = *matmul;
        let mut add = |matrix: Matrix, rows: usize, cols: usize, dtype: DType, is_written| {
            let last = matrix.position([batch - 1, rows - 1, cols - 1]);
            self.add(matrix.place, (last + 1) * dtype.size(), is_written);
        };
        add(matmul.a, m, k, input_dtype, false);
        add(matmul.b, k, n, input_dtype, false);
        add(matmul.output, m, n, output_dtype, true);
        if let Some(addend) = matmul.addend {
            add(addend, m, n, output_dtype, false);
        }
        if let Some(bias) = matmul.bias {
            self.add(bias, n * output_dtype.size(), false);
        }
        matmul.scales.iter().flatten().for_each(|&scale| self.add(scale, DType::F32.size(), false));
    }
}
