//! The crate's errors, and phrases that several of them share.

use std::fmt::Display;
use std::path::Path;

use rushlight::{Error, ErrorKind, Result};

/// Follows the news of a result in f16 that is not finite.
pub(crate) const F16_RANGE: &str = "f16 holds no value above 65,504, so try --dtype f32 or bf16";
const MOST_LISTED: usize = 30;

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

/// Such as ` (did you mean "text"?)`, or nothing if no name is close.
pub(crate) fn suggestion(mistyped: &str, names: &[impl AsRef<str>]) -> String {
    let mistyped = mistyped.to_lowercase();
    let names = names.iter().map(AsRef::as_ref).filter(|name| name.len() <= 2 * mistyped.len() + 8);
    let scored = names.map(|name| {
        (strsim::normalized_damerau_levenshtein(&mistyped, &name.to_lowercase()), name)
    });
    match scored.max_by(|one, other| one.0.total_cmp(&other.0)) {
        Some((likeness, name)) if likeness >= 0.6 => format!(" (did you mean {name:?}?)"),
        _ => String::new(),
    }
}

/// The first names, each quoted and kept short.
pub(crate) fn listed(names: &[impl AsRef<str>]) -> String {
    let quoted = |name: &str| format!("{:?}", name.chars().take(60).collect::<String>());
    let shown: Vec<_> = names.iter().take(MOST_LISTED).map(|name| quoted(name.as_ref())).collect();
    match names.len() - shown.len() {
        0 if shown.is_empty() => "none".into(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
