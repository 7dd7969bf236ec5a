//! A model's chat template, run with a bound on its work.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use chrono::{Local, NaiveDate};
use minijinja::{Environment, ErrorKind, Value};
use rushlight::Result;

use super::failure::{describe, refusal};
use super::guard::{self, FUEL};
use super::jinja::{self, LARGEST_TEMPLATE, TODAY};
use crate::catch_panic;
use crate::errors::{invalid, unsupported};
use crate::file_names::TEMPLATE_FILE;
use crate::small_file::SmallFile;

/// For a model that has no template of its own.
const DEFAULT: &str = "\
{% for message in messages %}
{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}\
{{ eos_token + '\\n' if message['role'] == 'assistant' else '\\n\\n' }}\
{% endfor %}
{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}
";

/// A rendering may be this many times as long as its chat, and a template's length more.
const MOST_GROWTH: usize = 16;
/// Names the day that templates take for today.
const DATE_VARIABLE: &str = "RUSHLIGHT_DATE";

/// One for each amount of [`FUEL`].
type Environments = [Arc<Environment<'static>>; FUEL.len()];

/// The text of a template, and of the one for chats with tools.
#[derive(Clone)]
pub(crate) struct Sources {
    pub default: String,
    pub for_tools: Option<String>,
}

pub(crate) struct ChatTemplate {
    path: PathBuf,
    /// A broken template is an error only for those who use it.
    sources: Result<Sources, String>,
    environments: OnceLock<Result<Environments, String>>,

    special_tokens: BTreeMap<&'static str, String>,
    pub(super) starts_with_bos: bool,
    is_default: bool,
    /// The day that it writes, if it writes one. It is read once, so that midnight does not fall
    /// between two renderings.
    pub date: Option<Result<NaiveDate, String>>,
    pub(super) is_learned: bool,
    /// The token that ends the answers of data that went through no template here.
    pub(super) end_of_data: Option<u32>,
}

impl ChatTemplate {
    /// Takes the templates from their files, or else from `setting`, which is one template or a list
    /// of named ones.
    pub fn new(
        model: &Path,
        [file, tool_file]: [Option<&SmallFile>; 2],
        setting: &serde_json::Value,
        special_tokens: BTreeMap<&'static str, String>,
        starts_with_bos: bool,
    ) -> Self {
        let named = |name: &str| {
            setting.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str()
        };
        let start = if starts_with_bos { "{{ bos_token }}" } else { "" };
        let fallback = format!("{start}{DEFAULT}");
        let is_default = file.is_none() && setting.is_null();
        let read = || {
            let text = |file| SmallFile::text(file).map_err(|_| "it is not UTF-8");
            let default = match file {
                Some(file) => text(file)?,
                None if is_default => &fallback,
                None => setting.as_str().or(named("default")).ok_or("none is named default")?,
            };
            let for_tools = match tool_file {
                Some(file) => Some(text(file)?),
                None if file.is_none() => named("tool_use"),
                None => None,
            };
            Ok(Sources { default: default.to_owned(), for_tools: for_tools.map(str::to_owned) })
        };
        let mut template = Self {
            path: file.map_or(model, |file| &file.path).to_owned(),
            sources: read().map_err(|problem: &str| problem.to_owned()),
            environments: OnceLock::new(),

            special_tokens,
            starts_with_bos,
            is_default,
            date: None,
            is_learned: false,
            end_of_data: None,
        };
        template.date = template.mentions("strftime_now").then(today);
        template
    }

    /// Becomes the template `sources`, which was read from `path`.
    pub fn replace(&mut self, path: &Path, sources: Sources) {
        (self.path, self.sources, self.is_default) = (path.to_owned(), Ok(sources), false);
        self.environments = OnceLock::new();
        self.date = self.mentions("strftime_now").then(today);
    }

    /// Unless the model has none.
    pub fn own_sources(&self) -> Option<Sources> {
        if self.is_default { None } else { self.sources.clone().ok() }
    }

    pub(super) fn is_default(&self) -> bool {
        self.is_default
    }

    /// Whether `text` stands anywhere in the template's source.
    pub(super) fn mentions(&self, text: &str) -> bool {
        self.sources.as_ref().is_ok_and(|Sources { default, for_tools }| {
            default.contains(text) || for_tools.as_ref().is_some_and(|it| it.contains(text))
        })
    }

    pub fn bos_token(&self) -> Option<&str> {
        self.special_tokens.get("bos_token").map(String::as_str)
    }

    pub(super) fn eos_token(&self) -> Option<&str> {
        self.special_tokens.get("eos_token").map(String::as_str)
    }

    /// The default template's file, for a model that has learned it.
    pub fn added_file(&self) -> Option<(&'static str, Vec<u8>)> {
        match &self.sources {
            Ok(sources) if self.is_default && self.is_learned => {
                Some((TEMPLATE_FILE, sources.default.clone().into_bytes()))
            }
            _ => None,
        }
    }

    /// The error's kind is `Invalid` if the template refuses these `variables`, and `Unsupported`
    /// if it is broken or does too much work.
    pub(super) fn render<'a>(
        &'a self,
        variables: impl Iterator<Item = (&'a str, Value)>,
        has_tools: bool,
    ) -> Result<String> {
        let unusable = |problem: &String| {
            unsupported(&self.path, format_args!("the chat template cannot be read: {problem}"))
        };
        let environments =
            self.environments.get_or_init(|| self.compile()).as_ref().map_err(unusable)?;
        let today = self.date.as_ref().map(Result::as_ref).transpose().map_err(unusable)?;
        let usual = [("documents", ().into()), (TODAY, today.map(NaiveDate::to_string).into())];
        let special = self.special_tokens.iter().map(|(role, text)| (*role, text.as_str().into()));
        let context = Value::from_pairs(special.chain(usual).chain(variables));
        let is_in_proportion = |text: &str| {
            text.len() <= LARGEST_TEMPLATE
                || text.len() <= LARGEST_TEMPLATE + MOST_GROWTH * context.to_string().len()
        };
        for (environment, fuel) in environments.iter().zip(FUEL) {
            let (environment, context) = (Arc::clone(environment), context.clone());
            let rendered = guard::run(fuel, move || {
                let template = match environment.get_template("tool_use") {
                    Ok(for_tools) if has_tools => Ok(for_tools),
                    _ => environment.get_template("default"),
                };
                let rendered =
                    catch_panic(|| template?.render(context)).unwrap_or_else(|it| Err(refusal(it)));
                rendered.map_err(|error| (error.kind(), describe(&error)))
            });
            match rendered {
                Some(Ok(text)) if is_in_proportion(&text) => return Ok(text),
                Some(Err((ErrorKind::OutOfFuel, _))) => {}
                Some(Err((_, problem))) => {
                    return Err(invalid(
                        &self.path,
                        format_args!("the chat template failed: {problem}"),
                    ));
                }
                _ => break,
            }
        }
        Err(unsupported(
            &self.path,
            "the chat template failed: it does too much work; it loops, or the chat is too long",
        ))
    }

    fn compile(&self) -> Result<Environments, String> {
        let Sources { default, for_tools } = self.sources.clone()?;
        let compiled = guard::run(FUEL[0], move || {
            catch_panic(|| jinja::compile(&default, for_tools.as_deref()))?
        });
        let environment = compiled.ok_or("there is no memory or time for it")??;
        Ok(FUEL.map(|fuel| {
            let mut environment = environment.clone();
            environment.set_fuel(Some(fuel as u64));
            Arc::new(environment)
        }))
    }
}

fn today() -> Result<NaiveDate, String> {
    match std::env::var(DATE_VARIABLE).ok().filter(|date| !date.is_empty()) {
        None => Ok(Local::now().date_naive()),
        Some(text) => text
            .parse()
            .map_err(|_| format!("{DATE_VARIABLE} is {text:?}, not a date such as 2026-01-31")),
    }
}
