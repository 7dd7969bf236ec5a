//! Finds the tokens that a model was never trained on.
//!
//! The rows of such tokens get the same gradients throughout pretraining, and so end up alike.
//! Whatever the blocks learn, such a token's logit cannot rise above those of its twins.

use rushlight::{DType, Result, Tensor};

/// Rows are alike if they lie within this share of the usual distance from the mean row. For
/// `<|im_end|>` the share is 0.02 in SmolLM2-135M and 0.2 in SmolLM2-135M-Instruct.
const ALIKE: f64 = 0.1;

/// Those of `ids` whose row is like another, or is what new rows start as: zero or the mean row.
pub(crate) fn among(ids: &[u32], table: &Tensor) -> Result<Vec<u32>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let device = table.device();
    // The cast fuses into each sum, so the table is not copied.
    let squared_distances =
        |point: &Tensor| (table.to(DType::F32) - point).square().sum_dim(1, false);
    let mean = device.step(|| table.to(DType::F32).mean_dim(0, false))?;
    let limit = device.step(|| squared_distances(&mean).mean() * ALIKE.powi(2))?;
    let mut untrained = Vec::new();
    for &id in ids {
        let is_untrained = device.step(|| {
            let row = table.narrow(0, id as usize, 1).to(DType::F32);
            let has_twin = squared_distances(&row).le(&limit).to(DType::F32).sum().gt(1.0);
            has_twin | row.square().sum().le(&limit) | (&row - &mean).square().sum().le(&limit)
        })?;
        if is_untrained.item()? {
            untrained.push(id);
        }
    }
    Ok(untrained)
}
