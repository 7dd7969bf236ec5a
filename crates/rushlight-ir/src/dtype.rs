//! Element types in memory, and the classes that kernels compute in.

use std::fmt;

/// How an element is stored. All are little-endian; a `Bool` is one byte, 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum DType {
    F32,
    BF16,
    F16,
    I64,
    I32,
    U32,
    U8,
    Bool,
}

/// How a value is held inside a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Class {
    F32,
    I32,
    I64,
    Bool,
}

impl Class {
    /// The type that holds every value of this class exactly.
    pub const fn full_type(self) -> DType {
        match self {
            Class::F32 => DType::F32,
            Class::I32 => DType::I32,
            Class::I64 => DType::I64,
            Class::Bool => DType::Bool,
        }
    }
}

impl DType {
    /// Bytes per element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            DType::I64 => 8,
            DType::F32 | DType::I32 | DType::U32 => 4,
            DType::BF16 | DType::F16 => 2,
            DType::U8 | DType::Bool => 1,
        }
    }

    /// The class that holds every value of this type exactly.
    pub const fn class(self) -> Class {
        match self {
            DType::F32 | DType::BF16 | DType::F16 => Class::F32,
            DType::I32 | DType::U8 => Class::I32,
            DType::I64 | DType::U32 => Class::I64,
            DType::Bool => Class::Bool,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self.class(), Class::F32)
    }

    /// Whether the type's class holds values that the type cannot.
    pub const fn is_narrow(self) -> bool {
        matches!(self, DType::BF16 | DType::F16 | DType::U32 | DType::U8)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A number that is part of a program, compared by its bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Literal {
    /// The bits of an `f32`.
    Float(u32),
    /// An integer, or 0 or 1 for a boolean.
    Int(i64),
}

impl Literal {
    /// `value` as a float literal.
    pub const fn float(value: f32) -> Literal {
        Literal::Float(value.to_bits())
    }

    /// The value of `dtype` that a cast of `value` gives.
    pub fn of(value: f64, dtype: DType) -> Literal {
        let single = value as f32;
        match dtype {
            DType::F32 => Literal::float(single),
            DType::BF16 => Literal::float(half::bf16::from_f32(single).to_f32()),
            DType::F16 => Literal::float(half::f16::from_f32(single).to_f32()),
            DType::I64 => Literal::Int(value as i64),
            DType::I32 => Literal::Int(i64::from(value as i32)),
            DType::U32 => Literal::Int(i64::from(value as i64 as u32)),
            DType::U8 => Literal::Int(i64::from(value as i32 as u8)),
            DType::Bool => Literal::Int(i64::from(value != 0.0)),
        }
    }

    /// Whether every byte of the stored value is zero.
    pub fn is_zero(self) -> bool {
        matches!(self, Literal::Float(0) | Literal::Int(0))
    }
}

impl fmt::Display for Literal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Literal::Float(bits) => write!(f, "{:?}", f32::from_bits(bits)),
            Literal::Int(value) => write!(f, "{value}"),
        }
    }
}
