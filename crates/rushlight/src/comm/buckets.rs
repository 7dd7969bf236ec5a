//! The groups in which whole parameters' gradients are summed over the ranks.

use crate::{DType, Device, Gradients, Parameter, Sharding, Tensor};

const BYTES: usize = 32 << 20;
/// Even a small model has this many, so that most set out before its backward pass ends.
const FEWEST: usize = 4;
/// Matmuls write their gradients straight into a bucket, and are slower at odd addresses.
const ALIGNMENT: usize = 8;

#[derive(Debug)]
pub(super) struct Bucket {
    parameters: Vec<Parameter>,
    has_loss: bool,
}

fn numel(parameter: &Parameter) -> usize {
    parameter.shape().iter().product()
}

/// In the order in which a backward pass usually fills them: that of `parameters`, reversed. The last
/// has the loss and the vectors, which are small and come from all over the model.
pub(super) fn arrange(parameters: Vec<Parameter>) -> Vec<Bucket> {
    let total: usize = parameters.iter().map(numel).sum();
    let capacity = (BYTES / size_of::<f32>()).min(total / FEWEST);
    let (vectors, matrices): (Vec<_>, Vec<_>) =
        parameters.into_iter().rev().partition(|it| it.shape().len() < 2 || numel(it) == 0);
    let (mut buckets, mut filled) = (Vec::<Bucket>::new(), 0);
    for matrix in matrices {
        let size = numel(&matrix);
        match buckets.last_mut() {
            Some(open) if filled + size <= capacity => open.parameters.push(matrix),
            _ => {
                buckets.push(Bucket { parameters: vec![matrix], has_loss: false });
                filled = 0;
            }
        }
        filled += size;
    }
    buckets.push(Bucket { parameters: vectors, has_loss: true });
    buckets
}

impl Bucket {
    /// Records the sum of what it holds of each rank's `own`, in which a missing gradient is zeros.
    pub fn sum(&self, own: &Gradients, ranks: &Sharding, device: &Device) -> Tensor {
        let zeros = |count: usize| Tensor::zeros([count], DType::F32, device);
        let flat = |tensor: &Tensor| tensor.to(DType::F32).reshape([tensor.numel()]);
        let mut parts = Vec::new();
        for parameter in &self.parameters {
            let count = numel(parameter);
            parts.push(own.get(parameter).map_or_else(|| zeros(count), flat));
            parts.push(zeros(count.next_multiple_of(ALIGNMENT) - count));
        }
        if self.has_loss {
            parts.push(own.loss().map_or_else(|| zeros(1), flat));
        }
        parts.retain(|part| part.numel() > 0);
        ranks.sum(&Tensor::cat(&parts, 0))
    }

    /// Puts the parts of its `sum` into `sums`.
    pub fn unpack(&self, sum: &Tensor, sums: &mut Gradients) {
        let mut start = 0;
        for parameter in &self.parameters {
            let part = sum.fixed_slice(0, start, numel(parameter));
            sums.insert(parameter, part.reshape(parameter.shape()));
            start += numel(parameter).next_multiple_of(ALIGNMENT);
        }
        if self.has_loss {
            sums.set_loss(sum.fixed_slice(0, start, 1).reshape([]));
        }
    }
}
