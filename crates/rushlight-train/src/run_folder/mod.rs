//! The folder that a run writes to.

mod apart;
mod metrics_file;
mod reference_file;
mod replace;
mod tensorboard;

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rushlight::checkpoint::Saved;
use rushlight::{Error, Result};
use rushlight_models::{ModelCard, RUN_MODEL_FILES};

use self::metrics_file::MetricsFile;
use self::tensorboard::EventFile;
use crate::Metrics;
use crate::data::limits;
use crate::errors::{cannot, invalid};

const ADAPTER: &str = "adapter";
pub(crate) const CHECKPOINTS: &str = "checkpoints";
pub(crate) const DESCRIPTION: &str = "run.json";
const LOCK: &str = ".rushlight.lock";
const METRICS: &str = "metrics.jsonl";
const MODEL: &str = "model";
const REFERENCE: &str = "reference.json";
const REPORT: &str = "report.html";
pub(crate) const SUMMARY: &str = "summary.json";
pub(crate) const TENSORBOARD: &str = "tensorboard";
const STAGING: &str = ".model.partial";

/// Whether a run writes to the folder `path`, or once did.
pub(crate) fn is_run_folder(path: &Path) -> bool {
    path.join(LOCK).exists()
}

/// The lines of the metrics in a run's `folder` that can be read.
pub(crate) fn read_metrics(folder: &Path) -> impl Iterator<Item = Metrics> + use<> {
    MetricsFile::new(folder.join(METRICS)).read()
}

/// The bytes of a run's description or summary.
pub(crate) fn read_whole(path: &Path) -> io::Result<Vec<u8>> {
    if path.metadata()?.len() > limits::RUN_FILE_BYTES {
        let most = limits::RUN_FILE_BYTES >> 30;
        return Err(io::Error::other(format!("it is larger than {most} GiB, so no run wrote it")));
    }
    fs::read(path)
}

/// Replaces a file, whole or not at all.
pub(crate) fn write_whole(path: &Path, text: &str) -> Result<()> {
    let staged = staged(path);
    let write = || {
        let mut file = File::create(&staged)?;
        file.write_all(text.as_bytes())?;
        file.sync_data()?;
        fs::rename(&staged, path)
    };
    write()
        .inspect_err(|_| drop(fs::remove_file(&staged)))
        .map_err(|error| cannot("write", path, error))
}

fn staged(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}.partial", path.file_stem().unwrap_or_default().display()))
}

/// A run's claim on its folder. A run that ends before its first step leaves nothing behind, and
/// one that is killed then leaves nothing that blocks the next.
pub(crate) struct RunFolder {
    path: PathBuf,
    /// The system releases its lock when the process ends, however it ends.
    _lock: File,
    metrics: MetricsFile,
    events: EventFile,
    /// The folders made for this run, innermost first.
    created: Vec<PathBuf>,
}

impl RunFolder {
    /// Locks the folder. One that holds a run is refused, unless the caller means to `resume` it.
    pub fn claim(path: &Path, resume: bool) -> Result<Self> {
        let failed =
            |error| cannot("write to", path, format_args!("{error}; choose another --out"));
        let refuse = |problem| Err(invalid(format_args!("{} {problem}", path.display())));
        // Before the lock is made, which would mark these as a run's own.
        if let Some(name) = foreign_entry(path) {
            return Err(invalid(format_args!(
                "{} already holds a run's {name}, and no checkpoint to resume from; choose another --out",
                path.display()
            )));
        }
        let missing = path.ancestors().take_while(|folder| !folder.exists());
        let created = missing.map(Path::to_owned).collect();
        fs::create_dir_all(path).map_err(failed)?;
        let lock = File::options().write(true).create(true).truncate(false).open(path.join(LOCK));
        let lock = lock.map_err(failed)?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                return refuse(
                    "is in use by another run; wait for it to end, or choose another --out",
                );
            }
            // Some network file systems have no locks, which should not forbid training.
            Err(TryLockError::Error(error)) => {
                log::warn!("cannot lock {} against a second run: {error}", path.display());
            }
        }
        let metrics = MetricsFile::new(path.join(METRICS));
        let events = EventFile::Unopened { folder: path.join(TENSORBOARD) };
        let folder = Self { path: path.to_owned(), _lock: lock, metrics, events, created };
        let has_only_results = folder.has_results() && folder.count_checkpoints() == 0;
        if has_only_results && (!resume || folder.metrics.is_empty()) {
            return Err(folder.cannot_resume());
        }
        if folder.holds_run() && !resume {
            return refuse(
                "already holds a run; add --resume to continue it, or choose another --out",
            );
        }
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    fn model(&self) -> PathBuf {
        self.path.join(MODEL)
    }

    /// What a run writes last, and is used by: its model, or with `no_merge` its adapter. A model
    /// that is there already is written again, or it would be left behind the adapter.
    pub fn result(&self, no_merge: bool) -> PathBuf {
        if self.gets_model(no_merge) { self.model() } else { self.path.join(ADAPTER) }
    }

    pub fn gets_model(&self, no_merge: bool) -> bool {
        !no_merge || self.model().exists()
    }

    pub fn report(&self) -> PathBuf {
        self.path.join(REPORT)
    }

    pub fn metrics(&self) -> impl Iterator<Item = Metrics> {
        self.metrics.read()
    }

    pub fn checkpoints(&self) -> PathBuf {
        self.path.join(CHECKPOINTS)
    }

    /// Whether there is a model or an adapter.
    pub fn has_results(&self) -> bool {
        [MODEL, ADAPTER].iter().any(|name| self.path.join(name).symlink_metadata().is_ok())
    }

    /// The last step and the number skipped of a run that left only its `result`, if it took `steps`.
    pub fn finished(&self, steps: usize, result: &Path) -> Result<(Metrics, usize)> {
        let skipped = self.metrics().filter(|metrics| metrics.skipped).count();
        let last = self.metrics().last().filter(|last| last.step == steps && result.exists());
        Ok((last.ok_or_else(|| self.cannot_resume())?, skipped))
    }

    pub fn cannot_resume(&self) -> Error {
        let result = if self.model().symlink_metadata().is_ok() { "a model" } else { "an adapter" };
        invalid(format_args!(
            "{} already holds {result}, and no checkpoint to resume from; choose another --out",
            self.path.display()
        ))
    }

    pub fn count_checkpoints(&self) -> usize {
        count_checkpoints(&self.path)
    }

    fn holds_run(&self) -> bool {
        !self.metrics.is_empty() || self.count_checkpoints() > 0
    }

    /// Replaces `run.json`, whole or not at all.
    pub fn write_description(&self, text: &str) -> Result<()> {
        write_whole(&self.path.join(DESCRIPTION), text)
    }

    /// Has `save` create the folder that makes each checkpoint a model, unless a run that is not
    /// `is_new` has it already.
    pub fn keep_model_files(
        &self,
        is_new: bool,
        save: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let folder = self.path.join(RUN_MODEL_FILES);
        if is_new && folder.exists() {
            fs::remove_dir_all(&folder).map_err(|error| cannot("remove", &folder, error))?;
        }
        if folder.exists() { Ok(()) } else { save(&folder) }
    }

    /// Makes the metrics end with `last`, or empties them, since later steps will be taken again.
    pub fn rewind(&mut self, last: Option<&Metrics>) -> Result<()> {
        self.metrics.rewind(last)
    }

    /// Puts `last` in the place of the last step's metrics.
    pub fn amend(&mut self, last: &Metrics) -> Result<()> {
        self.rewind(Some(last))?;
        self.events.append(last);
        Ok(())
    }

    pub fn append(&mut self, metrics: &Metrics) -> Result<()> {
        self.metrics.append(metrics)?;
        self.events.append(metrics);
        Ok(())
    }

    pub fn sync_metrics(&mut self) -> Result<()> {
        self.metrics.sync()
    }

    /// Makes the folder that `save` creates the run's model, whole or not at all.
    pub fn replace_model(
        &self,
        card: Option<&ModelCard>,
        save: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        replace::result(&self.model(), &self.path.join(STAGING), card, save)
    }

    /// The same for the run's LoRA adapter.
    pub fn replace_adapter(
        &self,
        card: Option<&ModelCard>,
        save: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        replace::result(&self.path.join(ADAPTER), &self.path.join(STAGING), card, save)
    }
}

fn count_checkpoints(run: &Path) -> usize {
    Saved::files(run.join(CHECKPOINTS)).map_or(0, |files| files.len())
}

/// Something that a run would overwrite, in a folder that is no run's.
fn foreign_entry(folder: &Path) -> Option<&'static str> {
    if is_run_folder(folder) || count_checkpoints(folder) > 0 {
        return None;
    }
    [MODEL, ADAPTER, METRICS, REPORT, DESCRIPTION, SUMMARY, REFERENCE].into_iter().find(|name| {
        folder.join(name).symlink_metadata().is_ok_and(|it| !it.is_file() || it.len() > 0)
    })
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        if !self.holds_run() && !self.has_results() {
            // Tidying is a courtesy: what it leaves does not block the next run.
            for file in [METRICS, DESCRIPTION, REFERENCE, LOCK].map(|name| self.path.join(name)) {
                fs::remove_file(staged(&file)).ok();
                fs::remove_file(file).ok();
            }
            fs::remove_dir_all(self.path.join(RUN_MODEL_FILES)).ok();
            for folder in [self.checkpoints()].iter().chain(&self.created) {
                fs::remove_dir(folder).ok();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_killed_before_its_first_step_does_not_block_the_next() {
        let folder = tempfile::tempdir().unwrap();
        File::create(folder.path().join(METRICS)).unwrap();
        File::create(folder.path().join(LOCK)).unwrap();
        fs::create_dir(folder.path().join(CHECKPOINTS)).unwrap();
        drop(RunFolder::claim(folder.path(), false).unwrap());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
