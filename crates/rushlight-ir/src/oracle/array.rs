//! The oracle's values: dense arrays of `f64`, or of `i64` for integers and booleans.

use std::iter::zip;

use half::{bf16, f16};

use crate::DType;
use crate::graph::Node;

#[derive(Clone)]
pub(super) struct Array {
    pub shape: Vec<usize>,
    pub elements: Elements,
}

#[derive(Clone)]
pub(super) enum Elements {
    Float(Vec<f64>),
    Int(Vec<i64>),
}

impl FromIterator<f64> for Elements {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Elements {
        Elements::Float(Vec::from_iter(values))
    }
}

impl FromIterator<i64> for Elements {
    fn from_iter<I: IntoIterator<Item = i64>>(values: I) -> Elements {
        Elements::Int(Vec::from_iter(values))
    }
}

impl Array {
    pub fn new<T>(shape: &[usize], values: impl IntoIterator<Item = T>) -> Array
    where
        Elements: FromIterator<T>,
    {
        let array = Array { shape: shape.to_vec(), elements: values.into_iter().collect() };
        assert_eq!(array.len(), shape.iter().product(), "the values do not fill {shape:?}");
        array
    }

    pub fn len(&self) -> usize {
        match &self.elements {
            Elements::Float(values) => values.len(),
            Elements::Int(values) => values.len(),
        }
    }

    pub fn is_float(&self) -> bool {
        matches!(self.elements, Elements::Float(_))
    }

    pub fn floats(&self) -> &[f64] {
        let Elements::Float(values) = &self.elements else { panic!("this op takes floats") };
        values
    }

    pub fn ints(&self) -> &[i64] {
        let Elements::Int(values) = &self.elements else { panic!("this op takes no floats") };
        values
    }

    /// The array of `shape` that holds the elements at `positions`.
    pub fn take(&self, shape: &[usize], positions: impl IntoIterator<Item = usize>) -> Array {
        let positions = positions.into_iter();
        match &self.elements {
            Elements::Float(values) => Array::new(shape, positions.map(|at| values[at])),
            Elements::Int(values) => Array::new(shape, positions.map(|at| values[at])),
        }
    }

    pub fn broadcast(&self, shape: &[usize]) -> Array {
        if self.shape == shape {
            return self.clone();
        }
        self.take(shape, broadcast_positions(&self.shape, shape))
    }

    /// Rounds or wraps to what `dtype` can hold, except that f32 keeps all its digits.
    pub fn round_to(&mut self, dtype: DType) {
        assert_eq!(self.is_float(), dtype.is_float(), "this op cannot give {dtype}");
        match &mut self.elements {
            Elements::Float(values) => values.iter_mut().for_each(|value| match dtype {
                DType::BF16 => *value = bf16::from_f32(*value as f32).to_f64(),
                DType::F16 => *value = f16::from_f32(*value as f32).to_f64(),
                _ => {}
            }),
            Elements::Int(values) => values.iter_mut().for_each(|value| match dtype {
                DType::I32 => *value = i64::from(*value as i32),
                DType::U32 => *value = i64::from(*value as u32),
                DType::U8 => *value = i64::from(*value as u8),
                DType::Bool => *value = i64::from(*value != 0),
                _ => {}
            }),
        }
    }

    /// The value of `node`, from the start of `bytes`.
    pub fn decode(bytes: &[u8], node: &Node) -> Array {
        let words = bytes.chunks(node.dtype.size()).take(node.numel()).map(|element| {
            element.iter().rev().fold(0u64, |word, &byte| word << 8 | u64::from(byte))
        });
        let shape = &node.shape;
        match node.dtype {
            DType::F32 => Array::new(shape, words.map(|w| f64::from(f32::from_bits(w as u32)))),
            DType::BF16 => Array::new(shape, words.map(|w| bf16::from_bits(w as u16).to_f64())),
            DType::F16 => Array::new(shape, words.map(|w| f16::from_bits(w as u16).to_f64())),
            DType::I32 => Array::new(shape, words.map(|w| i64::from(w as i32))),
            _ => Array::new(shape, words.map(|w| w as i64)),
        }
    }

    pub fn encode(&self, dtype: DType) -> Vec<u8> {
        let word = |at: usize| match dtype {
            DType::F32 => u64::from((self.floats()[at] as f32).to_bits()),
            DType::BF16 => u64::from(bf16::from_f32(self.floats()[at] as f32).to_bits()),
            DType::F16 => u64::from(f16::from_f32(self.floats()[at] as f32).to_bits()),
            _ => self.ints()[at] as u64,
        };
        (0..self.len())
            .flat_map(|at| word(at).to_le_bytes().into_iter().take(dtype.size()))
            .collect()
    }
}

/// The distance between neighbours along each dimension of a row-major array.
pub(super) fn strides(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect()
}

/// For each element of `shape` in row-major order, the sum of its coordinates times `strides`.
pub(super) fn positions(shape: &[usize], strides: &[usize]) -> Vec<usize> {
    let mut positions = vec![0];
    for (&size, &stride) in shape.iter().zip(strides) {
        let along = |base: usize| (0..size).map(move |coordinate| base + coordinate * stride);
        positions = positions.into_iter().flat_map(along).collect();
    }
    positions
}

/// For each element of `to`, the position of the element of `from` that is repeated there.
pub(super) fn broadcast_positions(from: &[usize], to: &[usize]) -> Vec<usize> {
    let mut steps = vec![0; to.len() - from.len()];
    for (&size, stride) in from.iter().zip(strides(from)) {
        assert!(size == 1 || size == to[steps.len()], "{from:?} does not broadcast to {to:?}");
        steps.push(if size == 1 { 0 } else { stride });
    }
    positions(to, &steps)
}

pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    zip(a, b).map(|(a, b)| a * b).sum()
}
