//! Checking, on a machine with no GPU, that a graph's kernels compile.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use rushlight_ir::backend::Limits;
use rushlight_ir::convolution::ConvolutionProblem;
use rushlight_ir::kernel::Kernel;
use rushlight_ir::plan::{Action, AttentionProblem, FusedMatmul, Matmul};
use rushlight_ir::{DType, Graph, Result, Target};

use crate::kernels::{self, Gpu};
use crate::modules::cache_key;
use crate::nvrtc::Nvrtc;
use crate::threads::{lock, parallel_map};
use crate::{attention, launch};

pub(crate) const H100: Gpu =
    Gpu { compute_capability: (9, 0), multiprocessors: 132, max_shared_bytes: 227 << 10 };
const H100_MEMORY_BYTES: usize = 80 << 30;

struct Offline;

impl Target for Offline {
    fn limits(&self) -> Limits {
        kernels::LIMITS
    }

    fn decline_attention(&self, problem: &AttentionProblem) -> Option<String> {
        attention::outside_rules(problem, &H100, H100_MEMORY_BYTES)
    }

    fn decline_convolution(&self, _: &ConvolutionProblem) -> Option<String> {
        None
    }

    fn full_speed_channels(&self, dtype: DType) -> Option<usize> {
        crate::convolution::full_speed_channels(dtype)
    }

    fn takes_fp8(&self, _: &Matmul) -> bool {
        true
    }

    fn most_twins(&self, kernel: &Kernel) -> usize {
        kernels::most_twins(kernel)
    }

    fn fuses_into_matmul(&self, fused: &FusedMatmul) -> bool {
        kernels::suits_fused_matmul(fused, &H100)
    }

    fn workspace_bytes(&self, action: &Action) -> Result<usize> {
        Ok(launch::workspace_bytes(action, &H100))
    }
}

/// Plans `graph` as for an H100, and compiles each kernel that this process has not yet checked.
///
/// It needs NVRTC, without which it is [`rushlight_ir::Error::Unavailable`], but no GPU or driver.
pub fn check_compiles(graph: &Graph) -> Result<()> {
    static CHECKED: Mutex<BTreeSet<u128>> = Mutex::new(BTreeSet::new());
    let nvrtc = Nvrtc::newest()?;
    let plan = rushlight_ir::compile(graph, &Offline)?;
    let sources = plan.steps.iter().flat_map(|step| launch::generated(&step.action, &H100));
    let unchecked: BTreeMap<_, _> = sources
        .map(|source| (cache_key(&source, H100.compute_capability, nvrtc), source))
        .filter(|(key, _)| !lock(&CHECKED).contains(key))
        .collect();
    let results = parallel_map(&Vec::from_iter(unchecked), |(key, source)| {
        nvrtc.compile(&source.code, H100.compute_capability)?;
        lock(&CHECKED).insert(*key);
        Ok(())
    });
    results.into_iter().collect()
}
