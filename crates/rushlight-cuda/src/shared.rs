//! The context, libraries and compiled kernels of one GPU.

use std::sync::Mutex;

use rushlight_ir::convolution::ConvolutionProblem;
use rushlight_ir::library::AttentionProblem;
use rushlight_ir::{Error, Result};

use crate::attention::Attentions;
use crate::convolution::Convolutions;
use crate::driver::{Card, Context};
use crate::kernels::Gpu;
use crate::matmul::{Cublas, CublasLibrary, Tuner};
use crate::modules::Modules;
use crate::nvrtc::Nvrtc;
use crate::provider::Site;
use crate::threads::{join, lock};
use crate::{libraries, memory};

/// A context has a stack for each thread that the GPU can hold, and a part that does not grow.
const CONTEXT_BYTES: usize = 130_000_000;
const CONTEXT_BYTES_PER_MULTIPROCESSOR: usize = 3_500_000;

/// What all devices on one GPU share. It lasts as long as the process, because destroying a
/// library's handle waits for the whole GPU, which would break another thread's graph capture.
pub(crate) struct Shared {
    pub context: Context,
    /// The memory that the context took as it opened.
    pub context_bytes: usize,
    pub modules: Modules,
    pub cublas: Cublas,
    pub tuner: Tuner,
    pub attention: Attentions,
    pub convolution: Convolutions,
}

impl Shared {
    pub fn of(card: &'static Card) -> Result<&'static Shared> {
        static OPENED: Mutex<Vec<&Shared>> = Mutex::new(Vec::new());
        let mut opened = lock(&OPENED);
        if let Some(shared) = opened.iter().find(|open| open.context.card.device == card.device) {
            return Ok(shared);
        }
        let (context, libraries) = join(|| Context::retain(card), || load_libraries(card));
        let (context, (nvrtc, cublas)) = (context?, libraries?);
        context.bind()?;
        // The driver tells only what all programs hold together.
        let taken = card.memory_bytes.saturating_sub(memory::free_bytes().unwrap_or(0));
        let usual = CONTEXT_BYTES + CONTEXT_BYTES_PER_MULTIPROCESSOR * card.gpu.multiprocessors;
        let shared = Box::leak(Box::new(Shared {
            context,
            context_bytes: taken.min(usual),
            modules: Modules::new(context, nvrtc),
            cublas: Cublas::new(cublas, card)?,
            tuner: Tuner::new(context),
            attention: Attentions::new(context, nvrtc.version.0),
            convolution: Convolutions::new(context, nvrtc.version.0),
        }));
        opened.push(shared);
        Ok(shared)
    }
}

impl Site for Shared {
    fn gpu(&self) -> Gpu {
        self.context.card.gpu
    }

    fn memory_bytes(&self) -> usize {
        self.context.card.memory_bytes
    }

    fn cudnn_declines_attention(
        &self,
        problem: &AttentionProblem,
        with_gradient: bool,
    ) -> Option<String> {
        self.attention.decline(problem, with_gradient)
    }

    fn cudnn_declines_convolution(&self, problem: &ConvolutionProblem) -> Option<String> {
        self.convolution.plan(problem).err().map(|error| error.to_string())
    }
}

fn load_libraries(card: &Card) -> Result<(&'static Nvrtc, CublasLibrary)> {
    let majors = libraries::usable_majors(card);
    let mut failures = Vec::new();
    for &major in majors {
        match Nvrtc::load(major).and_then(|nvrtc| Ok((nvrtc, CublasLibrary::load(major)?))) {
            Ok(libraries) => return Ok(libraries),
            Err(error) => failures.push(error.to_string()),
        }
    }
    Err(Error::Unavailable(format!(
        "{} needs NVIDIA's CUDA libraries: {}. {}",
        card.info.name,
        failures.join("; "),
        libraries::advice(majors[0])
    )))
}
