//! The crate's errors.

use std::fmt::Display;
use std::path::Path;

use rushlight::{Error, ErrorKind, Result};

pub(crate) fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::Invalid, message.to_string())
}

/// `action` is a verb, such as "read".
pub(crate) fn cannot(action: &str, path: &Path, cause: impl Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot {action} {}: {cause}", path.display()))
}

/// Refuses the first of `counts` that is zero, by name.
pub(crate) fn require_positive(counts: &[(&str, usize)]) -> Result<()> {
    match counts.iter().find(|(_, count)| *count == 0) {
        Some((name, _)) => Err(invalid(format_args!("{name} must be at least 1"))),
        None => Ok(()),
    }
}

/// Follows the news of a result in f16 that is not finite.
pub(crate) const F16_RANGE: &str = "f16 holds no value above 65,504, so try --dtype f32 or bf16";
