//! Limits so low that small tests reach the parts of the compiler that large models do on a GPU.

use rushlight_ir::backend::Limits;
use rushlight_ir::convolution::ConvolutionProblem;
use rushlight_ir::kernel::Kernel;
use rushlight_ir::library::AttentionProblem;
use rushlight_ir::plan::Action;
use rushlight_ir::{DType, Result, Target};

pub(super) struct Cramped;

impl Target for Cramped {
    fn limits(&self) -> Limits {
        Limits {
            kernel_operands: 5,
            two_way_columns: 40,
            column_blocks: 3,
            pitch_alignment: 16,
            attention_alignment: 16,
        }
    }

    fn decline_attention(&self, problem: &AttentionProblem) -> Option<String> {
        let fits = problem.dtype == DType::BF16 && problem.head_size.is_multiple_of(8);
        (!fits).then(|| "fused attention needs bf16 and a head size that 8 divides".into())
    }

    fn most_twins(&self, _: &Kernel) -> usize {
        3
    }

    fn memory_bytes(&self) -> Option<usize> {
        Some(10_000)
    }

    fn decline_convolution(&self, problem: &ConvolutionProblem) -> Option<String> {
        (problem.dtype != DType::BF16).then(|| "convolution needs bf16".into())
    }

    fn full_speed_channels(&self, _: DType) -> Option<usize> {
        Some(32)
    }

    fn workspace_bytes(&self, action: &Action) -> Result<usize> {
        Ok(if matches!(action, Action::Matmul(_)) { 300 } else { 0 })
    }
}
