//! Rotary positions for flat tokens.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use rushlight::{Device, Tensor};

use super::RopeSettings;
use crate::Tokens;
use crate::tokens::{Span, Spans};

/// Rotary positions. The angles are worked out on the host, as GPUs' sines are coarse for large ones.
pub struct Rope {
    settings: RopeSettings,
    /// Those of a short row, which most kinds of scaling keep for any row.
    usual_frequencies: Vec<f64>,
    kept: Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    /// The cosines and sines of the first positions, at the usual frequencies.
    waves: [Vec<f32>; 2],
    /// Even rows ask for the same angles in each step.
    last: Option<(Vec<Span>, Angles)>,
}

/// The cosine and sine by which each of a pass's tokens turns each pair in a head.
#[derive(Clone)]
pub struct Angles {
    /// `[positions in an entry, 1, pairs]`.
    waves: [Tensor; 2],
}

impl Rope {
    /// Unscaled positions with the base `theta`.
    pub fn new(theta: f64, head_size: usize) -> Self {
        Self::scaled(RopeSettings::plain(theta, head_size))
    }

    pub(crate) fn scaled(settings: RopeSettings) -> Self {
        Self { usual_frequencies: settings.frequencies(1), settings, kept: Mutex::default() }
    }

    /// The angles of `tokens`. Where the scaling depends on a text's length, each row has its own.
    pub fn angles(&self, tokens: &Tokens) -> Angles {
        match tokens.spans() {
            Spans::Listed(spans) => self.of_spans(spans, tokens.period(), tokens.device()),
            Spans::LastBelow(end) => {
                let last = |position| Span {
                    positions: position..position + 1,
                    text_length: position + 1,
                };
                let all = self.of_spans((0..end).map(last).collect(), end, tokens.device());
                Angles { waves: all.waves.map(|wave| wave.index_select(0, &tokens.positions())) }
            }
        }
    }

    /// Those of `spans`, filled up to `count` tokens.
    fn of_spans(&self, spans: Vec<Span>, count: usize, device: &Device) -> Angles {
        let pairs = self.usual_frequencies.len();
        let shape = [count, 1, pairs];
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((last_spans, angles @ Angles { waves: [cos, _] })) = &kept.last
            && (last_spans, cos.shape(), cos.device()) == (&spans, &shape[..], device)
        {
            return angles.clone();
        }
        let mut all = [(); 2].map(|()| Vec::with_capacity(shape[0] * pairs));
        for Span { positions: span, text_length } in &spans {
            if self.settings.stretches_for(*text_length) {
                self.append(&mut all, span.clone(), &self.settings.frequencies(*text_length));
                continue;
            }
            let unknown = kept.waves[0].len() / pairs..span.end;
            self.append(&mut kept.waves, unknown, &self.usual_frequencies);
            for (all, known) in all.iter_mut().zip(&kept.waves) {
                all.extend_from_slice(&known[span.start * pairs..span.end * pairs]);
            }
        }
        let waves = all.map(|mut values| {
            values.resize(shape[0] * pairs, 0.0);
            Tensor::from_vec(values, shape, device)
        });
        kept.last.insert((spans, Angles { waves })).1.clone()
    }

    fn append(&self, [cos, sin]: &mut [Vec<f32>; 2], span: Range<usize>, frequencies: &[f64]) {
        let amplitude = self.settings.amplitude() as f32;
        for position in span {
            let angles = frequencies.iter().map(|&it| position as f32 * it as f32);
            cos.extend(angles.clone().map(|angle| amplitude * angle.cos()));
            sin.extend(angles.map(|angle| amplitude * angle.sin()));
        }
    }
}

impl Angles {
    /// Those of the [scored](Tokens::scored) tokens alone.
    pub fn of_scored(&self, tokens: &Tokens) -> Angles {
        Angles { waves: self.waves.each_ref().map(|wave| tokens.scored(wave)) }
    }

    /// Turns queries or keys of `[count, heads, head size]`. What a head has beyond the angles' pairs stays as it is.
    #[track_caller]
    pub fn turn(&self, heads: &Tensor) -> Tensor {
        let [cos, sin] = &self.waves;
        let turned = 2 * cos.size(2);
        if turned < heads.size(2) {
            let parts = heads.split(&[turned, heads.size(2) - turned], 2);
            return Tensor::cat(&[self.turn(&parts[0]), parts[1].clone()], 2);
        }
        let length = cos.size(0);
        if length == heads.size(0) {
            return heads.rope(cos, sin);
        }
        let shape = [heads.size(0) / length.max(1), length, heads.size(1), heads.size(2)];
        heads.reshape(shape).rope(cos, sin).reshape(heads.shape())
    }
}
