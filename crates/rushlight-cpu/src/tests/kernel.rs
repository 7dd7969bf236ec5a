use std::sync::Arc;

use rushlight_ir::DType::{self, BF16, Bool, F16, F32, I32, I64, U8, U32};
use rushlight_ir::backend::IndexFault;
use rushlight_ir::kernel::{Access, Instr, Kernel, Operand, Store, StoreKind, Value};
use rushlight_ir::layout::{Axes, Axis, position};
use rushlight_ir::ops::{BinaryOp, ReduceOp, UnaryOp};
use rushlight_ir::plan::{Action, Place};
use rushlight_ir::{Class, Literal};

use super::{Arena, naive};
use crate::kernel::Patch;

/// Single values, rows that share a tile, rows of one tile and of several, and rows of many tasks.
const SHAPES: [(usize, usize); 9] = [
    (1, 1),
    (700, 1),
    (3001, 7),
    (37, 64),
    (23, 768),
    (9, 1500),
    (1, 40_001),
    (3, 17_000),
    (5, 33),
];

/// A kernel that is being written, with its data.
struct Builder {
    kernel: Kernel,
    places: Vec<Place>,
    arena: Arena,
}

fn axes(list: &[(usize, usize)]) -> Axes {
    let long = list.iter().filter(|(size, _)| *size > 1);
    long.map(|&(size, stride)| Axis { size, stride }).collect()
}

impl Builder {
    fn new((rows, cols): (usize, usize)) -> Builder {
        let (operands, body, stores) = Default::default();
        let kernel = Kernel { rows, cols, rows_per_block: None, operands, body, stores };
        Builder { kernel, places: Vec::new(), arena: Arena::default() }
    }

    /// The access with these strides between rows and between columns.
    fn strides(&self, row: usize, col: usize) -> Access {
        let axis = |size, stride| axes(&[(if stride == 0 { 1 } else { size }, stride)]);
        Access { rows: axis(self.kernel.rows, row), cols: axis(self.kernel.cols, col) }
    }

    fn dense(&self) -> Access {
        self.strides(self.kernel.cols, 1)
    }

    fn operand(&mut self, dtype: DType, access: Access, place: Option<Place>) -> usize {
        let (rows, cols) = (self.kernel.rows, self.kernel.cols);
        let len = position(&access.rows, rows - 1) + position(&access.cols, cols - 1) + 1;
        self.places.push(place.unwrap_or_else(|| self.arena.random(dtype, len)));
        self.kernel.operands.push(Operand { dtype, access, alignment: dtype.size() });
        self.places.len() - 1
    }

    fn push(&mut self, class: Class, instr: Instr) -> Value {
        self.kernel.body.push((class, instr));
        self.kernel.body.len() - 1
    }

    /// Appends an instruction with the class of its last argument.
    fn then(&mut self, instr: Instr) -> Value {
        let class = match instr {
            Instr::Binary(op, ..) if op.compares() => Class::Bool,
            Instr::Convert(_, dtype) => dtype.class(),
            _ => self.kernel.body[instr.args().last().unwrap()].0,
        };
        self.push(class, instr)
    }

    fn load(&mut self, dtype: DType, access: Access) -> Value {
        let operand = self.operand(dtype, access, None);
        self.push(dtype.class(), Instr::Load(operand))
    }

    fn load_these(&mut self, dtype: DType, access: Access, values: &[f64]) -> Value {
        let place = self.arena.push(dtype, values.iter().copied());
        let operand = self.operand(dtype, access, Some(place));
        self.push(dtype.class(), Instr::Load(operand))
    }

    fn store_as(&mut self, kind: StoreKind, dtype: DType, access: Access, value: Value) {
        let operand = self.operand(dtype, access, None);
        self.kernel.stores.push(Store { kind, operand, value });
    }

    /// Stores a value densely, in the widest type of its class.
    fn store(&mut self, value: Value) {
        let class = self.kernel.body[value].0;
        let dtype = [F32, I32, I64, Bool].into_iter().find(|dtype| dtype.class() == class);
        self.store_as(StoreKind::Element, dtype.unwrap(), self.dense(), value);
    }

    /// Stores a value over the elements that the operand `loaded` reads.
    fn overwrite(&mut self, loaded: usize, value: Value) {
        let Operand { dtype, access, .. } = self.kernel.operands[loaded].clone();
        let operand = self.operand(dtype, access, Some(self.places[loaded]));
        self.kernel.stores.push(Store { kind: StoreKind::Element, operand, value });
    }

    fn action(&self) -> Action {
        Action::Kernel { kernel: Arc::new(self.kernel.clone()), places: self.places.clone() }
    }

    fn check(&self, tolerance: f64) {
        let expected = naive::evaluate(&self.kernel, &self.places, &self.arena);
        expected.check(&self.arena, &[self.action()], tolerance);
    }
}

#[test]
fn each_op_takes_elements_rows_and_single_values() {
    use BinaryOp::*;
    for dtype in [F32, I32, I64, Bool] {
        let mut b = Builder::new((19, 45));
        let args = [b.dense(), b.dense(), b.strides(1, 0), b.strides(0, 1), b.strides(0, 0)];
        let args = args.map(|access| b.load(dtype, access));
        let conditions = [b.dense(), b.strides(1, 0)].map(|access| b.load(Bool, access));
        let (unary, binary): (&[_], &[_]) = match dtype {
            Bool => (&[UnaryOp::Not], &[And, Or, Eq, Ne]),
            F32 => (
                &[UnaryOp::Neg, UnaryOp::Abs, UnaryOp::Sqrt, UnaryOp::Floor],
                &[Add, Sub, Mul, Div, Pow, Max, Min, Eq, Ne, Lt, Le],
            ),
            _ => (&[UnaryOp::Neg, UnaryOp::Abs], &[Add, Sub, Mul, Max, Min, Eq, Ne, Lt, Le]),
        };
        let mut instrs: Vec<_> = unary.iter().map(|&op| Instr::Unary(op, args[0])).collect();
        for (x, y) in [(0, 1), (0, 0), (0, 2), (3, 0), (4, 1), (1, 4), (2, 4), (4, 4)] {
            instrs.extend(binary.iter().map(|&op| Instr::Binary(op, args[x], args[y])));
            instrs.extend(conditions.map(|condition| Instr::Select(condition, args[x], args[y])));
        }
        for instr in instrs {
            let value = b.then(instr);
            b.store(value);
        }
        b.check(2e-7);
    }
}

#[test]
fn each_type_converts_to_each_other() {
    let dtypes = [F32, BF16, F16, I64, I32, U32, U8, Bool];
    let values = [0.0, -0.0, 0.75, -1.5, 2.5, 255.9, 257.0, -300.0, 2049.0, 65504.0, 1e9, f64::NAN];
    for source in dtypes {
        let mut b = Builder::new((1, values.len()));
        let x = b.load_these(source, b.dense(), &values);
        for target in dtypes {
            let converted = b.then(Instr::Convert(x, target));
            b.store(converted);
            b.store_as(StoreKind::Element, target, b.dense(), converted);
        }
        b.check(0.0);
    }
}

#[test]
fn loads_stores_and_indices_follow_strides() {
    for dtype in [U8, BF16, F32, I64] {
        let mut b = Builder::new((1, 6 * 50 * 7 * 9));
        let flat = |list: &[_]| Access { rows: Axes::new(), cols: axes(list) };
        let permuted = flat(&[(6, 9), (50, 378), (7, 54), (9, 1)]);
        let x = b.load(dtype, flat(&[(6, 1), (50, 0), (7, 60), (9, 6)]));
        let y = b.load(dtype, flat(&[(6, 4000), (3150, 1)]));
        let larger = b.then(Instr::Binary(BinaryOp::Max, x, y));
        b.store_as(StoreKind::Element, dtype, permuted.clone(), larger);
        b.store_as(StoreKind::Element, dtype, b.strides(0, 3), y);
        let key = b.push(Class::I64, Instr::Const(Literal::Int(-5 << 36)));
        for (class, offset) in [(Class::I32, 11), (Class::I64, 1 << 33)] {
            let index = b.push(class, Instr::Index { offset, access: permuted.clone() });
            let random = b.push(Class::F32, Instr::Random { key, index });
            b.store(index);
            b.store(random);
        }
        b.check(0.0);
    }
}

#[test]
fn a_softmax_replaces_its_input_at_any_length_of_row() {
    for shape in SHAPES {
        let mut b = Builder::new(shape);
        let x = b.load(F32, b.strides(shape.1 + 3, 1));
        let highest = b.then(Instr::Reduce(ReduceOp::Max, x));
        let shifted = b.then(Instr::Binary(BinaryOp::Sub, x, highest));
        let weight = b.then(Instr::Unary(UnaryOp::Exp, shifted));
        let sum = b.then(Instr::Reduce(ReduceOp::Sum, weight));
        let log = b.then(Instr::Unary(UnaryOp::Log, sum));
        let result = b.then(Instr::Binary(BinaryOp::Sub, shifted, log));
        b.overwrite(0, result);
        b.store(x);
        b.store_as(StoreKind::Row, F32, b.strides(2, 0), log);
        b.check(1e-6);
    }
}

#[test]
fn stores_may_swap_their_inputs() {
    let mut b = Builder::new((1, 20_000));
    let [x, y] = [(); 2].map(|()| b.load(F32, b.dense()));
    b.overwrite(0, y);
    b.overwrite(1, x);
    b.check(0.0);
}

#[test]
fn a_few_slices_of_a_tensor_are_replaced_in_place_or_in_a_copy() {
    for (positions, run, in_place) in
        [(700, 24, true), (700, 24, false), (9, 17_000, true), (9, 3, true)]
    {
        let mut b = Builder::new((1, 2 * positions * run));
        let flat = |[head, position, within]: [usize; 3]| Access {
            rows: Axes::new(),
            cols: axes(&[(2, head), (positions, position), (run, within)]),
        };
        let old = b.load(BF16, b.dense());
        let new = b.load(BF16, flat([run, 0, 1]));
        let position = b.push(Class::I64, Instr::Index { offset: 0, access: flat([0, 1, 0]) });
        let [first, second] = [2.0, 8.0].map(|wanted| {
            let wanted = b.load_these(I64, b.strides(0, 0), &[wanted]);
            b.then(Instr::Binary(BinaryOp::Eq, position, wanted))
        });
        let condition = b.then(Instr::Binary(BinaryOp::Or, first, second));
        let result = b.then(Instr::Select(condition, new, old));
        if in_place {
            b.overwrite(0, result);
        } else {
            b.store_as(StoreKind::Element, BF16, b.dense(), result);
        }
        assert_eq!(Patch::of(&b.kernel, &b.places).is_some(), in_place && run > 3);
        b.check(0.0);
    }
}

#[test]
fn rows_reduce_in_each_class_and_keep_a_nan() {
    for (shape, dtype) in SHAPES.into_iter().flat_map(|shape| [F32, I32, I64].map(|d| (shape, d))) {
        let mut b = Builder::new(shape);
        let len = shape.0 * shape.1;
        let value = |i| if i == len / 3 && shape.0 > 1 { f64::NAN } else { (i * 37 % 101) as f64 };
        let x = b.load_these(dtype, b.dense(), &(0..len).map(value).collect::<Vec<_>>());
        let same_in_a_row = b.load_these(dtype, b.strides(1, 0), &vec![3.0; shape.0]);
        for op in [ReduceOp::Sum, ReduceOp::Max, ReduceOp::Min] {
            for arg in [x, same_in_a_row] {
                let total = b.then(Instr::Reduce(op, arg));
                b.store_as(StoreKind::Row, dtype, b.strides(1, 0), total);
            }
        }
        b.check(0.0);
    }
}

#[test]
fn columns_are_summed_by_block_with_and_without_row_reductions() {
    for (shape, centred) in SHAPES.into_iter().flat_map(|shape| [(shape, false), (shape, true)]) {
        let mut b = Builder::new(shape);
        let block = shape.0.div_ceil(3);
        b.kernel.rows_per_block = Some(block);
        let mut x = b.load(BF16, b.dense());
        let weight = b.load(F32, b.strides(0, 1));
        if centred {
            let lowest = b.then(Instr::Reduce(ReduceOp::Min, x));
            x = b.then(Instr::Binary(BinaryOp::Sub, x, lowest));
        }
        let product = b.then(Instr::Binary(BinaryOp::Mul, x, weight));
        b.store(product);
        for value in [x, product] {
            let access = Access { rows: axes(&[(shape.0.div_ceil(block), shape.1)]), ..b.dense() };
            let place = b.arena.random(F32, 3 * shape.1);
            let operand = b.operand(F32, access, Some(place));
            b.kernel.stores.push(Store { kind: StoreKind::ColumnSum, operand, value });
        }
        b.check(1e-5);
    }
}

/// Looks up rows of a table that has five, by indices with this access.
fn lookup(shape: (usize, usize), strides: (usize, usize), index: impl Fn(usize) -> f64) -> Builder {
    let mut b = Builder::new(shape);
    let indices: Vec<f64> = (0..shape.0 * shape.1).map(index).collect();
    let index = b.load_these(I32, b.strides(strides.0, strides.1), &indices);
    let index = b.then(Instr::CheckIndex { index, limit: 5 });
    let table = b.arena.random(F16, 5 * shape.1);
    let operand = b.operand(F16, b.strides(0, 1), Some(table));
    let row = b.push(Class::F32, Instr::Gather { operand, index, stride: shape.1, limit: 5 });
    b.store(row);
    b
}

#[test]
fn a_gather_takes_an_index_for_each_element_or_row_or_one_for_all() {
    for shape in SHAPES {
        for strides in [(shape.1, 1), (1, 0), (0, 0)] {
            lookup(shape, strides, |i| ((i * i + 3) % 5) as f64).check(0.0);
        }
    }
}

#[test]
fn the_first_index_out_of_range_is_reported() {
    for (strides, first) in [((40, 1), 30_000), ((1, 0), 900), ((0, 0), 0)] {
        for bad in [5, -1, i32::MAX] {
            let index = |i| if i < first { 4 } else { [bad, 77][usize::from(i > first)] }.into();
            let b = lookup((2000, 40), strides, index);
            for (_, fault) in b.arena.run(&[b.action()]) {
                assert_eq!(fault, Some(IndexFault { index: bad.into(), limit: 5 }));
            }
        }
    }
}

#[test]
fn a_sum_does_not_stall_where_f32_runs_out_of_digits() {
    let mut b = Builder::new((1, (1 << 25) + 4));
    let one = b.push(Class::F32, Instr::Const(Literal::float(1.0)));
    let sum = b.then(Instr::Reduce(ReduceOp::Sum, one));
    b.store_as(StoreKind::Row, F32, b.strides(0, 0), sum);
    for (arena, _) in b.arena.run(&[b.action()]) {
        assert_eq!(arena.get(b.places[0], F32, 0), 33_554_436.0);
    }
}
