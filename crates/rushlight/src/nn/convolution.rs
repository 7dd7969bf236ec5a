//! Convolution layers, with PyTorch's names and initialization. A clone shares its parameters.

use super::init::fan_in_parameter;
use super::{Mode, Module};
use crate::error::invalid;
use crate::{ConvOptions, Device, Parameter, PerAxis, Result, Tensor};

/// The shape of a weight. `kernel` has a size for each axis.
fn weight_shape(
    [inputs, outputs]: [usize; 2],
    kernel: &[usize],
    groups: usize,
    is_transposed: bool,
) -> Result<Vec<usize>> {
    if [inputs, outputs].iter().any(|&channels| channels == 0 || !channels.is_multiple_of(groups)) {
        return Err(invalid(format!(
            "a convolution's {inputs} inputs and {outputs} outputs do not fall into {groups} equal group(s)"
        )));
    }
    if kernel.contains(&0) {
        return Err(invalid(format!("a convolution's kernel cannot be {kernel:?}")));
    }
    let channels =
        if is_transposed { [inputs, outputs / groups] } else { [outputs, inputs / groups] };
    Ok([&channels, kernel].concat())
}

macro_rules! layer {
    ($name:ident, $function:ident, $kernel:ty, $axes:literal, transposed: $transposed:literal) => {
        #[doc = concat!("A layer that applies [`Tensor::", stringify!($function), "`].")]
        #[derive(Clone, Debug, Module)]
        pub struct $name {
            weight: Parameter,
            bias: Option<Parameter>,
            #[module(skip)]
            options: ConvOptions,
            mode: Mode,
        }

        impl $name {
            /// A layer whose weight and bias are uniform within `±1/√n`, where `n` counts the
            /// elements of the weight's dimensions but the first.
            pub fn new(
                inputs: usize,
                outputs: usize,
                kernel: $kernel,
                options: ConvOptions,
                device: &Device,
            ) -> Result<$name> {
                let layer = $name::without_bias(inputs, outputs, kernel, options, device)?;
                let fan_in = layer.weight.shape()[1..].iter().product();
                Ok($name { bias: Some(fan_in_parameter(&[outputs], fan_in, device)?), ..layer })
            }

            /// A layer with no bias, as one before a batch norm needs none.
            pub fn without_bias(
                inputs: usize,
                outputs: usize,
                kernel: $kernel,
                options: ConvOptions,
                device: &Device,
            ) -> Result<$name> {
                let kernel = &crate::tensor::window::sealed::Sizes::sizes(kernel)[..$axes];
                let shape = weight_shape([inputs, outputs], kernel, options.groups, $transposed)?;
                let weight = fan_in_parameter(&shape, shape[1..].iter().product(), device)?;
                $name::from_parameters(weight, None, options)
            }

            /// A layer over a given weight and bias.
            pub fn from_parameters(
                weight: Parameter,
                bias: Option<Parameter>,
                options: ConvOptions,
            ) -> Result<$name> {
                let (shape, bias_shape) = (weight.shape(), bias.as_ref().map(|bias| bias.shape()));
                let outputs = || if $transposed { shape[1] * options.groups } else { shape[0] };
                let fits = shape.len() == 2 + $axes
                    && bias_shape.as_ref().is_none_or(|bias| *bias == [outputs()]);
                if !fits {
                    let bias = bias_shape.map(|shape| format!(" and a bias {shape:?}"));
                    let (name, bias) = (stringify!($name), bias.unwrap_or_default());
                    return Err(invalid(format!("a {name} cannot have a weight {shape:?}{bias}")));
                }
                Ok($name { weight, bias, options, mode: Mode::new() })
            }

            /// Maps `[batch, inputs, ..]` to `[batch, outputs, ..]`.
            #[track_caller]
            pub fn forward(&self, x: &Tensor) -> Tensor {
                let bias = self.bias.as_ref().map(|bias| bias.tensor());
                x.$function(&self.weight.tensor(), bias.as_ref(), &self.options)
            }

            /// The weight.
            pub fn weight(&self) -> &Parameter {
                &self.weight
            }

            /// The bias, `[outputs]`.
            pub fn bias(&self) -> Option<&Parameter> {
                self.bias.as_ref()
            }
        }
    };
}

layer!(Conv1d, conv1d, usize, 1, transposed: false);
layer!(Conv2d, conv2d, impl PerAxis, 2, transposed: false);
layer!(ConvTranspose1d, conv_transpose1d, usize, 1, transposed: true);
layer!(ConvTranspose2d, conv_transpose2d, impl PerAxis, 2, transposed: true);
