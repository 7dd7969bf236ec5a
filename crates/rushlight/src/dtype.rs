//! Element types, and the Rust types that stand for them on the host.

use std::fmt;

use half::{bf16, f16};
use rushlight_ir as ir;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// 32-bit float.
    F32,
    /// 16-bit float with the range of `F32`.
    BF16,
    /// IEEE 754 16-bit float.
    F16,
    /// 64-bit signed integer.
    I64,
    /// 32-bit signed integer.
    I32,
    /// 32-bit unsigned integer.
    U32,
    /// 8-bit unsigned integer.
    U8,
    /// One byte, 0 or 1.
    Bool,
}

impl DType {
    /// Bytes per element.
    pub const fn size(self) -> usize {
        self.ir().size()
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        self.ir().is_float()
    }

    /// Whether this is an integer type.
    pub const fn is_integer(self) -> bool {
        !self.is_float() && !matches!(self, DType::Bool)
    }

    pub(crate) const fn of_ir(dtype: ir::DType) -> DType {
        match dtype {
            ir::DType::F32 => DType::F32,
            ir::DType::BF16 => DType::BF16,
            ir::DType::F16 => DType::F16,
            ir::DType::I64 => DType::I64,
            ir::DType::I32 => DType::I32,
            ir::DType::U32 => DType::U32,
            ir::DType::U8 => DType::U8,
            ir::DType::Bool => DType::Bool,
        }
    }

    pub(crate) const fn ir(self) -> ir::DType {
        match self {
            DType::F32 => ir::DType::F32,
            DType::BF16 => ir::DType::BF16,
            DType::F16 => ir::DType::F16,
            DType::I64 => ir::DType::I64,
            DType::I32 => ir::DType::I32,
            DType::U32 => ir::DType::U32,
            DType::U8 => ir::DType::U8,
            DType::Bool => ir::DType::Bool,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.ir().to_string())
    }
}

/// A Rust type that tensors are made from and read into: `f32`, `i64`, `i32`, `u32`, `u8` or `bool`.
///
/// `f32` reads every float type and `i64` every integer type.
pub trait Element: Copy + sealed::Element {
    /// The type of a tensor made from these.
    const DTYPE: DType;
}

pub(crate) mod sealed {
    use super::DType;

    pub type Decoder<T> = fn(&[u8]) -> Vec<T>;

    pub trait Element: bytemuck::NoUninit {
        /// The function that turns the bytes of a `dtype` tensor into these, if nothing is lost.
        fn decoder(dtype: DType) -> Option<Decoder<Self>>;
    }
}

fn decode<const N: usize, T>(bytes: &[u8], element: impl Fn([u8; N]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().map(|&chunk| element(chunk)).collect()
}

macro_rules! element {
    ($type:ty, $own:ident: $($dtype:ident => $element:expr),+) => {
        impl Element for $type {
            const DTYPE: DType = DType::$own;
        }

        impl sealed::Element for $type {
            fn decoder(dtype: DType) -> Option<sealed::Decoder<Self>> {
                match dtype {
                    $(DType::$dtype => Some(|bytes| decode(bytes, $element)),)+
                    _ => None,
                }
            }
        }
    };
}

element!(f32, F32:
    F32 => f32::from_le_bytes,
    BF16 => |bytes| bf16::from_le_bytes(bytes).to_f32(),
    F16 => |bytes| f16::from_le_bytes(bytes).to_f32());
element!(i64, I64:
    I64 => i64::from_le_bytes,
    I32 => |bytes| i32::from_le_bytes(bytes).into(),
    U32 => |bytes| u32::from_le_bytes(bytes).into(),
    U8 => |[byte]| byte.into());
element!(i32, I32: I32 => i32::from_le_bytes);
element!(u32, U32: U32 => u32::from_le_bytes);
element!(u8, U8: U8 => u8::from_le_bytes);
element!(bool, Bool: Bool => |[byte]| byte != 0);
