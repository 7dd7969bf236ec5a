//! What the functions that are formulas over the primitive ones share.

use crate::autograd::Region;
use crate::{DType, Tensor};

/// A function that computes in f32 and rounds once. Its gradient starts over from the input, since
/// that is cheaper than keeping the f32 intermediates.
pub(super) struct Formula {
    region: Region,
    dtype: DType,
}

impl Formula {
    /// Begins a formula, and gives its input in f32.
    #[track_caller]
    pub fn of(name: &str, input: &Tensor) -> (Formula, Tensor) {
        input.check_float(name);
        (Formula { region: Region::begin(), dtype: input.dtype() }, input.to(DType::F32))
    }

    #[track_caller]
    pub fn gives(self, result: Tensor) -> Tensor {
        self.region.end(result.to(self.dtype))
    }
}
