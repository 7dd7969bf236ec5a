use rushlight::DType::{BF16, F32, I64, U8};
use rushlight::prelude::*;
use rushlight::testing::devices;

use super::{FLOATS, INTEGERS, WIDE};
use crate::support::check;

const SHAPE: [usize; 3] = [5, 4, 7];

#[test]
fn picking_along_each_dimension() {
    let devices = devices();
    for (dim, size) in SHAPE.into_iter().enumerate() {
        let resized =
            |size| std::array::from_fn::<_, 3, _>(|d| if d == dim { size } else { SHAPE[d] });
        check(&devices, &format!("index_select along {dim}"), |inputs| {
            inputs.float(&SHAPE, F32).index_select(dim, &inputs.integer(&[9], I64, 0..size as i64))
        });
        check(&devices, &format!("gather along {dim}"), |inputs| {
            inputs.float(&SHAPE, F32).gather(dim, &inputs.integer(&resized(6), I64, 0..size as i64))
        });
        check(&devices, &format!("narrow along {dim}"), |inputs| {
            inputs.float(&SHAPE, F32).narrow(dim, 1, 2)
        });
        check(&devices, &format!("slice_scatter along {dim}"), |inputs| {
            inputs.float(&SHAPE, F32).slice_scatter(&inputs.float(&resized(2), F32), dim, size - 3)
        });
    }
}

#[test]
fn embeddings() {
    let devices = devices();
    for dtype in FLOATS {
        check(&devices, &format!("of {dtype}"), |inputs| {
            inputs.integer(&[3, 17], I64, 0..11).embedding(&inputs.float(&[11, 24], dtype))
        });
    }
    for dtype in INTEGERS {
        check(&devices, &format!("by {dtype}"), |inputs| {
            inputs.integer(&[6], dtype, 0..200).embedding(&inputs.float(&[200, 3], F32))
        });
    }
    for (rows, width, count) in [(WIDE, 3, 300), (3, 130, 2500), (1, 1, 1), (4, 5, 0), (4, 0, 5)] {
        check(&devices, &format!("{count} of {rows} rows of {width}"), |inputs| {
            inputs
                .integer(&[count], I64, 0..rows as i64)
                .embedding(&inputs.float(&[rows, width], F32))
        });
    }
    check(&devices, "a table that is also the output's weight", |inputs| {
        let table = inputs.float(&[13, 8], F32);
        inputs.integer(&[2, 5], I64, 0..13).embedding(&table).tanh().linear(&table, None)
    });
}

#[test]
fn sources_and_indices_that_are_computed() {
    let devices = devices();
    check(&devices, "from a strided view", |inputs| {
        inputs.float(&[6, 9], BF16).split(&[2, 7], 1)[1]
            .t()
            .index_select(0, &inputs.integer(&[4], I64, 0..7))
    });
    check(&devices, "from a repeat", |inputs| {
        inputs.float(&[3], F32).expand([5, 3]).gather(0, &inputs.integer(&[2, 3], I64, 0..5))
    });
    check(&devices, "by its own maximum", |inputs| {
        let x = inputs.float(&[6, 9], F32).sin();
        x.exp().gather(1, &x.argmax(1, true))
    });
    check(&devices, "by picked indices", |inputs| {
        let indices =
            inputs.integer(&[8], I64, 0..5).index_select(0, &inputs.integer(&[11], I64, 0..8));
        inputs.float(&[5, 2], F32).index_select(0, &indices).narrow(0, 3, 6)
    });
    check(&devices, "from counting numbers", |inputs| {
        Tensor::arange(9, &inputs.device).narrow(0, 2, 5)
    });
    check(&devices, "of bytes", |inputs| inputs.integer(&[4, 9], U8, 0..256).narrow(1, 3, 5));
    check(&devices, "of booleans", |inputs| {
        inputs.mask(&[4, 9]).slice_scatter(&inputs.mask(&[4, 2]), 1, 7)
    });
}
