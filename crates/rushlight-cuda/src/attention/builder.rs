//! Writing a cuDNN graph one operation at a time.

use std::ffi::c_void;

use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t::*,
    cudnnBackendAttributeType_t::*,
    cudnnBackendDescriptorType_t::{self as Kind, *},
    cudnnDataType_t::{self as DataType, *},
    cudnnPointwiseMode_t::{self as Mode, *},
    cudnnReduceTensorOp_t, cudnnRngDistribution_t,
};
use rushlight_ir::Result;
use rushlight_ir::library::Role;

use super::layout::Dims;
use crate::cudnn::{Attribute, Cudnn, Descriptor, ExecutionPlan, attribute, link};

/// What divides every address. cuDNN does not check, and would read from the multiple below.
pub(super) const ALIGNMENT: u64 = 16;

/// Where the data of a tensor that is not virtual comes from.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Binding {
    Operand(Role),
    /// This many bytes into the step's workspace.
    Scratch(usize),
    /// A number passed by value.
    Constant(f32),
}

impl From<Role> for Binding {
    fn from(role: Role) -> Binding {
        Binding::Operand(role)
    }
}

/// A tensor yet to be described to cuDNN.
#[derive(Clone, Copy)]
pub(super) struct Spec {
    pub dims: Dims,
    pub strides: Dims,
    pub dtype: DataType,
    pub binding: Option<Binding>,
}

impl Spec {
    /// A row-major virtual tensor.
    pub fn dense(dims: Dims, dtype: DataType) -> Spec {
        let strides = [dims[1] * dims[2] * dims[3], dims[2] * dims[3], dims[3], 1];
        Spec { dims, strides, dtype, binding: None }
    }

    pub fn float(dims: Dims) -> Spec {
        Spec::dense(dims, CUDNN_DATA_FLOAT)
    }

    pub fn bound(self, binding: Binding) -> Spec {
        Spec { binding: Some(binding), ..self }
    }

    pub fn transposed(mut self) -> Spec {
        self.dims.swap(2, 3);
        self.strides.swap(2, 3);
        self
    }
}

#[derive(Clone, Copy)]
pub(super) struct Tensor {
    raw: *mut c_void,
    pub spec: Spec,
}

/// For each batch entry, how much of a matmul's m, n and k counts. `None` is all of it.
pub(super) type Extents = [Option<Tensor>; 3];

pub(super) struct Builder {
    cudnn: &'static Cudnn,
    descriptors: Vec<Descriptor>,
    operations: Vec<*mut c_void>,
    bindings: Vec<(i64, Binding)>,
}

impl Builder {
    pub fn new(cudnn: &'static Cudnn) -> Builder {
        Builder { cudnn, descriptors: Vec::new(), operations: Vec::new(), bindings: Vec::new() }
    }

    /// The compiled graph, and the id of each tensor that a run must bind.
    pub fn finish(self) -> Result<(ExecutionPlan, Vec<(i64, Binding)>)> {
        Ok((self.cudnn.plan(&self.operations)?, self.bindings))
    }

    fn describe(&mut self, kind: Kind, attributes: &[Attribute]) -> Result<*mut c_void> {
        let descriptor = self.cudnn.describe(kind, attributes)?;
        let raw = descriptor.raw.0;
        self.descriptors.push(descriptor);
        Ok(raw)
    }

    fn operation(&mut self, kind: Kind, attributes: &[Attribute]) -> Result<()> {
        let operation = self.describe(kind, attributes)?;
        self.operations.push(operation);
        Ok(())
    }

    pub fn tensor(&mut self, spec: Spec) -> Result<Tensor> {
        let id = self.descriptors.len() as i64 + 1;
        if let Some(binding) = spec.binding {
            self.bindings.push((id, binding));
        }
        let [dims, strides] = [spec.dims, spec.strides].map(|sizes| sizes.map(|size| size as i64));
        let by_value = matches!(spec.binding, Some(Binding::Constant(_)));
        let raw = self.describe(
            CUDNN_BACKEND_TENSOR_DESCRIPTOR,
            &[
                attribute(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &[spec.dtype]),
                attribute(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, &dims),
                attribute(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, &strides),
                attribute(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, &[id]),
                attribute(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, &[ALIGNMENT]),
                attribute(
                    CUDNN_ATTR_TENSOR_IS_VIRTUAL,
                    CUDNN_TYPE_BOOLEAN,
                    &[spec.binding.is_none()],
                ),
                attribute(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, &[by_value]),
            ],
        )?;
        Ok(Tensor { raw, spec })
    }

    pub fn scalar(&mut self, dtype: DataType, binding: Binding) -> Result<Tensor> {
        self.tensor(Spec::dense([1; 4], dtype).bound(binding))
    }

    pub fn constant(&mut self, value: f32) -> Result<Tensor> {
        self.scalar(CUDNN_DATA_FLOAT, Binding::Constant(value))
    }

    /// A virtual f32 result with the first input's sizes.
    pub fn map(&mut self, mode: Mode, inputs: &[Tensor]) -> Result<Tensor> {
        self.map_into(mode, inputs, Spec::float(inputs[0].spec.dims))
    }

    pub fn map_into(&mut self, mode: Mode, inputs: &[Tensor], result: Spec) -> Result<Tensor> {
        self.pointwise(mode, CUDNN_DATA_FLOAT, None, inputs, result)
    }

    /// A comparison or a logical operation.
    pub fn test(&mut self, mode: Mode, inputs: &[Tensor]) -> Result<Tensor> {
        let result = Spec::dense(inputs[0].spec.dims, CUDNN_DATA_BOOLEAN);
        self.pointwise(mode, CUDNN_DATA_BOOLEAN, None, inputs, result)
    }

    /// The row and the column of each element of `like`.
    pub fn coordinates(&mut self, like: Tensor, precision: DataType) -> Result<[Tensor; 2]> {
        let result = Spec::dense(like.spec.dims, CUDNN_DATA_INT32);
        let mut along = |axis| {
            self.pointwise(CUDNN_POINTWISE_GEN_INDEX, precision, Some(axis), &[like], result)
        };
        Ok([along(2)?, along(3)?])
    }

    fn pointwise(
        &mut self,
        mode: Mode,
        precision: DataType,
        axis: Option<i64>,
        inputs: &[Tensor],
        result: Spec,
    ) -> Result<Tensor> {
        let (mode, precision) = ([mode], [precision]);
        let mut settings = vec![
            attribute(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, &mode),
            attribute(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, &precision),
        ];
        if axis.is_some() {
            settings.push(attribute(CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, axis.as_slice()));
        }
        let settings = self.describe(CUDNN_BACKEND_POINTWISE_DESCRIPTOR, &settings)?;
        let result = self.tensor(result)?;
        let mut links = vec![
            link(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, &settings),
            link(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, &result.raw),
        ];
        let names = [
            CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
        ];
        links.extend(names.into_iter().zip(inputs).map(|(name, input)| link(name, &input.raw)));
        self.operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, &links)?;
        Ok(result)
    }

    pub fn matmul(
        &mut self,
        [a, b]: [Tensor; 2],
        extents: Extents,
        result: Spec,
    ) -> Result<Tensor> {
        let settings = self.describe(
            CUDNN_BACKEND_MATMUL_DESCRIPTOR,
            &[attribute(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &[CUDNN_DATA_FLOAT])],
        )?;
        let result = self.tensor(result)?;
        let mut links = vec![
            link(CUDNN_ATTR_OPERATION_MATMUL_DESC, &settings),
            link(CUDNN_ATTR_OPERATION_MATMUL_ADESC, &a.raw),
            link(CUDNN_ATTR_OPERATION_MATMUL_BDESC, &b.raw),
            link(CUDNN_ATTR_OPERATION_MATMUL_CDESC, &result.raw),
        ];
        let names = [
            CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC,
            CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC,
            CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC,
        ];
        for (name, extent) in names.into_iter().zip(&extents) {
            if let Some(extent) = extent {
                links.push(link(name, &extent.raw));
            }
        }
        self.operation(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, &links)?;
        Ok(result)
    }

    /// Reduces the dimensions that are smaller in `result`.
    pub fn reduce(
        &mut self,
        op: cudnnReduceTensorOp_t,
        input: Tensor,
        result: Spec,
    ) -> Result<Tensor> {
        let settings = self.describe(
            CUDNN_BACKEND_REDUCTION_DESCRIPTOR,
            &[
                attribute(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, &[op]),
                attribute(
                    CUDNN_ATTR_REDUCTION_COMP_TYPE,
                    CUDNN_TYPE_DATA_TYPE,
                    &[CUDNN_DATA_FLOAT],
                ),
            ],
        )?;
        let result = self.tensor(result)?;
        let links = [
            link(CUDNN_ATTR_OPERATION_REDUCTION_DESC, &settings),
            link(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, &input.raw),
            link(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, &result.raw),
        ];
        self.operation(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR, &links)?;
        Ok(result)
    }

    /// Swaps rows and columns, and converts to `dtype`.
    pub fn transpose(&mut self, input: Tensor, dtype: DataType) -> Result<Tensor> {
        let result = self.tensor(Spec { dtype, binding: None, ..input.spec.transposed() })?;
        let links = [
            link(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, &input.raw),
            link(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, &result.raw),
        ];
        self.operation(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR, &links)?;
        Ok(result)
    }

    /// Ones with the probability `keep`, and zeros otherwise.
    pub fn bernoulli(
        &mut self,
        keep: f64,
        [seed, offset]: [Tensor; 2],
        dims: Dims,
    ) -> Result<Tensor> {
        let distribution = [cudnnRngDistribution_t::CUDNN_RNG_DISTRIBUTION_BERNOULLI];
        let settings = self.describe(
            CUDNN_BACKEND_RNG_DESCRIPTOR,
            &[
                attribute(CUDNN_ATTR_RNG_DISTRIBUTION, CUDNN_TYPE_RNG_DISTRIBUTION, &distribution),
                attribute(CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY, CUDNN_TYPE_DOUBLE, &[keep]),
            ],
        )?;
        let result = self.tensor(Spec::float(dims))?;
        let links = [
            link(CUDNN_ATTR_OPERATION_RNG_DESC, &settings),
            link(CUDNN_ATTR_OPERATION_RNG_YDESC, &result.raw),
            link(CUDNN_ATTR_OPERATION_RNG_SEED, &seed.raw),
            link(CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC, &offset.raw),
        ];
        self.operation(CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR, &links)?;
        Ok(result)
    }
}
