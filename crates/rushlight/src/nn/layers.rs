//! Embedding and dropout, with PyTorch's names and initialization. A clone shares its parameters.

use super::{Mode, Module};
use crate::error::invalid;
use crate::{Device, Parameter, Result, Tensor};

/// A table of vectors, looked up by id.
#[derive(Clone, Debug, Module)]
pub struct Embedding {
    weight: Parameter,
    mode: Mode,
}

impl Embedding {
    /// A table of `count` vectors from the standard normal distribution.
    pub fn new(count: usize, width: usize, device: &Device) -> Result<Embedding> {
        Embedding::from_parameter(Parameter::new(&Tensor::randn([count, width], device))?)
    }

    /// A layer over a given table `[count, width]`.
    pub fn from_parameter(weight: Parameter) -> Result<Embedding> {
        let shape = weight.shape();
        if shape.len() != 2 {
            return Err(invalid(format!(
                "an embedding needs a table [count, width], not {shape:?}"
            )));
        }
        Ok(Embedding { weight, mode: Mode::new() })
    }

    /// Maps integer ids `[..]` to vectors `[.., width]`.
    #[track_caller]
    pub fn forward(&self, ids: &Tensor) -> Tensor {
        ids.embedding(&self.weight.tensor())
    }

    /// The table, `[count, width]`.
    pub fn weight(&self) -> &Parameter {
        &self.weight
    }
}

/// In training mode, zeroes elements at random and scales the rest up to keep the mean.
#[derive(Clone, Debug, Module)]
pub struct Dropout {
    rate: f64,
    mode: Mode,
}

impl Dropout {
    /// A layer that zeroes each element with probability `rate`.
    ///
    /// # Panics
    /// If `rate` is not between 0 and 1.
    #[track_caller]
    pub fn new(rate: f64) -> Dropout {
        assert!((0.0..=1.0).contains(&rate), "a dropout rate lies between 0 and 1, not at {rate}");
        Dropout { rate, mode: Mode::new() }
    }

    /// Applies dropout in training mode, and returns `x` itself in evaluation mode.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Tensor {
        if self.mode.is_training() && self.rate > 0.0 { x.dropout(self.rate) } else { x.clone() }
    }
}
