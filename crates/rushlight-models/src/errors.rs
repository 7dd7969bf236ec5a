//! Errors that name the file at fault.

use std::fmt::Display;
use std::path::Path;

use rushlight::{Error, ErrorKind};

pub(crate) fn invalid(path: &Path, problem: impl Display) -> Error {
    Error::new(ErrorKind::Invalid, format!("{}: {problem}", path.display()))
}

pub(crate) fn damaged(path: &Path, problem: impl Display) -> Error {
    invalid(
        path,
        format_args!("the file is damaged ({problem}); delete it and download or copy it again"),
    )
}

pub(crate) fn unsupported(path: &Path, problem: impl Display) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{}: {problem}", path.display()))
}

pub(crate) fn cannot_read(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot read {}: {cause}", path.display()))
}

pub(crate) fn cannot_write(path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot write {}: {cause}", path.display()))
}

/// Names the weight whose values could not be rounded.
pub(crate) fn of_weight(model: &Path, name: &str, error: Error) -> Error {
    match error.kind() {
        ErrorKind::Invalid => invalid(model, format_args!("{name}: {error}")),
        _ => error,
    }
}
