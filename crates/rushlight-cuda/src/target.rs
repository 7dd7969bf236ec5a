//! `RUSHLIGHT_CUDA_TARGET`, which has the GPU that is present run the code of an older one.

use std::sync::OnceLock;

use rushlight_ir::backend::DeviceInfo;
use rushlight_ir::{Error, Result};

use crate::driver::{self, Card};
use crate::kernels::Gpu;

const VARIABLE: &str = "RUSHLIGHT_CUDA_TARGET";

#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    name: &'static str,
    compute_capability: (u32, u32),
    max_shared_bytes: usize,
}

pub(crate) const TARGETS: [Target; 4] = [
    Target { name: "sm_75", compute_capability: (7, 5), max_shared_bytes: 64 << 10 },
    Target { name: "sm_80", compute_capability: (8, 0), max_shared_bytes: 163 << 10 },
    Target { name: "sm_86", compute_capability: (8, 6), max_shared_bytes: 99 << 10 },
    Target { name: "sm_89", compute_capability: (8, 9), max_shared_bytes: 99 << 10 },
];

impl Target {
    /// The one that the variable names, as it was when first asked.
    pub fn chosen() -> Result<Option<Target>> {
        static CHOSEN: OnceLock<Result<Option<Target>>> = OnceLock::new();
        let read =
            || Target::named(&std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy());
        CHOSEN.get_or_init(read).clone()
    }

    fn named(name: &str) -> Result<Option<Target>> {
        let found = TARGETS.into_iter().find(|target| target.name == name);
        if found.is_none() && !name.is_empty() {
            let names = TARGETS.map(|target| target.name).join(", ");
            return Err(Error::Unavailable(format!("{VARIABLE} is {name:?}; use one of {names}")));
        }
        Ok(found)
    }

    /// What kernels are written for when `real` stands in for this target.
    pub fn on(self, real: Gpu) -> Result<Gpu> {
        let Target { name, compute_capability, max_shared_bytes } = self;
        if compute_capability > real.compute_capability || max_shared_bytes > real.max_shared_bytes
        {
            let (major, minor) = real.compute_capability;
            return Err(Error::Unavailable(format!(
                "{VARIABLE} is {name}, whose instructions or shared memory an sm_{major}{minor} lacks"
            )));
        }
        Ok(Gpu { compute_capability, max_shared_bytes, ..real })
    }

    fn disguise(self, card: &Card) -> Result<Card> {
        let info = DeviceInfo {
            name: format!("{} as {}", card.info.name, self.name),
            fast_bf16: self.compute_capability >= (8, 0),
            compute_capability: Some(self.compute_capability),
            ..card.info.clone()
        };
        Ok(Card { info, gpu: self.on(card.gpu)?, ..*card })
    }
}

/// The machine's GPUs, each described as the chosen target if there is one.
pub(crate) fn cards() -> Result<&'static [Card]> {
    static DISGUISED: OnceLock<Result<Vec<Card>>> = OnceLock::new();
    let Some(target) = Target::chosen()? else { return driver::cards() };
    let disguise = || driver::cards()?.iter().map(|card| target.disguise(card)).collect();
    DISGUISED.get_or_init(disguise).as_deref().map_err(Error::clone)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::offline::H100;

    #[test]
    fn a_target_is_one_of_the_list_and_needs_no_more_than_the_gpu_has() {
        assert!(Target::named("").unwrap().is_none());
        let message = Target::named("ada").unwrap_err().to_string();
        assert!(message.contains("\"ada\"") && message.contains("sm_89"), "{message}");
        let [turing, ampere, ada] =
            ["sm_75", "sm_80", "sm_89"].map(|name| Target::named(name).unwrap().unwrap());
        let small = ada.on(H100).unwrap();
        assert_eq!((small.compute_capability, small.multiprocessors), ((8, 9), 132));
        assert!(turing.on(small).is_ok() && ampere.on(small).is_err());
        assert!(ada.on(ampere.on(H100).unwrap()).is_err());
    }
}
