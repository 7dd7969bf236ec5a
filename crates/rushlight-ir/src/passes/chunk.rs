//! Loop tiling across steps: runs those around a huge product over a few rows at a time, so that it
//! never exists whole.
//!
//! A language model's head is the usual case, known as chunked cross-entropy: the logits, the loss
//! with its gradient, and the two products that take that gradient back.
//!
//! ```text
//!                                for each chunk r of the rows:
//! logits = x wᵀ                      logits = x[r] wᵀ
//! loss, g = kernel(logits)   →       loss[r], g = kernel(logits)
//! dx = g w                           dx[r] = g w
//! dw = gᵀ x                          dw += gᵀ x[r]
//! ```

use std::ops::Range;
use std::sync::Arc;

use super::emit::Entry;
use super::footprint::Footprint;
use crate::DType;
use crate::kernel::{Instr, Kernel, StoreKind};
use crate::layout::reach;
use crate::plan::{Action, Matmul, Matrix, Place, Region, Step};
use crate::slice::Dimension;

/// A product is huge if it takes more than one part in so many of the device's memory.
const SHARE_OF_MEMORY: usize = 128;
/// One that stays whole is reported if it is this many times as large as that, and as its left factor.
const WORTH_REPORTING: usize = 8;
const MOST_CHUNKS: usize = 32;
/// The steps that a chain passes over are moved, which keeps their results for longer.
const LONGEST_CHAIN: usize = 64;
/// Multiples of this many rows keep every address aligned.
pub(super) const FEWEST_ROWS: usize = 16;

/// The most bytes of a product that are computed at once.
pub(super) fn largest_product(memory_bytes: Option<usize>) -> usize {
    memory_bytes.map_or(usize::MAX, |bytes| bytes / SHARE_OF_MEMORY)
}

/// `Region::Arena(i)` stands for a temporary of `temporaries[i]` bytes. Returns a sentence on each
/// forward product that takes much of the memory and stays whole, itself or in what is made of it.
pub(super) fn split_huge_products(
    entries: &mut Vec<Entry>,
    temporaries: &mut Vec<usize>,
    largest: usize,
) -> Vec<String> {
    let (mut first, mut kept_whole) = (0, Vec::new());
    let mut touches = vec![0; temporaries.len()];
    for (step, _) in entries.iter() {
        for (region, _) in Footprint::of(&step.action).regions() {
            if let Region::Arena(temporary) = region {
                touches[temporary] += 1;
            }
        }
    }
    let trains = entries.iter().any(|(step, _)| step.source.backward);
    while first < entries.len() {
        let product = &entries[first].0;
        // Chunks change the rounding. Which chains lie within one pass depends on what is recomputed,
        // and that must change no bit.
        let suits = |chain: &Chain| !trains || chain.turns_backward(&entries[first..]);
        match Chain::of(&entries[first..], temporaries, &touches, largest).filter(suits) {
            Some(chain) => {
                let steps = chain.rewritten(&entries[first..], temporaries);
                kept_whole.extend(report(product, &steps, temporaries, largest));
                let (count, end) = (steps.len(), first + chain.roles.len());
                entries.splice(first..end, steps);
                first += count;
            }
            None => {
                kept_whole.extend(report(product, &entries[first..=first], temporaries, largest));
                first += 1;
            }
        }
    }
    kept_whole
}

/// `steps` are the product, or its chunks with what follows each.
fn report(
    product: &Step,
    steps: &[Entry],
    temporaries: &[usize],
    largest: usize,
) -> Option<String> {
    let Action::Matmul(Matmul { batch: 1, m, n, k, .. }) = product.action else { return None };
    let written =
        steps.iter().map(|(step, _)| Footprint::of(&step.action).arena_bytes(temporaries, true));
    let bytes = written.max()?;
    if product.source.backward || bytes / WORTH_REPORTING <= largest || n / WORTH_REPORTING < k {
        return None;
    }
    Some(format!(
        "the {m}x{n} product of {}, or what is made of it, exists whole and takes {:.1} GB; \
         compute it in parts of its rows, each under `recompute`",
        product.source,
        bytes as f64 / 1e9
    ))
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Runs once for each chunk, cut along this dimension. A kernel's rows count as `M`.
    Cut(Dimension),
    /// Runs once, before all the chunks.
    Before,
    /// Runs once, after them.
    After,
}

/// A huge product, and the steps up to the last one that needs its result or something of that
/// size.
struct Chain {
    rows: usize,
    chunk_rows: usize,
    row_bytes: usize,
    /// The temporaries of which only one chunk exists at a time.
    regions: Vec<Region>,
    /// Of the steps from the product to the last one that touches those temporaries.
    roles: Vec<Role>,
}

impl Chain {
    /// The one that starts with the first of `entries`. `touches` counts each temporary's in the whole plan.
    fn of(
        entries: &[Entry],
        temporaries: &[usize],
        touches: &[usize],
        largest: usize,
    ) -> Option<Chain> {
        let Action::Matmul(product) = &entries[0].0.action else { return None };
        let Place { region: region @ Region::Arena(temporary), offset: 0 } = product.output.place
        else {
            return None;
        };
        let (rows, bytes) = (product.m, temporaries[temporary]);
        let row_bytes = product.output.pitch * product.output_dtype.size();
        if bytes <= largest || bytes != rows * row_bytes || product.addend.is_some() {
            return None;
        }
        let mut chain =
            Chain { rows, chunk_rows: 0, row_bytes, regions: vec![region], roles: Vec::new() };
        let mut chunk_bytes = largest;
        let (mut steps, mut seen) = (entries.iter().take(LONGEST_CHAIN), 0);
        let of_region =
            |region: &Region| if let Region::Arena(it) = *region { touches[it] } else { 0 };
        // It never ends if earlier steps have written other parts of a concatenation.
        while seen < chain.regions.iter().map(of_region).sum() {
            let (step, _) = steps.next()?;
            let is_member = chain.touches_in(step) > 0;
            let role =
                if is_member { chain.admit(&step.action, temporaries)? } else { Role::Before };
            seen += chain.touches_in(step);
            if let (Role::Cut(Dimension::K), Action::Matmul(sum)) = (role, &step.action) {
                // Each chunk reads and writes the whole sum.
                chunk_bytes = chunk_bytes.max(sum.m * sum.n * DType::F32.size());
            }
            chain.roles.push(role);
        }
        // Halving, and multiples of 256 rows, keep a GPU's tiles full.
        let chunks = bytes.div_ceil(chunk_bytes.max(1)).next_power_of_two().min(MOST_CHUNKS);
        let even = rows.div_ceil(chunks);
        chain.chunk_rows = even.next_multiple_of(if even > 1024 { 256 } else { FEWEST_ROWS });
        // No axis of a kernel may have size 1, which a last chunk of one row would give it.
        if chain.chunk_rows >= rows
            || rows % chain.chunk_rows == 1
            || !chain.order_the_rest(entries)
        {
            return None;
        }
        Some(chain)
    }

    /// Whether it leads from the forward pass into the backward pass.
    fn turns_backward(&self, entries: &[Entry]) -> bool {
        !entries[0].0.source.backward && entries[self.roles.len() - 1].0.source.backward
    }

    fn touches_in(&self, step: &Step) -> usize {
        Footprint::of(&step.action).regions().filter(|(it, _)| self.regions.contains(it)).count()
    }

    /// How a step that touches the chain's temporaries is cut, if it can be.
    fn admit(&mut self, action: &Action, temporaries: &[usize]) -> Option<Role> {
        match action {
            Action::Matmul(matmul) if matmul.batch == 1 => self.cut_of(matmul).map(Role::Cut),
            Action::Kernel { kernel, places } => {
                for store in kernel.stores.iter().filter(|store| store.kind == StoreKind::Element) {
                    let region = places[store.operand].region;
                    let is_alike = matches!(region, Region::Arena(temporary)
                        if temporaries[temporary] == self.rows * self.row_bytes);
                    if is_alike && !self.regions.contains(&region) {
                        self.regions.push(region);
                    }
                }
                self.goes_row_by_row(kernel, places).then_some(Role::Cut(Dimension::M))
            }
            _ => None,
        }
    }

    fn cut_of(&self, matmul: &Matmul) -> Option<Dimension> {
        let Matmul { m, k, a, b, bias, addend, output, input_dtype, output_dtype, .. } = *matmul;
        let is_ours = |place: Place| self.regions.contains(&place.region);
        let lies_in_rows = |matrix: Matrix, dtype: DType, is_transposed: bool| {
            !is_ours(matrix.place)
                || (matrix.transposed == is_transposed
                    && matrix.pitch * dtype.size() == self.row_bytes
                    && matrix.place.offset == 0)
        };
        if bias.into_iter().chain(addend.map(|addend| addend.place)).any(is_ours) {
            return None;
        }
        let by_rows = m == self.rows
            && !is_ours(b.place)
            && lies_in_rows(a, input_dtype, false)
            && lies_in_rows(output, output_dtype, false);
        let by_terms = k == self.rows
            && !is_ours(output.place)
            && output_dtype == DType::F32
            && lies_in_rows(a, input_dtype, true)
            && lies_in_rows(b, input_dtype, false);
        if by_rows {
            Some(Dimension::M)
        } else if by_terms {
            Some(Dimension::K)
        } else {
            None
        }
    }

    fn goes_row_by_row(&self, kernel: &Kernel, places: &[Place]) -> bool {
        let knows_its_row = kernel.body.iter().any(|(_, instr)| match instr {
            Instr::Index { access, .. } => !access.rows.is_empty(),
            Instr::Gather { operand, .. } => self.regions.contains(&places[*operand].region),
            _ => false,
        });
        let operands_suit = kernel.operands.iter().zip(places).all(|(operand, place)| {
            let size = operand.dtype.size();
            let end = place.offset + (reach(&operand.access.cols) + 1) * size;
            match operand.access.rows[..] {
                [_, _, ..] => false,
                _ if !self.regions.contains(&place.region) => true,
                [rows] => rows.stride * size == self.row_bytes && end <= self.row_bytes,
                [] => false,
            }
        });
        kernel.rows == self.rows
            && kernel.rows_per_block.is_none()
            && !knows_its_row
            && operands_suit
    }

    /// Moves each other step before or after all the chunks. False if one must run between two
    /// steps of the chain, or if those share other memory.
    fn order_the_rest(&mut self, entries: &[Entry]) -> bool {
        let mut earlier: Vec<Footprint> = Vec::new();
        for (role, (step, _)) in self.roles.iter_mut().zip(entries) {
            let own = Footprint::of(&step.action);
            if earlier.iter().any(|other| own.conflicts_outside(other, &self.regions)) {
                if *role != Role::Before {
                    return false;
                }
                *role = Role::After;
            }
            if *role != Role::Before {
                earlier.push(own);
            }
        }
        true
    }

    fn rewritten(&self, entries: &[Entry], temporaries: &mut Vec<usize>) -> Vec<Entry> {
        let entries = || entries.iter().zip(self.roles.iter().copied());
        let those =
            |wanted| entries().filter(move |(_, role)| *role == wanted).map(|(e, _)| e.clone());
        let mut steps: Vec<Entry> = those(Role::Before).collect();
        for start in (0..self.rows).step_by(self.chunk_rows) {
            let rows = start..self.rows.min(start + self.chunk_rows);
            let fresh = temporaries.len();
            temporaries.extend(self.regions.iter().map(|_| rows.len() * self.row_bytes));
            for ((step, origins), role) in entries() {
                let Role::Cut(dimension) = role else { continue };
                let action = cut(&step.action, dimension, rows.clone());
                let mut step = Step { action, ..step.clone() };
                for place in step.places_mut() {
                    if let Some(number) = self.regions.iter().position(|r| *r == place.region) {
                        let offset = place.offset - start * self.row_bytes;
                        *place = Place { region: Region::Arena(fresh + number), offset };
                    }
                }
                steps.push((step, origins.clone()));
            }
        }
        steps.extend(those(Role::After));
        steps
    }
}

fn cut(action: &Action, dimension: Dimension, rows: Range<usize>) -> Action {
    match action {
        Action::Matmul(matmul) => {
            let continues = dimension == Dimension::K && rows.start > 0;
            let part = matmul.slice(dimension, rows);
            Action::Matmul(if continues { part.accumulating() } else { part })
        }
        Action::Kernel { kernel, places } => {
            let mut kernel = Kernel { rows: rows.len(), ..Kernel::clone(kernel) };
            let mut places = places.clone();
            for (operand, place) in kernel.operands.iter_mut().zip(&mut places) {
                if let [axis] = &mut operand.access.rows[..] {
                    axis.size = rows.len();
                    place.offset += rows.start * axis.stride * operand.dtype.size();
                }
            }
            Action::Kernel { kernel: Arc::new(kernel), places }
        }
        _ => unreachable!("only matmuls and kernels are cut"),
    }
}
