use rushlight_ir::DType::{self, BF16, F16, F32, U8};
use rushlight_ir::library::{Call, Library, PackedProduct, Role};

use super::{Arena, Expected, decode, encode};

const BLOCK: usize = PackedProduct::BLOCK;

fn check(op: PackedProduct) {
    let PackedProduct { rows, inputs, outputs, dtype, weight_dtype, group } = op;
    let mut arena = Arena::default();
    let (input, output) = (arena.random(dtype, rows * inputs), arena.random(dtype, rows * outputs));
    let [codes, scale_codes] = [op.blocks() * BLOCK / 2, op.blocks()].map(|n| arena.random(U8, n));
    let [meanings, scales, book] = [16, op.blocks(), 257].map(|len| arena.random(F32, len));

    let float = |place, index| arena.get(place, F32, index) as f32;
    let byte = |place, index| arena.get(place, U8, index) as usize;
    let scale = |block: usize| match group {
        Some(group) => {
            float(book, byte(scale_codes, block)) * float(scales, block / group) + float(book, 256)
        }
        None => float(scales, block),
    };
    let rounded = |value, dtype: DType| decode(dtype, &encode(dtype, value));
    let weight = Vec::from_iter((0..outputs * inputs).map(|at| {
        let both = byte(codes, at / BLOCK * (BLOCK / 2) + at % (BLOCK / 2));
        let code = if at % BLOCK < BLOCK / 2 { both >> 4 } else { both & 15 };
        rounded(rounded((float(meanings, code) * scale(at / BLOCK)).into(), weight_dtype), dtype)
    }));
    let mut expected = Expected::default();
    for at in 0..rows * outputs {
        let (row, weights) = (at / outputs, &weight[at % outputs * inputs..]);
        let term = |i| arena.get(input, dtype, row * inputs + i) * weights[i];
        expected.set(output, dtype, at, (0..inputs).map(term).sum());
    }
    let places = [
        (Role::Input, input),
        (Role::Weight, codes),
        (Role::Meanings, meanings),
        (Role::Scale, scales),
        (Role::ScaleCodes, scale_codes),
        (Role::ScaleMeanings, book),
        (Role::Output, output),
    ];
    expected.check(&arena, &[Call::dense(Library::PackedProduct(op), &places).into()], 1e-5);
}

#[test]
fn products_in_four_bits_match_naive_code_in_each_pair_of_types() {
    for dtype in [F32, BF16, F16] {
        for weight_dtype in [F32, BF16, F16] {
            for (rows, inputs, outputs, group) in [
                (1, 192, 203, Some(256)),
                (1, 64, 3, None),
                (2, 64, 98, None),
                (32, 128, 7, Some(5)),
            ] {
                check(PackedProduct { rows, inputs, outputs, dtype, weight_dtype, group });
            }
        }
    }
}
