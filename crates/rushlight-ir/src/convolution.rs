//! Windows that slide over images, as convolution and pooling have them.
//!
//! Images are `[batch, height, width, channels]`. A *stop* is a place where the window rests, and
//! a *tap* is one of the pixels that it reads there.

use crate::DType;

/// How a window moves along one axis. Only the padding may be 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slide {
    /// The number of taps.
    pub size: usize,
    /// From one stop to the next.
    pub stride: usize,
    /// How far before the image the first stop begins.
    pub padding: usize,
    /// From one tap to the next.
    pub dilation: usize,
}

/// Down, then across. Taps are numbered row by row.
pub type Window = [Slide; 2];

impl Slide {
    /// The pixels from the first tap to the last.
    pub fn span(self) -> usize {
        (self.size - 1) * self.dilation + 1
    }

    /// The stops that fit an axis of `len` pixels with padding at both ends.
    pub fn stops(self, len: usize) -> usize {
        (len + 2 * self.padding).checked_sub(self.span()).map_or(0, |room| room / self.stride + 1)
    }

    /// The pixel that a tap reads, unless that lies outside `0..len`.
    #[inline]
    pub fn pixel(self, stop: usize, tap: usize, len: usize) -> Option<usize> {
        let padded = stop * self.stride + tap * self.dilation;
        padded.checked_sub(self.padding).filter(|&pixel| pixel < len)
    }

    /// Whether `stops` windows cover `len` pixels side by side.
    pub fn tiles(self, stops: usize, len: usize) -> bool {
        let is_solid = self.span() == self.size && self.padding == 0;
        is_solid && self.size == self.stride && stops * self.size == len
    }
}

/// What a pooling op computes, for each channel. Taps outside the image take no part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pooling {
    /// `(image)` gives the greatest tap at each stop, and the number of the first tap that has
    /// that value or is NaN, in the type [`tap_type`].
    Max,
    /// `(image, chosen taps?)` gives the sum of the taps at each stop, or the chosen one.
    Sum,
    /// `(stops, chosen taps?)` adds each stop's value to its taps: the transpose of `Sum`.
    Spread,
}

/// The narrowest type that holds the number of any tap.
pub fn tap_type(window: &Window) -> DType {
    if window[0].size * window[1].size <= 256 { DType::U8 } else { DType::I32 }
}

/// The three tensors of a convolution. Its passes each compute one from the other two, which are
/// their arguments in this order; for the first two, that is a gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// `[batch, height, width, channels]`.
    Input,
    /// `[filters, taps down, taps across, channels / groups]`.
    Weight,
    /// `[batch, stops down, stops across, filters]`.
    Output,
}

impl Role {
    /// The roles of the arguments of the pass that computes this one.
    pub fn others(self) -> [Role; 2] {
        match self {
            Role::Input => [Role::Weight, Role::Output],
            Role::Weight => [Role::Input, Role::Output],
            Role::Output => [Role::Input, Role::Weight],
        }
    }

    /// The result and the arguments of the pass that computes this one, in the order of the roles.
    pub fn arrange<T>(self, result: T, [first, second]: [T; 2]) -> [T; 3] {
        match self {
            Role::Input => [result, first, second],
            Role::Weight => [first, result, second],
            Role::Output => [first, second, result],
        }
    }
}

/// The sizes and settings of one pass of a convolution, which sums in f32. No size is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct ConvolutionProblem {
    pub result: Role,
    pub dtype: DType,
    pub batch: usize,
    /// The input's height and width.
    pub image: [usize; 2],
    pub channels: usize,
    pub filters: usize,
    pub groups: usize,
    pub window: Window,
}

impl ConvolutionProblem {
    /// The pass whose result has `shape`, and whose arguments have the shapes `args`.
    pub(crate) fn of(
        result: Role,
        window: Window,
        dtype: DType,
        shape: &[usize],
        args: [&[usize]; 2],
    ) -> Self {
        let [input, weight, _] = result.arrange(shape, args);
        ConvolutionProblem {
            result,
            dtype,
            batch: input[0],
            image: [input[1], input[2]],
            channels: input[3],
            filters: weight[0],
            groups: input[3] / weight[3],
            window,
        }
    }

    /// The output's height and width.
    pub fn stops(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.window[axis].stops(self.image[axis]))
    }

    /// The stops in the whole batch.
    pub fn all_stops(&self) -> usize {
        self.batch * self.stops()[0] * self.stops()[1]
    }

    /// The weights of one filter.
    pub fn filter_len(&self) -> usize {
        self.window[0].size * self.window[1].size * self.channels / self.groups
    }

    /// The shapes of the tensors, in the order of the roles.
    pub fn shapes(&self) -> [[usize; 4]; 3] {
        let ConvolutionProblem { batch, image, channels, filters, groups, window, .. } = *self;
        [
            [batch, image[0], image[1], channels],
            [filters, window[0].size, window[1].size, channels / groups],
            [batch, self.stops()[0], self.stops()[1], filters],
        ]
    }
}
