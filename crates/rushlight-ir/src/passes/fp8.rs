//! Gives large matmuls 8-bit factors, where they allow it and the target has such products.
//!
//! Those need the terms of each sum consecutive in both factors. A matrix that the backward pass
//! reads the other way round is therefore stored twice, by the one step that narrows it.

use super::Entry;
use super::footprint::Footprint;
use crate::plan::{Action, Matmul, Matrix, Narrowing, Place, Region, Step};
use crate::{DType, Target};

/// What divides each size, and the bytes to each line of a factor.
pub(super) const UNIT: usize = 16;
/// The multiply-adds for each element of the three matrices, from which the three products of a
/// training step gain more than narrowing those costs.
const LEAST_REUSE: usize = 640;

/// `Region::Arena(i)` stands for a temporary of `temporaries[i]` bytes.
pub(super) fn narrow_factors(
    entries: &mut Vec<Entry>,
    temporaries: &mut Vec<usize>,
    target: &dyn Target,
) {
    let mut pass = Pass { entries: Vec::new(), temporaries, current: Vec::new() };
    for (mut step, origins) in std::mem::take(entries) {
        if let Action::Matmul(matmul) = &step.action
            && let Some(mut narrow) = in_8_bits(matmul).filter(|narrow| target.takes_fp8(narrow))
        {
            let [(a, a_scale), (b, b_scale)] =
                [0, 1].map(|factor| pass.narrowed(matmul, factor, (&step, &origins)));
            (narrow.a.place, narrow.b.place, narrow.scales) = (a, b, Some([a_scale, b_scale]));
            step.action = Action::Matmul(narrow);
        }
        if !pass.current.is_empty() {
            let footprint = Footprint::of(&step.action);
            pass.current.retain(|(_, source)| !source.conflicts(&footprint));
        }
        pass.entries.push((step, origins));
    }
    *entries = pass.entries;
}

/// Whether a product of these sizes gains from 8-bit factors.
pub(super) fn pays([batch, m, n, k]: [usize; 4]) -> bool {
    batch == 1
        && (m | n | k).is_multiple_of(UNIT)
        && (m * n).saturating_mul(k) / (m * n + m * k + n * k) >= LEAST_REUSE
}

/// The same product from 8-bit factors that have no place yet, if it can be had and pays.
fn in_8_bits(matmul: &Matmul) -> Option<Matmul> {
    let Matmul { batch, m, n, k, input_dtype, a, b, .. } = *matmul;
    matmul.fp8?;
    let is_aligned = |factor: Matrix| {
        (factor.place.offset | (factor.pitch * input_dtype.size())).is_multiple_of(UNIT)
    };
    let suits =
        pays([batch, m, n, k]) && input_dtype == DType::BF16 && [a, b].into_iter().all(is_aligned);
    let place = Place { region: Region::Scalars, offset: 0 };
    let [a, b] =
        [false, true].map(|transposed| Matrix { place, transposed, pitch: k, batch_stride: 0 });
    let scales = Some([place; 2]);
    suits.then(|| Matmul { input_dtype: DType::U8, a, b, scales, ..matmul.clone() })
}

struct Pass<'a> {
    entries: Vec<Entry>,
    temporaries: &'a mut Vec<usize>,
    /// The position of each narrowing whose matrix has not changed since, and where that lies.
    current: Vec<(usize, Footprint)>,
}

impl Pass<'_> {
    /// Where the first or second factor lies in 8 bits, and where its scale does.
    fn narrowed(
        &mut self,
        matmul: &Matmul,
        factor: usize,
        (reader, origins): (&Step, &[usize]),
    ) -> (Place, Place) {
        let Matmul { m, n, k, a, b, fp8, .. } = *matmul;
        let (matrix, rows, cols) = [(a, m, k), (b, k, n)][factor];
        let (lines, length) = if matrix.transposed { (cols, rows) } else { (rows, cols) };
        let (from, pitch) = (matrix.place, matrix.pitch);
        let format = fp8.expect("the matmul allows 8 bits")[factor];
        let is_same = |position: &usize| {
            matches!(self.entries[*position].0.action, Action::Narrow(it)
                if (it.from, it.lines, it.length, it.pitch, it.format) == (from, lines, length, pitch, format))
        };
        let known = self.current.iter().map(|&(position, _)| position).find(is_same);
        let mut allocate = |bytes| {
            self.temporaries.push(bytes);
            Place { region: Region::Arena(self.temporaries.len() - 1), offset: 0 }
        };
        let position = known.unwrap_or_else(|| {
            let (scale, copies) = (allocate(DType::F32.size()), [None; 2]);
            let narrowing = Narrowing { from, lines, length, pitch, format, scale, copies };
            self.current.push((self.entries.len(), Footprint::read_by(&narrowing)));
            self.entries
                .push((Step::new(Action::Narrow(narrowing), reader.source), origins.to_vec()));
            self.entries.len() - 1
        });
        let Action::Narrow(narrowing) = &mut self.entries[position].0.action else {
            unreachable!("only narrowings are current");
        };
        let is_turned = matrix.transposed != (factor == 1);
        let copy = &mut narrowing.copies[usize::from(is_turned)];
        (*copy.get_or_insert_with(|| allocate(lines * length)), narrowing.scale)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Limits;
    use crate::graph::Source;
    use crate::library::AttentionProblem;
    use crate::plan::Fp8;

    struct TakesFp8;

    impl Target for TakesFp8 {
        fn limits(&self) -> Limits {
            unreachable!("the pass asks only about fp8")
        }

        fn decline_attention(&self, _: &AttentionProblem) -> Option<String> {
            None
        }

        fn workspace_bytes(&self, _: &Action) -> crate::Result<usize> {
            Ok(0)
        }

        fn takes_fp8(&self, _: &Matmul) -> bool {
            true
        }
    }

    #[test]
    fn a_matrix_is_narrowed_once_for_both_directions_and_again_when_it_has_changed() {
        let matrix = |input, transposed| {
            let place = Place { region: Region::Input(input), offset: 0 };
            Matrix { place, transposed, pitch: 2048, batch_stride: 0 }
        };
        let product = |transposed| {
            Action::Matmul(Matmul {
                batch: 1,
                m: 2048,
                n: 2048,
                k: 2048,
                input_dtype: DType::BF16,
                output_dtype: DType::BF16,
                a: matrix(0, transposed),
                b: matrix(1, true),
                bias: None,
                addend: None,
                output: matrix(2, false),
                fp8: Some([Fp8::E4M3; 2]),
                scales: None,
            })
        };
        let change = Action::Fill { to: matrix(0, false).place, bytes: 2, byte: 0 };
        let actions = [product(false), product(true), change, product(true)];
        let mut entries = actions.map(|it| (Step::new(it, Source::caller()), Vec::new())).into();
        narrow_factors(&mut entries, &mut Vec::new(), &TakesFp8);

        let narrowings = entries.iter().filter_map(|(step, _)| match step.action {
            Action::Narrow(it) => Some((it.from.region, it.copies.map(|copy| copy.is_some()))),
            _ => None,
        });
        let [a, b] = [0, 1].map(Region::Input);
        let expected = [(a, [true, true]), (b, [true, false]), (a, [false, true])];
        assert_eq!(Vec::from_iter(narrowings), expected);
    }
}
