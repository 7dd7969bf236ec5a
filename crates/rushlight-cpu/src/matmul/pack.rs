//! Copies a block of a matrix into f32 panels, in the order in which a micro-kernel reads them.

use super::view::View;
use crate::isa::{Family, Isa};

/// How many lines are read side by side.
pub const GROUP: usize = 8;

/// Panels of `width` columns each, one after another. A panel is `[depth, pitch]`.
#[derive(Clone, Copy)]
pub struct Panels {
    pub depth: usize,
    pub width: usize,
    /// `width`, or 8 if that is 6: whole vectors are faster to copy.
    pub pitch: usize,
}

impl Panels {
    pub fn new(depth: usize, width: usize) -> Panels {
        Panels { depth, width, pitch: width.next_power_of_two() }
    }

    /// The floats from one panel to the next.
    pub fn stride(self) -> usize {
        self.depth * self.pitch
    }

    /// The floats that this many columns take.
    pub fn floats(self, cols: usize) -> usize {
        cols.div_ceil(self.width) * self.stride()
    }

    /// Packs `from`, which is `[depth, cols]`. `staging` has room for [`GROUP`] of its lines.
    ///
    /// # Safety
    /// The elements of `from` exist, and nothing writes them meanwhile.
    pub unsafe fn pack(
        self,
        isa: Isa,
        from: View,
        cols: usize,
        to: &mut [f32],
        staging: &mut [f32],
    ) {
        let (count, len) = if from.transposed { (cols, self.depth) } else { (self.depth, cols) };
        let to = &mut to[..self.floats(cols)];
        if !cols.is_multiple_of(self.width) {
            // Stale values could be subnormal, and slow down the lanes that are thrown away.
            to[cols / self.width * self.stride()..].fill(0.0);
        }
        let group = if from.transposed { GROUP.min(self.width) } else { GROUP };
        for first in (0..count).step_by(group) {
            let mut lines: [&[f32]; GROUP] = [&[]; GROUP];
            let lines = &mut lines[..group.min(count - first)];
            for (i, (line, buffer)) in
                lines.iter_mut().zip(staging.chunks_exact_mut(len)).enumerate()
            {
                // SAFETY: the caller's promise.
                *line = unsafe { from.read(isa, first + i, buffer) };
            }
            if from.transposed {
                // The lines are columns, and column `first` is number `first % width` of its panel.
                let start = first / self.width * self.stride() + first % self.width;
                interleave(isa, lines, &mut to[start..], self.pitch);
            } else {
                match self.pitch {
                    2 => self.deal::<2>(isa, lines, first, to),
                    4 => self.deal::<4>(isa, lines, first, to),
                    8 => self.deal::<8>(isa, lines, first, to),
                    16 => self.deal::<16>(isa, lines, first, to),
                    64 => self.deal::<64>(isa, lines, first, to),
                    pitch => unreachable!("no micro-kernel has panels of {pitch}"),
                }
            }
        }
    }

    /// Gives each panel its part of `rows`, the first of which is row `first`.
    fn deal<const PITCH: usize>(self, isa: Isa, rows: &[&[f32]], first: usize, to: &mut [f32]) {
        isa.run(
            #[inline(always)]
            move |_| {
                for (index, panel) in to.chunks_exact_mut(self.stride()).enumerate() {
                    for (to, row) in panel.as_chunks_mut::<PITCH>().0[first..].iter_mut().zip(rows)
                    {
                        // Where `PITCH` is above the width, the surplus is copied but never used.
                        let rest = &row[index * self.width..];
                        match rest.first_chunk() {
                            Some(part) => *to = *part,
                            None => to[..rest.len()].copy_from_slice(rest),
                        }
                    }
                }
            },
        );
    }
}

/// Writes `columns` side by side, as rows that are `pitch` apart.
fn interleave(isa: Isa, columns: &[&[f32]], to: &mut [f32], pitch: usize) {
    let done = match isa.family() {
        Family::Baseline => 0,
        #[cfg(target_arch = "x86_64")]
        Family::Avx2 | Family::Avx512 => match columns.try_into() {
            // SAFETY: both families include AVX.
            Ok(columns) => unsafe { x86::interleave(columns, to, pitch) },
            Err(_) => 0,
        },
    };
    for depth in done..columns[0].len() {
        for (to, column) in to[depth * pitch..].iter_mut().zip(columns) {
            *to = column[depth];
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    /// Writes rows four at a time, and returns how many it wrote.
    #[target_feature(enable = "avx")]
    pub fn interleave(columns: &[&[f32]; 8], to: &mut [f32], pitch: usize) -> usize {
        let quads = columns.map(|column| column.as_chunks::<4>().0);
        for (index, _) in quads[0].iter().enumerate() {
            // Columns `i` and `i + 4` share a register, so two 4 x 4 transposes run side by side:
            // the unpacks interleave two columns, and the shuffles join those pairs into rows.
            let pair = |i: usize| _mm256_set_m128(cast(quads[i + 4][index]), cast(quads[i][index]));
            let (a, b, c, d) = (pair(0), pair(1), pair(2), pair(3));
            let (low_ab, high_ab) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let (low_cd, high_cd) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let rows = [
                _mm256_shuffle_ps::<0x44>(low_ab, low_cd),
                _mm256_shuffle_ps::<0xee>(low_ab, low_cd),
                _mm256_shuffle_ps::<0x44>(high_ab, high_cd),
                _mm256_shuffle_ps::<0xee>(high_ab, high_cd),
            ];
            for (i, row) in rows.into_iter().enumerate() {
                to[(4 * index + i) * pitch..][..8].copy_from_slice(&cast::<_, [f32; 8]>(row));
            }
        }
        4 * quads[0].len()
    }
}
