//! A run's folder, or one of its checkpoints, as a model.
//!
//! A checkpoint holds only tensors. The trainer keeps the other files of the run's result in a folder
//! beside its checkpoints, and the two together are a model, or an adapter.

use std::path::{Path, PathBuf};

use rushlight::checkpoint::Saved;
use rushlight::{ErrorKind, Result};
use serde_json::Value;

use crate::errors::invalid;
use crate::small_file;

/// In a run's folder, the files of its result but for the weights.
pub const RUN_MODEL_FILES: &str = ".model-files";

/// The weights in a checkpoint.
#[derive(Clone)]
pub(crate) struct CheckpointWeights {
    pub file: PathBuf,
    /// Whether they are the best so far, where those are not the checkpoint's own step's.
    pub are_best: bool,
}

/// The folder that holds the files of the model that `path` stands for, and its checkpoint if that
/// has the weights. `None` means that `path` is neither a run nor a checkpoint.
pub(crate) fn resolve(path: &Path) -> Result<Option<(PathBuf, Option<CheckpointWeights>)>> {
    if path.is_file() {
        let absolute = std::path::absolute(path).unwrap_or_default();
        let run = absolute.parent().filter(|it| it.ends_with("checkpoints")).and_then(Path::parent);
        return run.map(|run| of_checkpoint(run, path.to_owned(), false)).transpose();
    }
    let result =
        ["model", "adapter"].map(|name| path.join(name)).into_iter().find(|it| it.is_dir());
    let stored = match small_file::read(&path.join("run.json"), small_file::LARGEST) {
        Err(error) if error.kind() == ErrorKind::Invalid => return Err(error),
        other => other.ok(),
    };
    let stored = stored.and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok());
    // A run that was made longer still has the result of its earlier end.
    let has_gone_on = stored.is_some_and(|run| run["stage"] == "saved");
    match (result, Saved::newest(path.join("checkpoints"))?) {
        (Some(result), newest) if newest.is_none() || !has_gone_on => Ok(Some((result, None))),
        (_, Some(newest)) => {
            let (run, file) = (path.display(), newest.path.display());
            log::warn!(
                "{run} has stopped early or diverged, so this takes the weights that it had selected in {file}"
            );
            of_checkpoint(path, newest.path, true).map(Some)
        }
        _ if path.join("metrics.jsonl").exists() => {
            Err(invalid(path, "this run has saved neither a model nor a checkpoint yet"))
        }
        _ => Ok(None),
    }
}

fn of_checkpoint(
    run: &Path,
    file: PathBuf,
    are_best: bool,
) -> Result<(PathBuf, Option<CheckpointWeights>)> {
    let folder = run.join(RUN_MODEL_FILES);
    if !folder.is_dir() {
        let problem = format_args!(
            "its run has no {RUN_MODEL_FILES}, with the model's config and tokenizer; `train --resume` writes that"
        );
        return Err(invalid(&file, problem));
    }
    Ok((folder, Some(CheckpointWeights { file, are_best })))
}
