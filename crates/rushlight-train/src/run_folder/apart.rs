//! Keeps what a run reads, and its trace, out of what it writes.

use std::path::{Path, PathBuf};

use rushlight::Result;
use rushlight_models::ModelFiles;

use super::{
    ADAPTER, CHECKPOINTS, DESCRIPTION, METRICS, MODEL, REFERENCE, REPORT, RunFolder, STAGING,
    SUMMARY,
};
use crate::TrainSettings;
use crate::errors::invalid;

/// What a run replaces or removes in its folder.
const WRITTEN: [&str; 9] =
    [SUMMARY, MODEL, ADAPTER, CHECKPOINTS, METRICS, REPORT, DESCRIPTION, REFERENCE, STAGING];

impl RunFolder {
    /// Refuses a run that would write over one of the other paths that it is given.
    pub fn check_apart(&self, model: Option<&ModelFiles>, settings: &TrainSettings) -> Result<()> {
        let paths = [
            ("--model", model.map(ModelFiles::name).filter(|name| name.exists())),
            ("--teacher", settings.guidance.teacher.as_deref().filter(|it| it.exists())),
            ("--val-data", settings.val_data.as_deref()),
            ("--chat-template", settings.reading.chat_template.as_deref().filter(|it| it.exists())),
            ("--profile", settings.profile.as_deref()),
        ];
        let Some(folder) = resolved(&self.path) else { return Ok(()) };
        let data = settings.data.iter().map(|path| ("--data", Some(&**path)));
        for (flag, given) in data.chain(paths) {
            let Some((given, path)) = given.zip(given.and_then(resolved)) else { continue };
            // A run that has begun in its model's folder may end there.
            let is_folder = path == folder && !self.holds_run();
            if is_folder || WRITTEN.iter().any(|name| path.starts_with(folder.join(name))) {
                return Err(invalid(format_args!(
                    "the run would write to {}, which is its {flag}; keep {flag} and --out apart",
                    given.display()
                )));
            }
        }
        Ok(())
    }
}

/// `path` without links, though its last part need not exist.
fn resolved(path: &Path) -> Option<PathBuf> {
    if let Ok(existing) = path.canonicalize() {
        return Some(existing);
    }
    let absolute = std::path::absolute(path).ok()?;
    Some(absolute.parent()?.canonicalize().ok()?.join(absolute.file_name()?))
}
