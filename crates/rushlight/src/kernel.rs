//! Kernels of the user's own.

use std::sync::Arc;

use rushlight_ir::custom::{Array, CustomKernel};
use rushlight_ir::graph::Op;

use crate::autograd::Region;
use crate::{Tensor, custom_gradient, no_grad};

/// The most that WebGPU promises.
const DEFAULT_THREADS: usize = 256;

/// A kernel in CUDA C++ or WGSL with `N` inputs and `M` outputs. It is one step of a plan, like a
/// matmul: it shares the plan's scratch memory, is replayed with it and appears in its profile.
///
/// Operands are dense and row-major. For each, the source can use the constants `NAME_len` and
/// `NAME_size0`, `NAME_size1` and so on. Pass a number that changes as a tensor without dimensions.
/// The kernel must fill its outputs and write nothing else, which nobody checks.
///
/// ```
/// use rushlight::Kernel;
/// # use rushlight::prelude::*;
///
/// let cube = Kernel::new("cube", ["x"], ["y"])
///     .cuda("__device__ void run(const float* x, float* y) {
///         const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
///         if (i < y_len) y[i] = x[i] * x[i] * x[i];
///     }")
///     .wgsl("fn run(group: vec3u, thread: vec3u) {
///         let i = group.x * 256u + thread.x;
///         if i < y_len { let x = load_x(i); store_y(i, x * x * x); }
///     }");
///
/// # let device = Device::cpu()?;
/// let x = Tensor::from_vec(vec![1.0f32, 2.0], [2], &device);
/// let [y] = cube.run([&x], |[x]| [x * x * x]);
/// assert_eq!(y.to_vec::<f32>()?, [1.0, 8.0]);
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Kernel<const N: usize, const M: usize> {
    name: String,
    inputs: [String; N],
    outputs: [String; M],
    cuda: Option<String>,
    wgsl: Option<String>,
    groups: Option<[usize; 3]>,
    threads: [usize; 3],
}

impl<const N: usize, const M: usize> Kernel<N, M> {
    /// A kernel with no source yet, and these names for its operands.
    ///
    /// # Panics
    /// If a name is no identifier, two operands share one, or there is no input or no output.
    #[track_caller]
    pub fn new(name: &str, inputs: [&str; N], outputs: [&str; M]) -> Kernel<N, M> {
        assert!(N > 0 && M > 0, "the kernel {name} needs an input and an output");
        let operands = [&inputs[..], &outputs[..]].concat();
        for word in operands.iter().chain([&name]) {
            let is_identifier = word.starts_with(|first: char| first.is_ascii_alphabetic())
                && word.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
            assert!(is_identifier, "the name {word:?} of a kernel or operand is no identifier");
        }
        for (position, operand) in operands.iter().enumerate() {
            let is_new = !operands[..position].contains(operand);
            assert!(is_new, "the kernel {name} has two operands named {operand}");
        }
        Kernel {
            name: name.into(),
            inputs: inputs.map(String::from),
            outputs: outputs.map(String::from),
            cuda: None,
            wgsl: None,
            groups: None,
            threads: [DEFAULT_THREADS, 1, 1],
        }
    }

    /// The source for CUDA. It defines `__device__ void run`, which may be a template, with a
    /// `const` pointer for each input and then a pointer for each output. The types `bf16` and `f16`
    /// convert to and from `float`.
    #[must_use]
    pub fn cuda(self, source: impl Into<String>) -> Kernel<N, M> {
        Kernel { cuda: Some(source.into()), ..self }
    }

    /// The source for wgpu. It defines `fn run(group: vec3u, thread: vec3u)`, which reaches its
    /// operands with `load_NAME(index)` and `store_NAME(index, value)`. Every float type is an `f32`
    /// there, `i32` and `u8` are an `i32`, and `i64` and `u32` are a `vec2u` with the low word first.
    #[must_use]
    pub fn wgsl(self, source: impl Into<String>) -> Kernel<N, M> {
        Kernel { wgsl: Some(source.into()), ..self }
    }

    /// The threads of a block or workgroup, in place of `[256, 1, 1]`.
    ///
    /// # Panics
    /// If they are none or more than 1024, which no device allows.
    #[must_use]
    #[track_caller]
    pub fn threads(self, threads: [usize; 3]) -> Kernel<N, M> {
        let count = threads.into_iter().fold(1, usize::saturating_mul);
        assert!((1..=1024).contains(&count), "a group has 1 to 1024 threads, not {threads:?}");
        Kernel { threads, ..self }
    }

    /// The number of blocks or workgroups. By default they lie along x, with a thread for each
    /// element of the first output.
    #[must_use]
    pub fn groups(self, groups: [usize; 3]) -> Kernel<N, M> {
        Kernel { groups: Some(groups), ..self }
    }

    /// Records the kernel. Source that does not compile fails the step, with the compiler's message.
    ///
    /// `fallback` says the same in tensor ops. It gives the outputs their shapes, types and
    /// gradients, and runs in the kernel's place on a device that has no source, or if an operand is
    /// empty. For a backward kernel, call this inside [`custom_gradient`].
    ///
    /// # Panics
    /// If the groups are none, or more than CUDA allows: 2³¹ - 1 along x and 65535 along y and z.
    #[track_caller]
    pub fn run(
        &self,
        inputs: [&Tensor; N],
        fallback: impl FnOnce([&Tensor; N]) -> [Tensor; M],
    ) -> [Tensor; M] {
        let region = Region::begin();
        let described = fallback(inputs);
        let source = match inputs[0].device().info().backend() {
            // The dry device plans as an H100 would.
            "cuda" | "dry" => self.cuda.as_ref(),
            "wgpu" => self.wgsl.as_ref(),
            _ => None,
        };
        let is_empty = inputs.into_iter().chain(&described).any(|tensor| tensor.numel() == 0);
        let code = match source {
            Some(code) if !is_empty => code,
            _ => return described,
        };

        let first = &described[0];
        let enough = [first.numel().div_ceil(self.threads.iter().product()), 1, 1];
        let groups = self.groups.unwrap_or(enough);
        let limits = [i32::MAX as usize, 65_535, 65_535];
        let fits = groups.iter().zip(limits).all(|(count, limit)| (1..=limit).contains(count));
        assert!(fits, "the kernel {} cannot have {groups:?} groups", self.name);
        let kernel = CustomKernel {
            name: self.name.clone(),
            code: code.clone(),
            inputs: self.inputs.iter().zip(inputs).map(array).collect(),
            outputs: self.outputs.iter().zip(&described).map(array).collect(),
            groups,
            threads: self.threads,
        };
        let op = Op::Custom(Arc::new(kernel));
        let results = Tensor::record_only(op, &inputs, first.own_shape(), first.dtype());
        let mut outputs = described;
        for (position, output) in outputs.iter_mut().enumerate() {
            let value = no_grad(|| results.part(position, output.shape(), output.dtype()));
            let described = region.end(output.clone());
            *output = custom_gradient([&described], |_| value, |_, _, g| [Some(g.clone())]);
        }
        outputs
    }
}

fn array((name, tensor): (&String, &Tensor)) -> Array {
    Array { name: name.clone(), shape: tensor.own_shape(), dtype: tensor.dtype().ir() }
}
