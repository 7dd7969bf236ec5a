//! Whether a library that loads also serves this machine's GPUs.

use std::ffi::c_int;

use libloading::Library;

use super::Component;

/// A major and a minor number: of a library, or of a GPU's compute capability.
pub(crate) type Version = (u32, u32);

pub(crate) const TURING: Version = (7, 5);
const BLACKWELL: Version = (10, 0);

/// From here on, a non-blocking communicator can be aborted at any moment.
const OLDEST_NCCL: Version = (2, 18);
/// An older one may write straight into the buffers of another rank of its process, and a memory
/// pool is closed to other GPUs.
pub(crate) const OLDEST_NCCL_AMONG_THREADS: Version = (2, 23);

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Fit {
    Good,
    /// Taken only if no other is good.
    SecondBest,
    Unusable(String),
}

/// What a library says of itself.
pub(super) enum Build {
    Nvrtc { architectures: Vec<Version> },
    CublasLt(Version),
    Cudnn { version: Version, cuda_major: u32 },
    Nccl(Version),
}

impl Build {
    pub fn of(component: Component, library: &Library) -> Result<Build, libloading::Error> {
        // SAFETY: each function that is named here has this signature in NVIDIA's header.
        let number = |name: &str| unsafe {
            library.get::<unsafe extern "C" fn() -> usize>(name).map(|get| get() as u32)
        };
        // SAFETY: each has this signature in NVIDIA's header, and is given as many places as it fills.
        let fill = |name: &str, count: usize| unsafe {
            let mut values: Vec<c_int> = vec![0; count];
            library.get::<unsafe extern "C" fn(*mut c_int) -> u32>(name)?(values.as_mut_ptr());
            Ok::<_, libloading::Error>(Vec::from_iter(values.into_iter().map(|it| it as u32)))
        };
        Ok(match component {
            Component::Nvrtc => {
                let count = fill("nvrtcGetNumSupportedArchs", 1)?[0];
                let numbers = fill("nvrtcGetSupportedArchs", count as usize)?;
                Build::Nvrtc { architectures: numbers.iter().map(|n| (n / 10, n % 10)).collect() }
            }
            Component::CublasLt => Build::CublasLt(version_of(number("cublasLtGetVersion")?)),
            Component::Cudnn => Build::Cudnn {
                version: version_of(number("cudnnGetVersion")?),
                cuda_major: number("cudnnGetCudartVersion")? / 1000,
            },
            Component::Nccl => Build::Nccl(version_of(fill("ncclGetVersion", 1)?[0])),
        })
    }

    /// A process has one copy of a library, so one that serves only some GPUs is second best.
    pub fn fit(&self, cuda_major: u32, gpus: &[Version]) -> Fit {
        let fits: Vec<Fit> = gpus.iter().map(|&gpu| self.fit_on(cuda_major, gpu)).collect();
        if fits.iter().all(|fit| *fit == Fit::Good) {
            Fit::Good
        } else if fits.iter().all(|fit| matches!(fit, Fit::Unusable(_))) {
            fits[0].clone()
        } else {
            Fit::SecondBest
        }
    }

    fn fit_on(&self, wanted_major: u32, gpu: Version) -> Fit {
        match *self {
            Build::Nvrtc { ref architectures } if !architectures.contains(&gpu) => {
                Fit::Unusable(format!("it cannot compile for sm_{}{}", gpu.0, gpu.1))
            }
            Build::CublasLt(version) if gpu >= BLACKWELL && version < (12, 8) => Fit::SecondBest,
            Build::Cudnn { cuda_major, .. } if cuda_major != wanted_major => {
                Fit::Unusable(format!("it is for CUDA {cuda_major}, not {wanted_major}"))
            }
            Build::Cudnn { version, .. } if gpu < TURING && version >= (9, 11) => {
                Fit::Unusable("cuDNN 9.11 and later serve no GPU before Turing".into())
            }
            // Attention does not use an older one.
            Build::Cudnn { version, .. } if gpu >= TURING && version < (9, 14) => Fit::SecondBest,
            Build::Nccl(version) if version < OLDEST_NCCL => {
                Fit::Unusable(format!("it is older than {}.{}", OLDEST_NCCL.0, OLDEST_NCCL.1))
            }
            Build::Nccl(version) if version < OLDEST_NCCL_AMONG_THREADS => Fit::SecondBest,
            Build::Nccl(version) if gpu >= BLACKWELL && version < (2, 26) => Fit::SecondBest,
            _ => Fit::Good,
        }
    }
}

/// Of a number such as 91900, in which cuBLASLt, cuDNN and NCCL give their versions.
pub(crate) fn version_of(number: u32) -> Version {
    (number / 10000, number / 100 % 100)
}

#[cfg(test)]
mod tests {
    use super::*;

    const V100: Version = (7, 0);
    const H100: Version = (9, 0);
    const RTX_5090: Version = (12, 0);

    #[test]
    fn each_library_is_judged_by_the_gpus_and_the_cuda_that_it_must_serve() {
        let nvrtc = || Build::Nvrtc { architectures: vec![V100, H100] };
        let cudnn = |version, cuda_major| Build::Cudnn { version, cuda_major };
        for (row, (build, gpus, expected)) in [
            (nvrtc(), &[][..], "Good"),
            (nvrtc(), &[V100, H100], "Good"),
            (nvrtc(), &[RTX_5090], "sm_120"),
            (nvrtc(), &[RTX_5090, H100], "SecondBest"),
            (Build::CublasLt((12, 4)), &[H100], "Good"),
            (Build::CublasLt((12, 4)), &[RTX_5090], "SecondBest"),
            (cudnn((9, 19), 13), &[H100], "for CUDA 13"),
            (cudnn((9, 19), 12), &[H100], "Good"),
            (cudnn((9, 11), 12), &[V100], "before Turing"),
            (cudnn((9, 10), 12), &[V100], "Good"),
            (cudnn((9, 10), 12), &[H100], "SecondBest"),
            (Build::Nccl((2, 17)), &[H100], "older than 2.18"),
            (Build::Nccl((2, 21)), &[H100], "SecondBest"),
            (Build::Nccl((2, 23)), &[H100], "Good"),
            (Build::Nccl((2, 23)), &[RTX_5090], "SecondBest"),
        ]
        .into_iter()
        .enumerate()
        {
            let fit = format!("{:?}", build.fit(12, gpus));
            assert!(fit.contains(expected), "row {row}: {fit}");
        }
    }
}
