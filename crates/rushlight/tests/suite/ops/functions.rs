use rushlight::DType::{BF16, F32, I32, I64};
use rushlight::IGNORED_LABEL;
use rushlight::prelude::*;
use rushlight::testing::devices;

use super::{FLOATS, WIDE};
use crate::support::{Inputs, check};

/// Short, odd, aligned, at the edge of what registers hold, and far beyond it.
const ROWS: [(DType, [usize; 2]); 10] = [
    (F32, [0, 5]),
    (F32, [1, 5]),
    (F32, [7, 33]),
    (BF16, [7, 33]),
    (DType::F16, [7, 33]),
    (F32, [300, 64]),
    (BF16, [37, 768]),
    (F32, [3, 4097]),
    (F32, [2, WIDE]),
    (BF16, [2, WIDE]),
];

fn over_rows(name: &str, function: impl Fn(&mut Inputs, Tensor) -> Tensor) {
    let devices = devices();
    for (dtype, shape) in ROWS {
        check(&devices, &format!("{name} of {dtype} {shape:?}"), |inputs| {
            let x = inputs.float(&shape, dtype);
            function(inputs, x)
        });
    }
}

#[test]
fn softmax_over_rows() {
    over_rows("softmax", |_, x| x.softmax(-1));
    over_rows("log_softmax", |_, x| x.log_softmax(-1));
}

#[test]
fn softmax_over_other_dimensions() {
    let devices = devices();
    for (shape, dim) in [([6, 3, 5], 0), ([6, 3, 5], 1), ([4, 1, 5], 1), ([4, 0, 5], 1)] {
        let label = format!("{shape:?} along {dim}");
        check(&devices, &label, |inputs| inputs.float(&shape, F32).softmax(dim));
        check(&devices, &label, |inputs| inputs.float(&shape, F32).log_softmax(dim));
    }
    check(&devices, "large logits", |inputs| {
        inputs.float_in(&[4, 9], F32, 995.0..1000.0).softmax(1)
    });
    check(&devices, "masked logits", |inputs| {
        let hidden = inputs.mask(&[4, 9]) & Tensor::arange(9, &inputs.device).gt(0);
        hidden.select(f64::NEG_INFINITY, inputs.float(&[4, 9], F32)).softmax(1)
    });
}

#[test]
fn norms_over_rows() {
    over_rows("layer_norm", |inputs, x| {
        let [weight, bias] = [(); 2].map(|()| inputs.float(&[x.size(1)], F32));
        x.layer_norm(Some(&weight), Some(&bias), 1e-5)
    });
    over_rows("rms_norm", |inputs, x| {
        x.rms_norm(Some(&inputs.float(&[x.size(1)], x.dtype())), 1e-6)
    });
}

#[test]
fn norms_with_parts_left_out() {
    let devices = devices();
    check(&devices, "bare layer_norm", |inputs| {
        inputs.float(&[2, 3, 9], F32).layer_norm(None, None, 0.1)
    });
    check(&devices, "bare rms_norm", |inputs| inputs.float(&[9], F32).rms_norm(None, 0.1));
    check(&devices, "only a bias", |inputs| {
        inputs.float(&[3, 9], F32).layer_norm(None, Some(&inputs.float(&[9], F32)), 1e-5)
    });
    check(&devices, "only a weight, of a transpose", |inputs| {
        inputs.float(&[2, 9, 4], F32).t().layer_norm(Some(&inputs.float(&[9], F32)), None, 1e-5)
    });
}

#[test]
fn cross_entropy_over_rows() {
    over_rows("cross_entropy_per_label", |inputs, x| {
        x.cross_entropy_per_label(&inputs.integer(&[x.size(0)], I64, 0..x.size(1) as i64))
    });
}

#[test]
fn cross_entropy_with_ignored_labels() {
    let devices = devices();
    for dtype in FLOATS {
        check(&devices, &format!("of {dtype}"), |inputs| {
            let labels =
                inputs.mask(&[3, 5]).select(inputs.integer(&[3, 5], I32, 0..11), IGNORED_LABEL);
            inputs.float(&[3, 5, 11], dtype).cross_entropy(&labels)
        });
    }
    check(&devices, "of one class", |inputs| {
        inputs.float(&[4, 1], F32).cross_entropy(&inputs.integer(&[4], I64, 0..1))
    });
    check(&devices, "of one row", |inputs| {
        inputs.float(&[6], F32).cross_entropy(&inputs.integer(&[], I64, 0..6))
    });
}

#[test]
fn a_language_model_head() {
    let devices = devices();
    for dtype in [F32, BF16] {
        check(&devices, &format!("in {dtype}"), |inputs| {
            inputs.rounds_to(dtype);
            let table = inputs.float_in(&[WIDE, 8], F32, -0.3..0.3);
            let [ids, labels] = [(); 2].map(|()| inputs.integer(&[2, 3], I64, 0..WIDE as i64));
            let hidden = ids.embedding(&table).layer_norm(None, None, 1e-5);
            autocast(dtype, || hidden.linear(&table, None)).cross_entropy(&labels)
        });
    }
}

#[test]
fn dropout() {
    let devices = devices();
    for dtype in FLOATS {
        for rate in [0.0, 0.3, 1.0] {
            check(&devices, &format!("{rate} of {dtype}"), |inputs| {
                inputs.float(&[5, 67], dtype).dropout(rate)
            });
        }
    }
    check(&devices, "between views", |inputs| {
        inputs.float(&[6, 10], F32).t().dropout(0.5).reshape([4, 15]).t()
    });
    check(&devices, "before a norm", |inputs| {
        (inputs.float(&[6, 40], F32).dropout(0.2) + inputs.float(&[6, 40], F32))
            .layer_norm(None, None, 1e-5)
    });
}
