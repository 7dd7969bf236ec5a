//! The variables of the hub's Python client, which mean the same here.

use std::env;
use std::path::PathBuf;

use rushlight::{Error, ErrorKind, Result};

/// An environment variable, where empty means unset.
pub(super) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub(super) fn cache() -> Result<PathBuf> {
    let named = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
    named.or_else(|| Some(home()?.join("hub"))).ok_or_else(|| {
        Error::new(ErrorKind::Io, "there is no home folder for the hub's cache; set HF_HOME")
    })
}

/// The variable that forbids the network, if one does.
pub(super) fn offline_switch() -> Option<&'static str> {
    let mut names = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"].into_iter();
    names.find(|name| variable(name).is_some()).filter(|name| is_on(name))
}

pub(super) fn home() -> Option<PathBuf> {
    let user_cache = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    path("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface")))
}

/// No shell expands the `~` of a Dockerfile or a job's definition.
pub(super) fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}

pub(super) fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}
