use std::sync::Arc;

use rushlight_ir::kernel::{Access, Instr, Kernel, Operand, Store, StoreKind};
use rushlight_ir::layout::{Axes, Axis};
use rushlight_ir::ops::UnaryOp::{Cos, Erf, Exp, Log, Sin, Tanh};
use rushlight_ir::plan::Action;
use rushlight_ir::{Class, DType};

use super::{Arena, naive};

/// The distance from `exact` to `actual`, in units of the last place of an f32.
fn error(actual: f64, exact: f64) -> f64 {
    let rounded = exact as f32;
    if rounded.is_nan() || rounded.is_infinite() || exact == 0.0 {
        let same = if exact.is_nan() {
            actual.is_nan()
        } else {
            (actual as f32).to_bits() == rounded.to_bits()
        };
        return if same { 0.0 } else { f64::INFINITY };
    }
    (actual - exact).abs() / f64::from(rounded.abs().next_up() - rounded.abs())
}

#[test]
fn elementary_functions_are_within_three_units_of_the_last_place() {
    let special = [0.0, 1.0, 44.0, 88.72, 88.73, 103.9, 1e-45, f32::MAX, f32::INFINITY, f32::NAN];
    let every_magnitude = (0..=u32::MAX).step_by(65_521).map(f32::from_bits);
    let usual = (1..40_000).map(|i| i as f32 / 3_001.0);
    let inputs: Vec<f64> = special
        .into_iter()
        .chain(usual)
        .flat_map(|x| [x, -x])
        .chain(every_magnitude)
        .map(f64::from)
        .collect();
    let mut arena = Arena::default();
    let places =
        vec![arena.push(DType::F32, inputs.clone()), arena.push(DType::F32, inputs.clone())];
    let cols = Axes::from_slice(&[Axis { size: inputs.len(), stride: 1 }]);
    let access = Access { rows: Axes::new(), cols };
    for op in [Exp, Log, Tanh, Erf, Sin, Cos] {
        let kernel = Arc::new(Kernel {
            rows: 1,
            cols: inputs.len(),
            rows_per_block: None,
            operands: vec![Operand { dtype: DType::F32, access: access.clone(), alignment: 4 }; 2],
            body: vec![(Class::F32, Instr::Load(0)), (Class::F32, Instr::Unary(op, 0))],
            stores: vec![Store { kind: StoreKind::Element, operand: 1, value: 1 }],
        });
        for (results, _) in arena.run(&[Action::Kernel { kernel, places: places.clone() }]) {
            for (index, &x) in inputs.iter().enumerate() {
                let actual = results.get(places[1], DType::F32, index);
                let error = error(actual, naive::unary(op, x));
                assert!(error <= 3.0, "{op:?}({x:e}) = {actual:e} is off by {error} units");
            }
        }
    }
}
