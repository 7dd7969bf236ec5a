//! FP8 quantization with a scale for each matrix: gives large matmuls 8-bit factors, where they
//! allow it and the target has such products. To *narrow* a matrix is to scale it and round it to 8
//! bits.
//!
//! Those products need the terms of each sum consecutive in both factors. A matrix that the
//! backward pass reads the other way round is therefore stored twice, by the one step that narrows
//! it:
//!
//! ```text
//!                 x8, x8_turned = narrow(x)
//!                 w8 = narrow(w)
//! y = x wᵀ    →   y = x8 w8ᵀ
//! ...             ...
//!                 g8_turned = narrow(g)
//! dw = gᵀ x       dw = g8_turned x8_turnedᵀ
//! ```
//!
//! A weight that is held in 8 bits is read as it lies, and turned just before the backward pass
//! needs it.

mod held;
mod lines;
mod writers;

use self::held::Held;
use self::lines::Lines;
use super::emit::Entry;
use super::footprint::Footprint;
use crate::plan::{Action, Fp8, Matmul, Matrix, Narrowing, Place, Region, Scaling, Step};
use crate::{DType, Graph, Target};

/// Returns the size of [`Region::Guesses`]. `Region::Arena(i)` stands for a temporary of `temporaries[i]` bytes.
pub(super) fn narrow_factors(
    entries: &mut Vec<Entry>,
    temporaries: &mut Vec<usize>,
    recorded: &Graph,
    target: &dyn Target,
) -> usize {
    let mut pass = Pass { entries: Vec::new(), temporaries, current: Vec::new(), held: Vec::new() };
    for (mut step, origins) in std::mem::take(entries) {
        if let Action::Matmul(matmul) = &step.action
            && let Some(mut narrow) = pass.in_8_bits(matmul)
            && target.takes_fp8(&narrow)
        {
            let [(a, a_scale), (b, b_scale)] =
                factors(matmul).map(|factor| pass.narrowed(factor, (&step, &origins)));
            (narrow.a.place, narrow.b.place, narrow.scales) = (a, b, Some([a_scale, b_scale]));
            step.action = Action::Matmul(narrow);
        }
        if !pass.current.is_empty() || !pass.held.is_empty() {
            let footprint = Footprint::of(&step.action);
            pass.current.retain(|(_, source)| !source.conflicts(&footprint));
            pass.held.retain(|held| !held.memory.conflicts(&footprint));
        }
        pass.held.extend(Held::of(&step, &origins, recorded));
        pass.entries.push((step, origins));
    }
    *entries = pass.entries;
    if !entries.iter().any(|(step, _)| matches!(step.action, Action::Narrow(_))) {
        return 0;
    }
    held::drop_unread(entries, recorded);
    writers::move_into_writers(entries, temporaries)
}

/// Whether a product of these sizes gains from 8-bit factors.
pub(super) fn pays([batch, m, n, k]: [usize; 4]) -> bool {
    batch == 1
        && (m | n | k).is_multiple_of(Fp8::UNIT)
        && (m * n).saturating_mul(k) / (m * n + m * k + n * k) >= Fp8::LEAST_REUSE
}

#[derive(Clone, Copy)]
struct Factor {
    matrix: Lines,
    format: Fp8,
    /// Whether its lines run across the terms of the sums.
    is_turned: bool,
}

fn factors(matmul: &Matmul) -> [Factor; 2] {
    let Matmul { m, n, k, a, b, fp8, .. } = *matmul;
    let formats = fp8.expect("the matmul allows 8 bits");
    [(0, a, m, k), (1, b, k, n)].map(|(number, matrix, rows, cols)| {
        let (lines, length) = if matrix.transposed { (cols, rows) } else { (rows, cols) };
        Factor {
            matrix: Lines { place: matrix.place, lines, length, pitch: matrix.pitch },
            format: formats[number],
            is_turned: matrix.transposed != (number == 1),
        }
    })
}

struct Pass<'a> {
    entries: Vec<Entry>,
    temporaries: &'a mut Vec<usize>,
    /// The position of each narrowing whose matrix has not changed since, and where that lies.
    current: Vec<(usize, Footprint)>,
    held: Vec<Held>,
}

impl Pass<'_> {
    /// The same product from 8-bit factors that have no place yet, if it can be had and pays.
    fn in_8_bits(&self, matmul: &Matmul) -> Option<Matmul> {
        let Matmul { batch, m, n, k, input_dtype, a, b, .. } = *matmul;
        matmul.fp8?;
        let is_aligned = |factor: Matrix| {
            (factor.place.offset | (factor.pitch * input_dtype.size())).is_multiple_of(Fp8::UNIT)
        };
        // A factor that is held in 8 bits would otherwise have to be widened.
        let has_held = factors(matmul).iter().any(|factor| self.held_as(factor).is_some());
        let is_whole = batch == 1 && (m | n | k).is_multiple_of(Fp8::UNIT);
        let suits = (pays([batch, m, n, k]) || (has_held && is_whole))
            && input_dtype == DType::BF16
            && is_aligned(a)
            && is_aligned(b);
        let place = Place { region: Region::Scalars, offset: 0 };
        let [a, b] =
            [false, true].map(|transposed| Matrix { place, transposed, pitch: k, batch_stride: 0 });
        let scales = Some([place; 2]);
        suits.then(|| Matmul { input_dtype: DType::U8, a, b, scales, ..matmul.clone() })
    }

    fn held_as(&self, factor: &Factor) -> Option<&Held> {
        self.held.iter().rfind(|held| factor.format == Fp8::E4M3 && held.gives(&factor.matrix))
    }

    /// Where a factor lies in 8 bits, and where its scale does.
    fn narrowed(&mut self, factor: Factor, (reader, origins): (&Step, &[usize])) -> (Place, Place) {
        let Factor { mut matrix, format, is_turned } = factor;
        let held = self.held_as(&factor).map(|held| (held.codes, held.scale));
        if let Some((codes, scale)) = held {
            if !is_turned {
                return (codes, scale);
            }
            matrix = Lines { place: codes, pitch: matrix.length, ..matrix };
        }
        let is_same = |position: &usize| {
            matches!(self.entries[*position].0.action, Action::Narrow(it)
                if Lines::of(&it) == matrix && it.format == format)
        };
        let known = self.current.iter().map(|&(position, _)| position).find(is_same);
        let mut allocate = |bytes| {
            self.temporaries.push(bytes);
            Place { region: Region::Arena(self.temporaries.len() - 1), offset: 0 }
        };
        let Lines { place: from, lines, length, pitch } = matrix;
        let position = known.unwrap_or_else(|| {
            let scaling = match held {
                Some(_) => None,
                None => {
                    Some(Scaling { largest: None, guess: None, scale: allocate(DType::F32.size()) })
                }
            };
            let narrowing =
                Narrowing { from, lines, length, pitch, format, scaling, copies: [None; 2] };
            self.current.push((self.entries.len(), Footprint::read_by(&narrowing)));
            self.entries
                .push((Step::new(Action::Narrow(narrowing), reader.source), origins.to_vec()));
            self.entries.len() - 1
        });
        let Action::Narrow(narrowing) = &mut self.entries[position].0.action else {
            unreachable!("only narrowings are current");
        };
        let scale = narrowing.scaling.map(|it| it.scale).or(held.map(|(_, scale)| scale));
        let copy = &mut narrowing.copies[usize::from(is_turned)];
        (
            *copy.get_or_insert_with(|| allocate(lines * length)),
            scale.expect("it has one of the two"),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Limits;
    use crate::graph::Source;
    use crate::library::AttentionProblem;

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
        narrow_factors(&mut entries, &mut Vec::new(), &Graph::default(), &TakesFp8);

        let narrowings = entries.iter().filter_map(|(step, _)| match step.action {
            Action::Narrow(it) => Some((it.from.region, it.copies.map(|copy| copy.is_some()))),
            _ => None,
        });
        let [a, b] = [0, 1].map(Region::Input);
        let expected = [(a, [true, true]), (b, [true, false]), (a, [false, true])];
        assert_eq!(Vec::from_iter(narrowings), expected);
    }
}
