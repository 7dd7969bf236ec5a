//! `~` in a path, where no shell has expanded it: in a config file, or after `--flag=`.

use std::any::TypeId;
use std::path::PathBuf;

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Arg, Command};

/// Has every flag of `command` that takes a path expand it.
pub fn expand_in_paths(command: Command) -> Command {
    let expanding = |flag: Arg| {
        if flag.get_value_parser().type_id() != TypeId::of::<PathBuf>() {
            return flag;
        }
        flag.value_parser(PathBufValueParser::new().map(expanded))
    };
    command.mut_args(expanding).mut_subcommands(expand_in_paths)
}

/// A path that exists as it is written, in a folder named `~`, stays.
fn expanded(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) if !path.exists() => home.join(rest),
        _ => path,
    }
}
