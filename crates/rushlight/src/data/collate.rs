//! Joining samples into a batch.

use crate::error::invalid;
use crate::{Device, Element, Result, StepOutput, Tensor};

/// A sample that can be joined with others into a batch.
///
/// Numbers, `Vec`s and arrays of numbers and [`Sample`]s become a tensor with a new first dimension,
/// and a tuple becomes a tuple of batches. Implement it for a type of your own to pad or pack.
pub trait Collate: Sized {
    /// What the loader yields.
    type Batch: StepOutput + Send + 'static;

    /// Joins at least one item. This runs on a worker, so it should only make tensors of host values.
    fn collate(items: Vec<Self>, device: &Device) -> Result<Self::Batch>;
}

/// Values on the host, with a shape.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample<T> {
    values: Vec<T>,
    shape: Vec<usize>,
}

impl<T: Element> Sample<T> {
    /// A sample of `values` in row-major order.
    ///
    /// # Panics
    /// If they do not fill `shape`.
    #[track_caller]
    pub fn new(values: Vec<T>, shape: impl AsRef<[usize]>) -> Sample<T> {
        let (shape, count) = (shape.as_ref().to_vec(), values.len());
        assert!(shape.iter().product::<usize>() == count, "{count} values do not fill {shape:?}");
        Sample { values, shape }
    }
}

impl<T: Element> Collate for Sample<T> {
    type Batch = Tensor;

    fn collate(items: Vec<Self>, device: &Device) -> Result<Tensor> {
        let Some(first) = items.first() else { return Err(invalid("a batch needs a sample")) };
        if let Some(other) = items.iter().find(|item| item.shape != first.shape) {
            return Err(invalid(format!(
                "samples of the shapes {:?} and {:?} make no batch: pad them, or implement Collate",
                first.shape, other.shape
            )));
        }
        let parts: Vec<&[u8]> =
            items.iter().map(|item| bytemuck::cast_slice(&item.values)).collect();
        let shape = [&[items.len()], &first.shape[..]].concat();
        Ok(Tensor::from_bytes(parts.concat(), shape, T::DTYPE, device))
    }
}

impl<T: Element> Collate for T {
    type Batch = Tensor;

    fn collate(items: Vec<T>, device: &Device) -> Result<Tensor> {
        let count = items.len();
        Ok(Tensor::from_vec(items, [count], device))
    }
}

impl<T: Element> Collate for Vec<T> {
    type Batch = Tensor;

    fn collate(items: Vec<Self>, device: &Device) -> Result<Tensor> {
        let sample = |values: Vec<T>| Sample { shape: vec![values.len()], values };
        Sample::collate(items.into_iter().map(sample).collect(), device)
    }
}

impl<T: Element, const N: usize> Collate for [T; N] {
    type Batch = Tensor;

    fn collate(items: Vec<Self>, device: &Device) -> Result<Tensor> {
        let count = items.len();
        Ok(Tensor::from_vec(items.into_flattened(), [count, N], device))
    }
}

macro_rules! collate_tuple {
    ($(($($item:ident $position:tt),+)),+) => {$(
        impl<$($item: Collate),+> Collate for ($($item,)+) {
            type Batch = ($($item::Batch,)+);

            fn collate(items: Vec<Self>, device: &Device) -> Result<Self::Batch> {
                let columns: ($(Vec<$item>,)+) = items.into_iter().collect();
                Ok(($($item::collate(columns.$position, device)?,)+))
            }
        }
    )+};
}

collate_tuple!((A 0, B 1), (A 0, B 1, C 2), (A 0, B 1, C 2, D 3));
