//! Arithmetic on the values of a tile, which come and go as bytes.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use rushlight_ir::DType::{self, Bool, F32, I32, I64};
use rushlight_ir::ops::{BinaryOp, ReduceOp, UnaryOp};
use rushlight_ir::random::uniform;

use super::walk::Walk;
use crate::isa::Isa;
use crate::math::LARGEST_ANGLE;
use crate::reduce::{fold, larger, smaller};

/// Calls a function that is generic over the unsigned type with the size of a `DType`.
macro_rules! by_size {
    ($dtype:expr, $function:ident($($arg:expr),*)) => {
        match $dtype.size() {
            1 => $function::<u8>($($arg),*),
            2 => $function::<u16>($($arg),*),
            4 => $function::<u32>($($arg),*),
            _ => $function::<u64>($($arg),*),
        }
    };
}
pub(super) use by_size;

/// The classes with arithmetic. That of integers wraps.
pub trait Number: Pod + PartialOrd {
    /// The identities of a sum, a maximum and a minimum.
    const ZERO: Self;
    const LOWEST: Self;
    const HIGHEST: Self;

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

macro_rules! number {
    ($type:ty, $lowest:ident, $highest:ident, $plus:path, $minus:path, $times:path) => {
        impl Number for $type {
            const ZERO: Self = 0 as $type;
            const LOWEST: Self = Self::$lowest;
            const HIGHEST: Self = Self::$highest;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            fn minus(self, other: Self) -> Self {
                $minus(self, other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
        }
    };
}

number!(f32, NEG_INFINITY, INFINITY, std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul);
number!(i32, MIN, MAX, i32::wrapping_add, i32::wrapping_sub, i32::wrapping_mul);
number!(i64, MIN, MAX, i64::wrapping_add, i64::wrapping_sub, i64::wrapping_mul);

pub fn unary(isa: Isa, op: UnaryOp, (dtype, from): (DType, &[u8]), to: &mut [u8]) {
    macro_rules! elementary {
        ($name:ident) => {
            isa.map(
                from,
                to,
                #[inline(always)]
                |math, x| math.$name(x),
            )
        };
    }
    match (op, dtype) {
        (UnaryOp::Neg, I32) => isa.map(from, to, |_, x: i32| x.wrapping_neg()),
        (UnaryOp::Neg, I64) => isa.map(from, to, |_, x: i64| x.wrapping_neg()),
        (UnaryOp::Neg, _) => isa.map(from, to, |_, x: f32| -x),
        (UnaryOp::Abs, I32) => isa.map(from, to, |_, x: i32| x.wrapping_abs()),
        (UnaryOp::Abs, I64) => isa.map(from, to, |_, x: i64| x.wrapping_abs()),
        (UnaryOp::Abs, _) => isa.map(from, to, |_, x: f32| x.abs()),
        (UnaryOp::Not, _) => isa.map(from, to, |_, x: u8| u8::from(x == 0)),
        (UnaryOp::Sqrt, _) => isa.map(from, to, |_, x: f32| x.sqrt()),
        (UnaryOp::Floor, _) => isa.map(from, to, |_, x: f32| x.floor()),
        (UnaryOp::Exp, _) => elementary!(exp),
        (UnaryOp::Log, _) => elementary!(log),
        (UnaryOp::Tanh, _) => elementary!(tanh),
        (UnaryOp::Erf, _) => elementary!(erf),
        (UnaryOp::Sin, _) => {
            elementary!(sin);
            redo_large_angles(cast_slice(from), cast_slice_mut(to), libm::sinf);
        }
        (UnaryOp::Cos, _) => {
            elementary!(cos);
            redo_large_angles(cast_slice(from), cast_slice_mut(to), libm::cosf);
        }
    }
}

fn redo_large_angles(angles: &[f32], results: &mut [f32], exact: fn(f32) -> f32) {
    let large = |angle: f32| angle.abs() > LARGEST_ANGLE;
    if angles.iter().fold(false, |any, &angle| any | large(angle)) {
        let pairs = results.iter_mut().zip(angles).filter(|(_, angle)| large(**angle));
        pairs.for_each(|(result, &angle)| *result = exact(angle));
    }
}

/// Two arguments, of which one may be a single value, and the room for their results.
pub struct Pair<'a> {
    pub isa: Isa,
    pub a: &'a [u8],
    pub b: &'a [u8],
    pub to: &'a mut [u8],
}

impl Pair<'_> {
    fn map<A: Pod, B: Pod, R: Pod>(self, function: impl Fn(A, B) -> R) {
        let (a, b) = (cast_slice::<u8, A>(self.a), cast_slice::<u8, B>(self.b));
        let to = cast_slice_mut::<u8, R>(self.to);
        self.isa.run(
            #[inline(always)]
            move |_| match (a, b) {
                (&[a], b) => {
                    for (to, &b) in to.iter_mut().zip(b) {
                        *to = function(a, b);
                    }
                }
                (a, &[b]) => {
                    for (to, &a) in to.iter_mut().zip(a) {
                        *to = function(a, b);
                    }
                }
                _ => {
                    for ((to, &a), &b) in to.iter_mut().zip(a).zip(b) {
                        *to = function(a, b);
                    }
                }
            },
        );
    }

    /// `dtype` is that of the arguments.
    pub fn binary(self, op: BinaryOp, dtype: DType) {
        match (op, dtype) {
            (BinaryOp::Div, _) => self.map(|a: f32, b: f32| a / b),
            (BinaryOp::Pow, _) => self.map(f32::powf),
            (BinaryOp::And, _) => self.map(|a: u8, b: u8| a & b),
            (BinaryOp::Or, _) => self.map(|a: u8, b: u8| a | b),
            (BinaryOp::Eq, Bool) => self.map(|a: u8, b: u8| u8::from(a == b)),
            (BinaryOp::Ne, Bool) => self.map(|a: u8, b: u8| u8::from(a != b)),
            (_, F32) => self.arithmetic::<f32>(op),
            (_, I32) => self.arithmetic::<i32>(op),
            (_, I64) => self.arithmetic::<i64>(op),
            _ => unreachable!("{op:?} does not take {dtype}"),
        }
    }

    fn arithmetic<T: Number>(self, op: BinaryOp) {
        match op {
            BinaryOp::Add => self.map(T::plus),
            BinaryOp::Sub => self.map(T::minus),
            BinaryOp::Mul => self.map(T::times),
            BinaryOp::Max => self.map(larger::<T>),
            BinaryOp::Min => self.map(smaller::<T>),
            BinaryOp::Eq => self.map(|a: T, b: T| u8::from(a == b)),
            BinaryOp::Ne => self.map(|a: T, b: T| u8::from(a != b)),
            BinaryOp::Lt => self.map(|a: T, b: T| u8::from(a < b)),
            BinaryOp::Le => self.map(|a: T, b: T| u8::from(a <= b)),
            BinaryOp::Div | BinaryOp::Pow | BinaryOp::And | BinaryOp::Or => {
                unreachable!("{op:?} takes one class only")
            }
        }
    }

    /// The arguments are keys, and indices of type `dtype`.
    pub fn random(self, dtype: DType) {
        match dtype {
            I32 => self.map(
                #[inline(always)]
                |key: u64, index: u32| uniform(key, index.into()),
            ),
            _ => self.map(
                #[inline(always)]
                |key: u64, index: u64| uniform(key, index),
            ),
        }
    }

    /// Takes `a` where the condition holds and `b` elsewhere. Both may be single values.
    pub fn select(self, conditions: &[u8], dtype: DType) {
        by_size!(dtype, select(self, conditions));
    }
}

fn select<T: Pod>(pair: Pair<'_>, conditions: &[u8]) {
    let (a, b) = (cast_slice::<u8, T>(pair.a), cast_slice::<u8, T>(pair.b));
    let to = cast_slice_mut::<u8, T>(pair.to);
    let len = to.len();
    macro_rules! choose {
        ($lane:ident, $a:expr, $b:expr) => {
            for $lane in 0..len {
                to[$lane] = std::hint::select_unpredictable(conditions[$lane] != 0, $a, $b);
            }
        };
    }
    pair.isa.run(
        #[inline(always)]
        move |_| {
            assert!(conditions.len() == len && to.len() == len);
            match (a, b) {
                (&[a], &[b]) => choose!(lane, a, b),
                (&[a], b) if b.len() == len => choose!(lane, a, b[lane]),
                (a, &[b]) if a.len() == len => choose!(lane, a[lane], b),
                _ => {
                    assert!(a.len() == len && b.len() == len);
                    choose!(lane, a[lane], b[lane]);
                }
            }
        },
    );
}

/// Repeats each value of `from` equally often.
pub fn spread<T: Pod>(isa: Isa, from: &[u8], to: &mut [u8]) {
    let (from, to) = (cast_slice::<u8, T>(from), cast_slice_mut::<u8, T>(to));
    isa.run(
        #[inline(always)]
        move |_| {
            for (run, &value) in to.chunks_exact_mut(to.len() / from.len()).zip(from) {
                run.fill(value);
            }
        },
    );
}

/// Reduces `from` in as many equal rows as `to` has values.
pub fn reduce(isa: Isa, op: ReduceOp, (dtype, from): (DType, &[u8]), to: &mut [u8]) {
    fn typed<T: Number>(isa: Isa, op: ReduceOp, from: &[T], to: &mut [T]) {
        match op {
            ReduceOp::Sum => rows(isa, from, to, T::ZERO, T::plus),
            ReduceOp::Max => rows(isa, from, to, T::LOWEST, larger),
            ReduceOp::Min => rows(isa, from, to, T::HIGHEST, smaller),
        }
    }
    fn rows<T: Copy>(isa: Isa, from: &[T], to: &mut [T], start: T, op: impl Fn(T, T) -> T + Copy) {
        isa.run(
            #[inline(always)]
            move |_| {
                for (row, to) in from.chunks_exact(from.len() / to.len()).zip(to) {
                    *to = fold(row, start, op);
                }
            },
        );
    }
    match dtype {
        F32 => typed::<f32>(isa, op, cast_slice(from), cast_slice_mut(to)),
        I32 => typed::<i32>(isa, op, cast_slice(from), cast_slice_mut(to)),
        _ => typed::<i64>(isa, op, cast_slice(from), cast_slice_mut(to)),
    }
}

pub fn accumulate(isa: Isa, terms: &[f32], sums: &mut [f64]) {
    isa.run(
        #[inline(always)]
        move |_| {
            for (sum, &term) in sums.iter_mut().zip(terms) {
                *sum += f64::from(term);
            }
        },
    );
}

/// Sets `to` to `convert` of the position of each of `indices`.
pub fn positions<T: Pod>(
    isa: Isa,
    walk: &Walk,
    indices: &Range<usize>,
    to: &mut [u8],
    convert: impl Fn(usize) -> T + Copy,
) {
    let (to, stride) = (cast_slice_mut::<u8, T>(to), walk.stride());
    walk.runs(indices, |part, first| {
        let run = &mut to[part];
        isa.run(
            #[inline(always)]
            move |_| {
                let mut position = first;
                for to in run {
                    *to = convert(position);
                    position = position.wrapping_add(stride);
                }
            },
        );
    });
}

/// Copies `indices`, with 0 for those outside `0..limit`, and finds the first of those.
pub fn check(isa: Isa, indices: &[i64], limit: usize, to: &mut [i64]) -> Option<usize> {
    // As an unsigned number, a negative index is past every limit.
    let outside = move |index: i64| index as u64 >= limit as u64;
    let any = isa.run(
        #[inline(always)]
        move |_| {
            let mut any = false;
            for (to, &index) in to.iter_mut().zip(indices) {
                *to = if outside(index) { 0 } else { index };
                any |= outside(index);
            }
            any
        },
    );
    if any { indices.iter().position(|&index| outside(index)) } else { None }
}
