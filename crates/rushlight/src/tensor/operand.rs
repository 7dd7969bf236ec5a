//! What operations accept besides tensors: plain numbers and dimensions.

use std::fmt::Display;

use rushlight_ir::{Class, Literal};

use self::sealed::Value;
use crate::{DType, Device, Tensor};

/// A tensor, a reference to one, or a plain number.
///
/// A number reaches the device when the step runs, so changing it never causes a recompile.
pub trait Operand: sealed::Operand {}

/// A dimension's number: an `i32`, `isize` or `usize`. Negative ones count from the end.
pub trait Dim: sealed::Dim + Copy + Display {}

pub(crate) mod sealed {
    pub enum Value {
        Tensor(crate::Tensor),
        Float(f64),
        Int(i64),
    }

    pub trait Operand {
        fn value(self) -> Value;
    }

    pub trait Dim {
        fn resolve(self, rank: usize) -> Option<usize>;
    }
}

impl Value {
    /// The type of a tensor made of this alone.
    pub(crate) fn dtype(&self) -> DType {
        match self {
            Value::Tensor(tensor) => tensor.dtype(),
            Value::Float(_) => DType::F32,
            Value::Int(_) => DType::I64,
        }
    }

    /// A tensor as it is, or a number in the class that `dtype` computes in.
    #[track_caller]
    pub(crate) fn beside(self, dtype: DType, device: &Device) -> Tensor {
        match (self, dtype.ir().class()) {
            (Value::Tensor(tensor), _) => tensor,
            (Value::Float(value), Class::F32) => Tensor::slot(Literal::float(value as f32), device),
            (Value::Int(value), Class::F32) => Tensor::slot(Literal::float(value as f32), device),
            (Value::Int(value), Class::I64) => Tensor::slot(Literal::Int(value), device),
            (Value::Int(value), Class::I32) if i32::try_from(value).is_ok() => {
                Tensor::slot(Literal::Int(value), device).to(DType::I32)
            }
            (Value::Float(value), _) => panic!("{value:?} does not fit {dtype}: cast the tensor"),
            (Value::Int(value), _) => panic!("{value} does not fit {dtype}: cast the tensor"),
        }
    }
}

macro_rules! operand {
    ($($type:ty => $value:expr),+ $(,)?) => {$(
        impl Operand for $type {}

        impl sealed::Operand for $type {
            fn value(self) -> Value {
                $value(self)
            }
        }
    )+};
}

operand! {
    Tensor => Value::Tensor,
    &Tensor => |tensor: &Tensor| Value::Tensor(tensor.clone()),
    f64 => Value::Float,
    f32 => |number: f32| Value::Float(number.into()),
    i64 => Value::Int,
    i32 => |number: i32| Value::Int(number.into()),
    u32 => |number: u32| Value::Int(number.into()),
    usize => |number: usize| Value::Int(i64::try_from(number).unwrap_or(i64::MAX)),
}

macro_rules! dim {
    ($($type:ty),+) => {$(
        impl Dim for $type {}

        impl sealed::Dim for $type {
            fn resolve(self, rank: usize) -> Option<usize> {
                let (dim, rank) = (self as i128, rank as i128);
                (-rank..rank).contains(&dim).then(|| dim.rem_euclid(rank) as usize)
            }
        }
    )+};
}

dim!(i32, isize, usize);
