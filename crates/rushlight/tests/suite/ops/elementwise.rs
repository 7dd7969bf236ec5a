use rushlight::DType::{BF16, Bool, F16, F32, I32, I64, U8, U32};
use rushlight::prelude::*;
use rushlight::testing::devices;

use super::{FLOATS, INTEGERS};
use crate::support::{Inputs, Tolerance, check, floats, integers};

type Unary = (&'static str, fn(&Tensor) -> Tensor);
type Binary = (&'static str, fn(&Tensor, &Tensor) -> Tensor);

const OF_ANY_FLOAT: [Unary; 14] = [
    ("neg", |x| -x),
    ("abs", Tensor::abs),
    ("exp", Tensor::exp),
    ("tanh", Tensor::tanh),
    ("erf", Tensor::erf),
    ("sin", Tensor::sin),
    ("cos", Tensor::cos),
    ("floor", Tensor::floor),
    ("sigmoid", Tensor::sigmoid),
    ("gelu", Tensor::gelu),
    ("gelu_tanh", Tensor::gelu_tanh),
    ("square", Tensor::square),
    ("relu", Tensor::relu),
    ("clamp", |x| x.clamp(-0.5, 1.25)),
];

const OF_POSITIVE_FLOATS: [Unary; 4] = [
    ("log", Tensor::log),
    ("sqrt", Tensor::sqrt),
    ("rsqrt", Tensor::rsqrt),
    ("pow", |x| x.pow(1.5)),
];

const ARITHMETIC: [Binary; 5] = [
    ("add", |a, b| a + b),
    ("sub", |a, b| a - b),
    ("mul", |a, b| a * b),
    ("maximum", |a, b| a.maximum(b)),
    ("minimum", |a, b| a.minimum(b)),
];

const DIVISION_AND_POWER: [Binary; 2] = [("div", |a, b| a / b), ("pow", |a, b| a.pow(b))];

const EXTREMES: [f32; 13] = {
    let infinity = f32::INFINITY;
    [-infinity, -100.0, -3.0, -1.0, -0.5, -0.0, 0.0, 0.5, 1.0, 2.0, 100.0, infinity, f32::NAN]
};

fn comparisons(a: &Tensor, b: &Tensor) -> Tensor {
    Tensor::stack(&[a.eq(b), a.ne(b), a.lt(b), a.le(b), a.gt(b), a.ge(b)], 0)
}

#[test]
fn functions_of_one_float() {
    let devices = devices();
    for (functions, range) in [(&OF_ANY_FLOAT[..], -3.0..3.0), (&OF_POSITIVE_FLOATS, 0.1..4.0)] {
        for (name, function) in functions {
            for dtype in FLOATS {
                check(&devices, &format!("{name} of {dtype}"), |inputs| {
                    function(&inputs.float_in(&[3, 37], dtype, range.clone()))
                });
            }
        }
    }
}

#[test]
fn functions_of_two_floats() {
    let devices = devices();
    for (name, function) in ARITHMETIC.iter().chain(&DIVISION_AND_POWER) {
        for dtype in FLOATS {
            check(&devices, &format!("{name} of {dtype}"), |inputs| {
                function(
                    &inputs.float_in(&[3, 37], dtype, 0.3..2.0),
                    &inputs.float(&[3, 37], dtype),
                )
            });
        }
    }
}

#[test]
fn zeros_infinities_and_nan() {
    let devices = devices();
    for (name, function) in OF_ANY_FLOAT.iter().chain(&OF_POSITIVE_FLOATS) {
        check(&devices, name, |inputs| {
            inputs.tolerate(Tolerance::Absolute(1e-3));
            function(&floats(&EXTREMES, [13], &inputs.device))
        });
    }
    let pairs =
        |inputs: &Inputs| [[13, 1], [1, 13]].map(|shape| floats(&EXTREMES, shape, &inputs.device));
    for (name, function) in ARITHMETIC.iter().chain(&DIVISION_AND_POWER) {
        check(&devices, name, |inputs| {
            inputs.tolerate(Tolerance::Absolute(1e-3));
            let [a, b] = pairs(inputs);
            // Finite powers span too many magnitudes for one tolerance.
            let result = function(&a, &b);
            result.abs().gt(100.0).select(result.clamp(-100.0, 100.0), &result)
        });
    }
    check(&devices, "comparisons", |inputs| {
        let [a, b] = pairs(inputs);
        comparisons(&a, &b)
    });
    check(&devices, "is_finite", |inputs| floats(&EXTREMES, [13], &inputs.device).is_finite());
}

#[test]
fn broadcasting() {
    let devices = devices();
    let shapes: [(&[usize], &[usize]); 10] = [
        (&[], &[]),
        (&[1], &[]),
        (&[], &[5, 3]),
        (&[0, 3], &[3]),
        (&[2, 0], &[2, 1]),
        (&[7, 1], &[1, 9]),
        (&[2, 1, 5, 1], &[3, 1, 4]),
        (&[2, 3, 2, 1, 3, 2], &[3, 1, 2, 1, 2]),
        (&[300, 64], &[64]),
        (&[3, 4099], &[3, 1]),
    ];
    for (a, b) in shapes {
        for dtype in [F32, BF16] {
            check(&devices, &format!("{dtype} {a:?} times {b:?}"), |inputs| {
                inputs.float(a, dtype) * inputs.float(b, dtype)
            });
        }
    }
}

#[test]
fn plain_numbers_and_mixed_float_types() {
    let devices = devices();
    for dtype in FLOATS {
        check(&devices, &format!("numbers with {dtype}"), |inputs| {
            let x = inputs.float_in(&[11], dtype, 1.0..2.0);
            (2.5 - &x * 0.3) * (1.0 / x + 2)
        });
    }
    check(&devices, "bf16 and f16", |inputs| inputs.float(&[9], BF16) * inputs.float(&[9], F16));
    check(&devices, "f32 and bf16", |inputs| inputs.float(&[4, 9], F32) + inputs.float(&[9], BF16));
    check(&devices, "a lone f32", |inputs| inputs.float(&[9], BF16) * inputs.float(&[], F32));
}

#[test]
fn selection_and_interpolation() {
    let devices = devices();
    for dtype in FLOATS {
        check(&devices, &format!("select of {dtype}"), |inputs| {
            inputs
                .mask(&[4, 1, 7])
                .select(inputs.float(&[3, 7], dtype), inputs.float(&[4, 3, 1], dtype))
        });
        check(&devices, &format!("lerp of {dtype}"), |inputs| {
            let weight = inputs.float_in(&[7], dtype, 0.0..1.0);
            inputs.float(&[3, 7], dtype).lerp(&inputs.float(&[3, 1], dtype), weight)
        });
    }
    check(&devices, "select of numbers", |inputs| inputs.mask(&[9]).select(3, -4));
    check(&devices, "logic", |inputs| {
        let (a, b) = (inputs.mask(&[5, 7]), inputs.mask(&[7]));
        Tensor::stack(&[&a & &b, &a | &b, !&a, a.eq(&b), a.ne(&b), a.select(&b, !&b)], 0)
    });
}

#[test]
fn integer_arithmetic_wraps() {
    let devices = devices();
    for dtype in INTEGERS {
        for limit in [4, 1 << 40] {
            let pair = |inputs: &mut Inputs| {
                let [a, b] = [[5, 7].as_slice(), &[7]]
                    .map(|shape| inputs.integer(shape, I64, -limit..limit));
                [(a * 3 + 1).to(dtype), b.to(dtype)]
            };
            check(&devices, &format!("arithmetic of {dtype}"), |inputs| {
                let [a, b] = pair(inputs);
                let mut results = ARITHMETIC.map(|(_, function)| function(&a, &b)).to_vec();
                results.extend([-&a, a.abs(), a.relu(), a.clamp(-2, 300), (&a + 200).maximum(&b)]);
                Tensor::stack(&results, 0)
            });
            check(&devices, &format!("comparisons of {dtype}"), |inputs| {
                let [a, b] = pair(inputs);
                comparisons(&a, &b)
            });
        }
    }
}

#[test]
fn casts_between_all_types() {
    let devices = devices();
    let fractions =
        [0.7, -0.7, 1.003_906_2, 1.011_718_8, 255.9, 256.0, -129.5, 65_520.0, 3e9, -3e9, 1e30];
    let whole =
        [0, 1, -1, 255, 256, 257, 2049, 16_777_217, 1 << 31, (1 << 32) + 5, i64::MAX, i64::MIN];
    let all = [F32, BF16, F16, I64, I32, U32, U8, Bool];
    for from in all {
        let source = |device: &Device| {
            if from.is_float() {
                floats(&[&EXTREMES[..], &fractions].concat(), [24], device).to(from)
            } else {
                integers(&whole, [12], device).to(from)
            }
        };
        let results = |device: &Device| {
            let source = device.step(|| source(device)).unwrap();
            device
                .step(|| all.map(|to| source.to(to)))
                .unwrap()
                .map(|cast| crate::support::Values::read(&cast))
        };
        let expected = results(&rushlight::testing::oracle());
        for device in &devices {
            for (actual, expected) in results(device).iter().zip(&expected) {
                let difference = actual.difference(expected, Tolerance::Absolute(0.0));
                assert_eq!(difference, None, "from {from} on {device}");
            }
        }
    }
    check(&devices, "the gradient of a cast", |inputs| {
        inputs.rounds_to(BF16);
        inputs.float(&[33], F32).to(BF16).to(F16)
    });
}

#[test]
fn more_operands_than_one_kernel_takes() {
    check(&devices(), "a sum of 100 products", |inputs| {
        inputs.without_second_derivative();
        let terms = (0..100).map(|term| inputs.float(&[21], F32) * f64::from(term));
        terms.reduce(|sum, term| sum + term).unwrap()
    });
}
