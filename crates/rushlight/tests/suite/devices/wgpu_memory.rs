//! Plans that depend on the size of a wgpu device's memory.

use rushlight::DType::{BF16, F32};
use rushlight::prelude::*;
use rushlight::testing;

use crate::support::{Tolerance, Values, integers};

const ROWS: usize = 1000;
/// An odd length, as GPT-2's vocabulary has.
const CLASSES: usize = 4099;

/// A language model's loss, and the gradients of its head's two factors.
fn head(dtype: DType, device: &Device) -> [Values; 3] {
    device.seed(1);
    let [hidden, weight] =
        [ROWS, CLASSES].map(|rows| Parameter::new(&Tensor::randn([rows, 8], device)).unwrap());
    let labels = Vec::from_iter((0..ROWS).map(|row| (row * 37 % CLASSES) as i64));
    let results = device.step(|| {
        let logits = autocast(dtype, || hidden.tensor().matmul(&weight.tensor().t()));
        let loss = logits.cross_entropy(&integers(&labels, [ROWS], device));
        let gradients = loss.backward();
        let [of_hidden, of_weight] =
            [&hidden, &weight].map(|it| gradients.get(it).unwrap().clone());
        (loss, of_hidden, of_weight)
    });
    let (loss, of_hidden, of_weight) = results.unwrap();
    [loss, of_hidden, of_weight].each_ref().map(Values::read)
}

#[test]
fn logits_that_are_larger_than_the_memory_are_computed_in_chunks() {
    for dtype in [F32, BF16] {
        let logit_bytes = ROWS * CLASSES * dtype.size();
        let Some(device) = testing::wgpu_with_memory_of(logit_bytes / 2) else { return };
        for (found, expected) in
            head(dtype, &device).iter().zip(head(dtype, &Device::cpu().unwrap()))
        {
            assert_eq!(found.difference(&expected, Tolerance::of(dtype)), None, "{dtype}");
        }
    }
}
