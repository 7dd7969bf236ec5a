//! Bringing images and signals to a given size: interpolation and adaptive pooling.

use std::ops::Range;

use rushlight_ir::layout::Shape;
use smallvec::smallvec;

use super::window::{PerAxis, setting};
use crate::{DType, PoolOptions, Tensor};

/// How [`Tensor::interpolate`] finds a value between elements. These are PyTorch's modes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interpolation {
    /// The element at or before the place.
    Nearest,
    /// Linear along each axis, with the edges of input and output aligned.
    Linear,
    /// Linear, with the centres of the first and last elements aligned: `align_corners`.
    LinearAligned,
    /// Cubic along each axis, with the edges of input and output aligned.
    Cubic,
    /// Cubic, with the centres of the first and last elements aligned: `align_corners`.
    CubicAligned,
}

impl Interpolation {
    /// The positions among `from` elements, and their weights, that make up one of `to` elements.
    fn taps(self, position: usize, from: usize, to: usize) -> Vec<(i64, f32)> {
        use Interpolation::*;
        let place = match self {
            // In f32, as PyTorch has it, so that a place on a boundary falls to the same side.
            Nearest => f64::from(position as f32 * (from as f32 / to as f32)),
            Linear | Cubic => (position as f64 + 0.5) * from as f64 / to as f64 - 0.5,
            LinearAligned | CubicAligned => (position * (from - 1)) as f64 / (to - 1).max(1) as f64,
        };
        let (offsets, weight): (_, fn(f64) -> f64) = match self {
            Nearest => (0..=0, |_| 1.0),
            Linear | LinearAligned => (0..=1, |distance| 1.0 - distance),
            Cubic | CubicAligned => (-1..=2, cubic),
        };
        let tap = |offset: i64| {
            let at = place.floor() as i64 + offset;
            (at.clamp(0, from as i64 - 1), weight((at as f64 - place).abs()) as f32)
        };
        offsets.map(tap).collect()
    }
}

/// Keys's kernel, with a slope of -0.75 at the distance 1.
fn cubic(distance: f64) -> f64 {
    const SLOPE: f64 = -0.75;
    if distance <= 1.0 {
        ((SLOPE + 2.0) * distance - (SLOPE + 3.0)) * distance * distance + 1.0
    } else {
        SLOPE * (distance - 1.0) * (distance - 2.0).powi(2)
    }
}

/// The elements among `from` that adaptive pooling gives to each of `to`, the last repeated with
/// a weight of 0 to make them equally many.
fn adaptive_taps(from: usize, to: usize) -> Vec<Vec<(i64, f32)>> {
    let window = |position: usize| position * from / to..((position + 1) * from).div_ceil(to);
    let longest = (0..to).map(|position| window(position).len()).max().unwrap_or(0);
    let taps = |window: Range<usize>| {
        let weight = |at| if at < window.end { 1.0 / window.len() as f32 } else { 0.0 };
        let padded = window.start..window.start + longest;
        padded.map(|at| (at.min(window.end - 1) as i64, weight(at))).collect()
    };
    (0..to).map(window).map(taps).collect()
}

impl Tensor {
    /// `[batch, channels, ..]` with the further dimensions resized to `size`.
    #[track_caller]
    pub fn interpolate(&self, size: impl AsRef<[usize]>, mode: Interpolation) -> Tensor {
        self.check_float("interpolate");
        let size = size.as_ref();
        let fits =
            self.rank() == size.len() + 2 && !size.contains(&0) && !self.shape()[2..].contains(&0);
        assert!(fits, "interpolate: cannot resize {:?} to {size:?}", self.shape());
        let is_nearest = mode == Interpolation::Nearest;
        let mut x = if is_nearest { self.clone() } else { self.to(DType::F32) };
        for (axis, &to) in (2..).zip(size) {
            let from = x.size(axis);
            if to == from || is_nearest && to.is_multiple_of(from) {
                x = x.repeat_interleave(to / from, axis);
            } else {
                let taps: Vec<_> = (0..to).map(|position| mode.taps(position, from, to)).collect();
                x = x.weighted_sums(axis, &taps);
            }
        }
        x.to(self.dtype())
    }

    /// The means of `length` windows that cover `[batch, channels, length]`.
    #[track_caller]
    pub fn adaptive_avg_pool1d(&self, length: usize) -> Tensor {
        self.check_image("adaptive_avg_pool1d", 1);
        self.unsqueeze(2).adaptive_avg_pool2d([1, length]).squeeze(2)
    }

    /// The means of `size` windows that cover `[batch, channels, height, width]`.
    #[track_caller]
    pub fn adaptive_avg_pool2d(&self, size: impl PerAxis) -> Tensor {
        self.check_image("adaptive_avg_pool2d", 2);
        let size = setting("output's size", size, 1);
        if size == [1, 1] {
            return self.mean_dim([2, 3], true);
        }
        if let Some(tiles) = self.tiles(size) {
            return self.avg_pool2d(&tiles);
        }
        let rows = self.to(DType::F32).weighted_sums(2, &adaptive_taps(self.size(2), size[0]));
        rows.weighted_sums(3, &adaptive_taps(self.size(3), size[1])).to(self.dtype())
    }

    /// The greatest elements of `length` windows that cover `[batch, channels, length]`.
    #[track_caller]
    pub fn adaptive_max_pool1d(&self, length: usize) -> Tensor {
        self.check_image("adaptive_max_pool1d", 1);
        self.unsqueeze(2).adaptive_max_pool2d([1, length]).squeeze(2)
    }

    /// The greatest elements of `size` windows that cover `[batch, channels, height, width]`.
    #[track_caller]
    pub fn adaptive_max_pool2d(&self, size: impl PerAxis) -> Tensor {
        self.check_image("adaptive_max_pool2d", 2);
        let size = setting("output's size", size, 1);
        if let Some(tiles) = self.tiles(size) {
            return self.max_pool2d(&tiles);
        }
        // Across first, so that of equal elements the first in row-major order wins.
        let across =
            self.at_taps(3, &adaptive_taps(self.size(3), size[1])).max_with_index(4, false).0;
        across.at_taps(2, &adaptive_taps(self.size(2), size[0])).max_with_index(3, false).0
    }

    /// The windows that cut this image into `count` equal tiles, if there are such.
    #[track_caller]
    fn tiles(&self, count: [usize; 2]) -> Option<PoolOptions> {
        let (height, width) = (self.size(2), self.size(3));
        let divides = height.is_multiple_of(count[0]) && width.is_multiple_of(count[1]);
        divides.then(|| PoolOptions::new([height / count[0], width / count[1]]))
    }

    /// The elements that `taps` name, with `axis` split in two: the lists, and the taps of each.
    #[track_caller]
    fn at_taps(&self, axis: usize, taps: &[Vec<(i64, f32)>]) -> Tensor {
        let positions: Vec<i64> = taps.iter().flatten().map(|&(position, _)| position).collect();
        let count = positions.len();
        let mut shape = self.shape_with(axis, taps.len());
        shape.insert(axis + 1, taps[0].len());
        self.index_select(axis, &Tensor::from_vec(positions, [count], self.device())).reshape(shape)
    }

    #[track_caller]
    fn weighted_sums(&self, axis: usize, taps: &[Vec<(i64, f32)>]) -> Tensor {
        let values = self.at_taps(axis, taps);
        let mut shape: Shape = smallvec![1; values.rank()];
        (shape[axis], shape[axis + 1]) = (taps.len(), taps[0].len());
        let weights = taps.iter().flatten().map(|&(_, weight)| weight).collect();
        let weights = Tensor::from_vec::<f32>(weights, shape, self.device());
        // A tap without weight must not turn an infinity into NaN.
        let zero = weights.constant(0.0);
        weights.eq(&zero).select(&zero, values * &weights).sum_dim(axis + 1, false)
    }
}
