//! Whether the disk has room for all that a run will write, known before its first step.

use std::path::Path;

use rushlight::nn::Module;
use rushlight::{DType, Error, ErrorKind, Result};

use super::Job;
use crate::Select;
use crate::run_folder::RunFolder;

/// A trained weight and AdamW's two moments.
const VALUES_IN_A_CHECKPOINT: usize = 3;

/// What is still to be written. Sizes are in bytes, as floats that no flag can overflow.
struct Need {
    checkpoint: f64,
    model: f64,
    adapter: f64,
    /// Sharded best weights, which wait on the disk all through the run.
    best: f64,
    /// Checkpoints that are on the disk.
    present: usize,
    /// The most that are still to be saved.
    saves: usize,
    keep: usize,
}

impl Need {
    /// The most checkpoints at once. An old one goes only when the new one is whole.
    fn most_checkpoints(&self) -> usize {
        let all = self.present.saturating_add(self.saves);
        all.min(self.keep.max(self.present).saturating_add(1))
    }

    /// The most that the folder grows by: during a save, or at the end.
    fn peak(&self) -> f64 {
        let growth = |count: usize| (count as f64 - self.present as f64) * self.checkpoint;
        let kept = self.most_checkpoints().min(self.keep);
        self.best + growth(self.most_checkpoints()).max(growth(kept) + self.model + self.adapter)
    }
}

impl Job<'_> {
    /// Refuses to take the steps after the first `done` if their results could not be saved.
    pub(super) fn check_room(&self, folder: &RunFolder, done: usize) -> Result<()> {
        let (need, out) = (self.need(folder, done)?, folder.path());
        let writers = if self.shards_trained() { self.ranks.size() } else { 1 };
        let largest = (need.checkpoint / writers as f64).max(need.model);
        let less = match self.settings.fitting.lora {
            None => "--keep 1, --save-every 0 or --lora 8",
            Some(_) if need.model > 0.0 && !folder.gets_model(true) => {
                "--keep 1, --save-every 0 or --no-merge"
            }
            Some(_) => "--keep 1 or --save-every 0",
        };
        let problem = if let Some(limit) = file_size_limit().filter(|&limit| limit < largest) {
            format!(
                "the run writes files of {}, but this process may write none over {}; raise `ulimit -f`",
                size(largest),
                size(limit)
            )
        } else if let Some(free) = free_bytes(out).filter(|&free| free < need.peak()) {
            format!(
                "the run needs {} for its model ({}) and up to {} checkpoints at once ({} each), \
                 but the disk of {} has {} free; make room or choose another --out, or need less \
                 with {less}",
                size(need.peak()),
                size(need.model + need.adapter),
                need.most_checkpoints(),
                size(need.checkpoint),
                out.display(),
                size(free)
            )
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Io, problem))
    }

    /// Adapters stay whole.
    fn shards_trained(&self) -> bool {
        self.sharding().is_some() && self.settings.fitting.lora.is_none()
    }

    fn need(&self, folder: &RunFolder, done: usize) -> Result<Need> {
        let (habits, steps) = (&self.settings.habits, self.recipe.steps);
        let (all, trained) = (self.model.num_parameters()?, self.model.trainable()?);
        let trained = (trained * DType::F32.size()) as f64;
        let (dtype, adapter) = if self.settings.fitting.lora.is_some() {
            (self.dtype, trained)
        } else {
            (DType::F32, 0.0)
        };
        let saves = match habits.save_every {
            Some(0) => 1,
            Some(every) => steps.div_ceil(every) - done / every,
            // By the clock, which may be after any step.
            None => steps - done,
        };
        let keeps_best = self.validation.is_some() && habits.select() == Select::Best;
        Ok(Need {
            checkpoint: (VALUES_IN_A_CHECKPOINT + usize::from(keeps_best)) as f64 * trained,
            model: if folder.gets_model(habits.no_merge) {
                (all * dtype.size()) as f64
            } else {
                0.0
            },
            adapter,
            best: if keeps_best && self.shards_trained() { trained } else { 0.0 },
            present: folder.count_checkpoints(),
            saves,
            keep: habits.keep(),
        })
    }
}

fn size(bytes: f64) -> String {
    let units = [("TB", 1e12), ("GB", 1e9), ("MB", 1e6)];
    let (unit, scale) = units.into_iter().find(|&(_, scale)| bytes >= scale).unwrap_or(("kB", 1e3));
    format!("{:.2} {unit}", bytes / scale)
}

/// Some network file systems report no size at all.
#[cfg(any(target_os = "linux", target_os = "macos"))]
fn free_bytes(folder: &Path) -> Option<f64> {
    let disk = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0)?;
    Some(disk.f_bavail as f64 * disk.f_frsize as f64)
}

#[cfg(any(target_os = "linux", target_os = "macos"))]
fn file_size_limit() -> Option<f64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call only fills in `limit`.
    let is_known = unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) } == 0;
    (is_known && limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as f64)
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
fn free_bytes(_: &Path) -> Option<f64> {
    None
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
fn file_size_limit() -> Option<f64> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peak_counts_the_checkpoint_being_written_and_not_those_that_are_there() {
        let peak = |present, saves, keep, model| {
            Need { checkpoint: 30.0, model, adapter: 0.0, best: 0.0, present, saves, keep }.peak()
        };
        assert_eq!(peak(0, 1, 2, 10.0), 40.0);
        assert_eq!(peak(0, 2, 2, 10.0), 70.0);
        assert_eq!(peak(0, 9, 2, 10.0), 90.0);
        assert_eq!(peak(0, 9, 1, 10.0), 60.0);
        assert_eq!(peak(2, 9, 2, 10.0), 30.0);
        assert_eq!(peak(5, 9, 1, 10.0), 30.0);
        // With LoRA the model outweighs the checkpoints.
        assert_eq!(peak(0, 9, 2, 1000.0), 1060.0);
    }
}
