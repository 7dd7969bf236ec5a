//! Planning for a GPU that is not there, and checking that a graph's kernels compile.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use rushlight_ir::backend::Limits;
use rushlight_ir::convolution::ConvolutionProblem;
use rushlight_ir::kernel::Kernel;
use rushlight_ir::library::{AttentionProblem, Library};
use rushlight_ir::plan::{Action, FusedLoss, FusedMatmul, Matmul};
use rushlight_ir::{DType, Graph, Result, Target};

use crate::kernels::{self, Gpu};
use crate::launch;
use crate::matmul::FIRST_WITH_FP8;
use crate::modules::cache_key;
use crate::nvrtc::Nvrtc;
use crate::provider::{Site, choose};
use crate::threads::{lock, parallel_map};

pub(crate) const H100: Gpu =
    Gpu { compute_capability: (9, 0), multiprocessors: 132, max_shared_bytes: 227 << 10 };
/// What the driver reports of an H100.
const MEMORY_BYTES: usize = 85_000_000_000;

/// A GPU that answers the compiler by the real one's rules. Where that would ask one of NVIDIA's
/// libraries, the answer is taken to be yes, with no scratch memory.
pub struct Offline(pub(crate) Gpu);

/// An H100 that is not there.
pub static OFFLINE_H100: Offline = Offline(H100);

impl Site for Offline {
    fn gpu(&self) -> Gpu {
        self.0
    }

    fn memory_bytes(&self) -> usize {
        MEMORY_BYTES
    }

    fn cudnn_declines_attention(&self, _: &AttentionProblem, _: bool) -> Option<String> {
        None
    }

    fn cudnn_declines_convolution(&self, _: &ConvolutionProblem) -> Option<String> {
        None
    }
}

impl Target for Offline {
    fn limits(&self) -> Limits {
        kernels::LIMITS
    }

    fn decline_attention(&self, problem: &AttentionProblem) -> Option<String> {
        choose(&Library::Attention(*problem), self).err()
    }

    fn decline_convolution(&self, problem: &ConvolutionProblem) -> Option<String> {
        choose(&Library::Convolution(*problem), self).err()
    }

    fn full_speed_channels(&self, dtype: DType) -> Option<usize> {
        crate::convolution::full_speed_channels(dtype)
    }

    fn takes_fp8(&self, _: &Matmul) -> bool {
        self.0.compute_capability >= FIRST_WITH_FP8
    }

    fn most_twins(&self, kernel: &Kernel) -> usize {
        kernels::most_twins(kernel)
    }

    fn runs_abreast_in(&self, action: &Action) -> Option<DType> {
        kernels::FewRows::of(action, &self.0).map(|product| product.dtype)
    }

    fn fuses_loss(&self, fused: &FusedLoss) -> bool {
        kernels::suits_fused_loss(fused, &self.0)
    }

    fn fuses_into_matmul(&self, fused: &FusedMatmul) -> bool {
        kernels::suits_fused_matmul(fused, &self.0)
    }

    fn workspace_bytes(&self, action: &Action) -> Result<usize> {
        launch::workspace_bytes(action, self, None)
    }

    fn memory_bytes(&self) -> Option<usize> {
        Some(MEMORY_BYTES)
    }
}

/// Plans `graph` as for an H100, and compiles each kernel that this process has not yet checked.
///
/// It needs NVRTC, without which it is [`rushlight_ir::Error::Unavailable`], but no GPU or driver.
pub fn check_compiles(graph: &Graph) -> Result<()> {
    static CHECKED: Mutex<BTreeSet<u128>> = Mutex::new(BTreeSet::new());
    let nvrtc = Nvrtc::newest()?;
    let plan = rushlight_ir::compile(graph, &OFFLINE_H100)?;
    let sources = launch::sources_of(&plan, &OFFLINE_H100, launch::FIRST_TO_CHAIN)?;
    let unchecked: BTreeMap<_, _> = (sources.into_iter().flatten())
        .map(|source| (cache_key(&source, H100.compute_capability, false, nvrtc), source))
        .filter(|(key, _)| !lock(&CHECKED).contains(key))
        .collect();
    let results = parallel_map(&Vec::from_iter(unchecked), |(key, source)| {
        nvrtc.compile(&source.code, H100.compute_capability)?;
        lock(&CHECKED).insert(*key);
        Ok(())
    });
    results.into_iter().collect()
}
