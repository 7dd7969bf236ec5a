//! Finding or making the operands of a random op.

use rushlight::DType::{BF16, Bool, F16, F32, I32, I64, U8, U32};
use rushlight::prelude::*;

use super::program::{Family, Program, Value};

/// No op is given operands that would make a result much larger than this.
pub const MOST_ELEMENTS: usize = 12_000;

impl Program<'_> {
    pub fn size(&mut self) -> usize {
        match self.choices.below(60) {
            0 => 0,
            1..=6 => self.choices.choose(&[24, 33, 64, 65, 130, 257, 600, 1030, 5000]),
            _ => self.choices.choose(&[1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16]),
        }
    }

    /// A size that keeps `others` elements times it within the limit.
    pub fn size_beside(&mut self, others: usize) -> usize {
        self.size().min((MOST_ELEMENTS / others.max(1)).max(1))
    }

    pub fn dtype(&mut self) -> DType {
        match self.family {
            Family::Smooth => F32,
            Family::Whole => {
                self.choices.choose(&[F32, F32, F32, F32, BF16, BF16, BF16, F16, I64, I32, U32, U8])
            }
        }
    }

    /// A value from the pool, most often a recent one, or else a new one.
    pub fn any(&mut self) -> Value {
        if self.pool.is_empty() || self.choices.chance(0.06) {
            let mut shape = Vec::new();
            for _ in 0..self.choices.choose(&[0, 1, 2, 2, 2, 2, 3, 3, 3, 4]) {
                shape.push(
                    self.size_beside(shape.iter().map(|&size: &usize| size.max(1)).product()),
                );
            }
            let dtype = self.dtype();
            return self.leaf(&shape, dtype);
        }
        let back = if self.choices.chance(0.7) { 0 } else { self.choices.below(self.pool.len()) };
        self.pool[self.pool.len() - 1 - back].clone()
    }

    /// A value of this shape and type, made of one in the pool if any has as many elements.
    pub fn fitting(&mut self, shape: &[usize], dtype: DType) -> Value {
        let count: usize = shape.iter().product();
        let candidates =
            Vec::from_iter(self.pool.iter().filter(|value| value.tensor.numel() == count).cloned());
        if candidates.is_empty() || self.choices.chance(0.3) {
            return self.leaf(shape, dtype);
        }
        let mut value = self.choices.choose(&candidates);
        if value.tensor.rank() >= 2 && self.choices.chance(0.25) {
            value = self.keep(format_args!("{value}.t()"), value.tensor.t());
        }
        if value.tensor.shape() != shape {
            value =
                self.keep(format_args!("{value}.reshape({shape:?})"), value.tensor.reshape(shape));
        }
        self.cast(value, dtype)
    }

    /// A value that broadcasts to `shape`.
    pub fn broadcasting(&mut self, shape: &[usize], dtype: DType) -> Value {
        let mut shape = shape.to_vec();
        if self.choices.chance(0.5) {
            shape.drain(..self.choices.below(shape.len() + 1));
            shape.iter_mut().filter(|_| self.choices.chance(0.3)).for_each(|size| *size = 1);
        }
        self.fitting(&shape, dtype)
    }

    pub fn cast(&mut self, value: Value, dtype: DType) -> Value {
        if value.tensor.dtype() == dtype {
            return value;
        }
        self.keep(format_args!("{value}.to({dtype:?})"), value.tensor.to(dtype))
    }

    fn leaf(&mut self, shape: &[usize], dtype: DType) -> Value {
        let device = &self.device.clone();
        match self.choices.below(20) {
            0 => self.keep(format_args!("ones({shape:?})"), Tensor::ones(shape, dtype, device)),
            1 => self.keep(format_args!("zeros({shape:?})"), Tensor::zeros(shape, dtype, device)),
            2 => {
                let counting = Tensor::arange(shape.iter().product(), device).reshape(shape);
                self.keep(
                    format_args!("arange(..).reshape({shape:?}).to({dtype:?})"),
                    counting.to(dtype),
                )
            }
            3 => {
                let drawn = (Tensor::rand(shape, device) * 4.0).floor().to(dtype);
                self.keep(format_args!("(rand({shape:?}) * 4.0).floor().to({dtype:?})"), drawn)
            }
            4..14 if dtype.is_float() => self.parameter(shape, dtype),
            _ => {
                let value = self.fresh(shape, dtype);
                self.pool.push(value.clone());
                value
            }
        }
    }

    /// Data from the host.
    pub fn fresh(&mut self, shape: &[usize], dtype: DType) -> Value {
        let mut bytes = Vec::new();
        for _ in 0..shape.iter().product() {
            let whole = self.data.below(6) as i64 - if matches!(dtype, U8 | U32) { 0 } else { 2 };
            match dtype {
                F32 if self.family == Family::Smooth => {
                    bytes.extend(self.data.between(-2.0, 2.0).to_le_bytes())
                }
                F32 => bytes.extend((whole as f32).to_le_bytes()),
                BF16 => bytes.extend(half::bf16::from_f32(whole as f32).to_le_bytes()),
                F16 => bytes.extend(half::f16::from_f32(whole as f32).to_le_bytes()),
                Bool => bytes.push(u8::from(whole > 0)),
                _ => bytes.extend(&whole.to_le_bytes()[..dtype.size()]),
            }
        }
        let tensor = Tensor::from_bytes(bytes, shape, dtype, &self.device);
        self.name(format_args!("data()"), tensor)
    }

    pub fn indices(&mut self, shape: &[usize], limit: usize) -> Value {
        let indices = (0..shape.iter().product()).map(|_| self.data.below(limit) as i64).collect();
        let tensor = Tensor::from_vec(indices, shape, &self.device);
        self.name(format_args!("indices_below({limit})"), tensor)
    }
}
