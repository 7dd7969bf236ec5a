//! `train --config RUN.toml`, whose keys stand for the flags of the same names.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use clap::builder::Resettable::Reset;
use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use toml::de::{DeTable, DeValue};

const TRAIN: &str = "train";
const CONFIG: &str = "config";
/// That of a file that names none.
const VERSION: &str = "1";

/// Adds to `arguments` the flags of the file that they name, but for those that they override.
pub fn expand(cli: Command, mut arguments: Vec<OsString>) -> Result<Vec<OsString>, String> {
    // The file may hold the flags that are required.
    let optional = |flag: Arg| flag.required(false).required_unless_present(Reset).requires(Reset);
    let mut cli = cli.mut_subcommand(TRAIN, |train| train.mut_args(optional));
    // Mistakes on the command line are left to the parse that counts.
    if let Ok(matches) = cli.try_get_matches_from_mut(&arguments)
        && let Some(given) = matches.subcommand_matches(TRAIN)
        && let Some(path) = given.get_one::<PathBuf>(CONFIG)
    {
        let train = cli.find_subcommand(TRAIN).expect("it was matched");
        arguments.extend(read(path, train, given)?.into_iter().map(OsString::from));
    }
    Ok(arguments)
}

fn read(path: &Path, train: &Command, given: &ArgMatches) -> Result<Vec<String>, String> {
    let name = path.display();
    let bytes = fs::read(path).map_err(|error| format!("cannot read {name}: {error}"))?;
    // This follows a byte order mark, such as that of PowerShell's UTF-16.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let at = |offset: usize, problem: &str| {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        format!("{name}, line {line}: {problem}")
    };
    if is_malformed {
        let offset = text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0);
        return Err(at(offset, "this is not UTF-8; save the file as UTF-8"));
    }
    let table = DeTable::parse(&text).map_err(|error| {
        let problem = format!(
            "{}; write lines like lr = 3e-4 or data = 'book.txt', with text quoted",
            error.message()
        );
        at(error.span().map_or(0, |span| span.start), &problem)
    })?;
    let (version, mut entries): (Vec<_>, Vec<_>) =
        table.get_ref().iter().partition(|(key, _)| key.get_ref() == "version");
    if let [(key, value)] = version[..]
        && text[value.span()] != *VERSION
    {
        let problem = format!("only version = {VERSION} is known; use a newer Rushlight");
        return Err(at(key.span().start, &problem));
    }
    entries.sort_by_key(|(key, _)| key.span().start);

    let (mut all, mut wanted) = (vec![TRAIN.to_owned()], Vec::new());
    for (key, value) in entries {
        let here = |problem: String| at(key.span().start, &problem);
        let long = key.get_ref().replace('_', "-");
        let flag = train.get_arguments().find(|flag| flag.get_long() == Some(&long));
        let flag = match flag {
            Some(flag) if long != CONFIG && long != "help" => flag,
            _ => return Err(here(unknown(train, &long, value.get_ref().is_table()))),
        };
        let arguments = arguments(flag, &long, value.get_ref()).map_err(here)?;
        all.extend(arguments.clone());
        // Parsing after each key finds the line of a bad value, a repeat or a conflict.
        if let Err(error) = train.clone().try_get_matches_from(&all) {
            let message = error.to_string();
            let summary = message.split("\n\n").next().unwrap_or_default();
            return Err(here(summary.trim_start_matches("error: ").to_owned()));
        }
        if !is_overridden(flag, train, given) {
            wanted.extend(arguments);
        }
    }
    Ok(wanted)
}

fn unknown(train: &Command, long: &str, is_table: bool) -> String {
    let error = train.clone().try_get_matches_from([TRAIN, &format!("--{long}")]).err();
    let error = error.filter(|error| error.kind() == ErrorKind::UnknownArgument && !is_table);
    let advice = match error.as_ref().and_then(|error| error.get(ContextKind::SuggestedArg)) {
        Some(similar) => format!("did you mean {}?", similar.to_string().trim_start_matches('-')),
        None => {
            "the keys are the flags of `rushlight train --help`, outside any [table]".to_owned()
        }
    };
    format!("unknown key {long}; {advice}")
}

/// The flag as it would be typed, which is nothing for a switch that is off or a list that is empty.
fn arguments(flag: &Arg, long: &str, value: &DeValue<'_>) -> Result<Vec<String>, String> {
    let typed = |text: &str| format!("--{long}={text}");
    let text = match (flag.get_action().takes_values(), value) {
        (false, DeValue::Boolean(true)) => return Ok(vec![format!("--{long}")]),
        (false, DeValue::Boolean(false)) => return Ok(Vec::new()),
        (false, _) => return Err(format!("{long} must be true or false")),
        (true, DeValue::String(text)) => text.to_string(),
        (true, DeValue::Float(number)) => number.as_str().to_owned(),
        (true, DeValue::Integer(number)) => i128::from_str_radix(number.as_str(), number.radix())
            .map_err(|error| format!("{long}: {error}"))?
            .to_string(),
        (true, DeValue::Array(items)) if matches!(flag.get_action(), ArgAction::Append) => {
            let each: Option<_> =
                items.iter().map(|item| item.get_ref().as_str().map(typed)).collect();
            return each.ok_or_else(|| format!("{long} must be a list of quoted strings"));
        }
        (true, _) => return Err(format!("{long} must be a number or a quoted string")),
    };
    Ok(vec![typed(&text)])
}

/// Whether the command line has this flag, or one that stands in its place as `--epochs` does for `--steps`.
fn is_overridden(flag: &Arg, train: &Command, given: &ArgMatches) -> bool {
    let excludes = |one, other| train.get_arg_conflicts_with(one).contains(&other);
    train.get_arguments().any(|other| {
        (other == flag || excludes(flag, other) || excludes(other, flag))
            && given.value_source(other.get_id().as_str()) == Some(ValueSource::CommandLine)
    })
}
