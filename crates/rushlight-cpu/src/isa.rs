//! The choice of vector instructions, made at run time.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::math::Math;

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct Isa(Family);

/// The instruction sets that loops are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// What every processor of the build's target has. On AArch64 that includes NEON.
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Isa {
    /// Every set that this processor has, the widest last.
    pub fn available() -> Vec<Isa> {
        let families = [
            (Family::Baseline, true),
            #[cfg(target_arch = "x86_64")]
            (Family::Avx2, x86::has_avx2()),
            #[cfg(target_arch = "x86_64")]
            (Family::Avx512, x86::has_avx512()),
        ];
        families
            .into_iter()
            .filter_map(|(family, present)| present.then_some(Isa(family)))
            .collect()
    }

    pub fn best() -> Isa {
        Isa::available().pop().unwrap_or(Isa(Family::Baseline))
    }

    pub fn family(self) -> Family {
        self.0
    }

    /// Runs `body` as compiled for this set. Only what is inlined gains from that, so mark the
    /// closure and all that its loops call `#[inline(always)]`.
    #[inline(always)]
    pub fn run<R>(self, body: impl FnOnce(Math) -> R) -> R {
        match self.0 {
            Family::Baseline => baseline(body),
            #[cfg(target_arch = "x86_64")]
            // SAFETY: an `Isa` of this family is made only after its features were detected.
            Family::Avx2 => unsafe { x86::avx2(body) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: an `Isa` of this family is made only after its features were detected.
            Family::Avx512 => unsafe { x86::avx512(body) },
        }
    }

    /// Sets each element of `to` to `function` of the same element of `from`.
    pub fn map<A: Pod, B: Pod>(self, from: &[u8], to: &mut [u8], function: impl Fn(Math, A) -> B) {
        let (from, to) = (cast_slice::<u8, A>(from), cast_slice_mut::<u8, B>(to));
        self.run(
            #[inline(always)]
            move |math| {
                for (to, &from) in to.iter_mut().zip(from) {
                    *to = function(math, from);
                }
            },
        );
    }
}

#[inline(never)]
fn baseline<R>(body: impl FnOnce(Math) -> R) -> R {
    body(Math { fused: cfg!(any(target_arch = "aarch64", target_feature = "fma")) })
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use super::Math;

    pub fn has_avx2() -> bool {
        is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
    }

    pub fn has_avx512() -> bool {
        has_avx2()
            && is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
    }

    #[target_feature(enable = "avx2,fma")]
    pub fn avx2<R>(body: impl FnOnce(Math) -> R) -> R {
        body(Math { fused: true })
    }

    #[target_feature(enable = "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")]
    pub fn avx512<R>(body: impl FnOnce(Math) -> R) -> R {
        body(Math { fused: true })
    }
}
