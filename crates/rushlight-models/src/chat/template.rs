//! Runs a chat template as `transformers` does, with no access to files and a bound on its work.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use chrono::{Local, NaiveDate, NaiveDateTime};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, ErrorKind, State, Value};
use rushlight::Result;

use super::{Chat, Message, guard, json};
use crate::errors::invalid;
use crate::files::SmallFile;

pub(crate) const TEMPLATE_FILE: &str = "chat_template.jinja";
pub(crate) const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";

/// For a model that has no template of its own.
const DEFAULT: &str = "\
{% for message in messages %}
{{ '### ' + message['role'] | capitalize + ':\\n' + message['content'] }}\
{{ eos_token + '\\n' if message['role'] == 'assistant' else '\\n\\n' }}\
{% endfor %}
{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}
";

/// Each unit pays for one instruction, or for 64 bytes that the template makes.
const FUEL: u64 = 2_000_000;
const DEEPEST_RECURSION: usize = 100;
const LARGEST_TEMPLATE: usize = 1 << 20;
/// A rendering may be this many times as long as its chat, and a template's length more.
const MOST_GROWTH: usize = 16;
const TOO_MUCH_WORK: &str = "it does too much work; it loops, or the chat is too long";

/// Names the day that templates take for today, since the date is among a run's tokens.
const DATE_VARIABLE: &str = "RUSHLIGHT_DATE";

/// What [`Form::Marked`] puts around a `generation` block. Unicode keeps them out of texts.
pub(super) const MARKS: [char; 2] = ['\u{fdd0}', '\u{fdd1}'];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Whole,
    /// With the opening of the assistant's next turn.
    Prompt,
    Marked,
}

pub(crate) struct ChatTemplate {
    path: PathBuf,
    /// A broken template is an error only for those who use it.
    environment: Result<Arc<Environment<'static>>, String>,
    special_tokens: BTreeMap<&'static str, String>,
    default_source: Option<String>,
    /// The day that it writes, if it writes one.
    pub date: Option<NaiveDate>,
    /// Whether the templates for chats without tools and with them have `generation` blocks.
    generation_blocks: [bool; 2],
    turn_opening: OnceLock<Option<String>>,
    pub(super) is_learned: bool,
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
        let own = match file {
            Some(file) => Some(file.text().map_err(|_| "it is not UTF-8")),
            None if setting.is_null() => None,
            None => Some(setting.as_str().or(named("default")).ok_or("none is named default")),
        };
        let start = if starts_with_bos { "{{ bos_token }}" } else { "" };
        let default_source = own.is_none().then(|| format!("{start}{DEFAULT}"));
        let source = own.unwrap_or(Ok(default_source.as_deref().unwrap_or_default()));
        let tool_text = tool_file.map(|file| String::from_utf8_lossy(&file.bytes));
        let for_tools = tool_text.as_deref().map(|text| text.trim_start_matches('\u{feff}'));
        let (for_tools, now) = (for_tools.or(named("tool_use").filter(|_| file.is_none())), now());
        let sources = || source.into_iter().chain(for_tools);
        let is_dated = sources().any(|it| it.contains("strftime_now"));
        let date = now.as_ref().ok().filter(|_| is_dated).map(NaiveDateTime::date);
        let environment =
            source.map_err(str::to_owned).and_then(|source| compile(source, for_tools, now));
        Self {
            path: file.map_or(model, |file| &file.path).to_owned(),
            generation_blocks: [source.ok(), for_tools.or(source.ok())]
                .map(|source| source.is_some_and(|source| with_block_filters(source) != source)),
            environment: environment.map(Arc::new),
            special_tokens,
            default_source,
            date,
            turn_opening: OnceLock::new(),
            is_learned: false,
        }
    }

    pub(super) fn has_generation_blocks(&self, chat: &Chat) -> bool {
        self.generation_blocks[usize::from(chat.tools.is_some())]
    }

    /// What the template adds to make the assistant speak.
    pub(super) fn turn_opening(&self) -> Option<&str> {
        let find = || {
            let probe = Chat::new(vec![Message::new("user", "a")]);
            let whole = self.render(&probe, Form::Whole).ok()?;
            let prompt = self.render(&probe, Form::Prompt).ok()?;
            prompt.strip_prefix(&whole).filter(|added| !added.trim().is_empty()).map(str::to_owned)
        };
        self.turn_opening.get_or_init(find).as_deref()
    }

    pub(super) fn is_default(&self) -> bool {
        self.default_source.is_some()
    }

    pub(super) fn warn_if_date_will_change(&self) {
        if let (Some(date), None) = (self.date, fixed_date()) {
            log::warn!(
                "the chat template writes today's date, {date}; to resume a run on a later day, set {DATE_VARIABLE} to the day that it began"
            );
        }
    }

    pub(super) fn eos_token(&self) -> Option<&str> {
        self.special_tokens.get("eos_token").map(String::as_str)
    }

    /// The default template's file, for a model that has learned it.
    pub fn added_file(&self) -> Option<(&'static str, Vec<u8>)> {
        let source = self.default_source.clone().filter(|_| self.is_learned)?;
        Some((TEMPLATE_FILE, source.into_bytes()))
    }

    pub(super) fn render(&self, chat: &Chat, form: Form) -> Result<String> {
        let environment = self.environment.as_ref().map_err(|problem| {
            invalid(&self.path, format_args!("the chat template cannot be read: {problem}"))
        })?;
        let messages: Vec<_> = chat.messages.iter().map(|message| message.0.clone()).collect();
        let variables = [
            ("messages", Value::from(messages)),
            ("tools", chat.tools.clone().unwrap_or(().into())),
            ("documents", ().into()),
            ("add_generation_prompt", (form == Form::Prompt).into()),
            ("marks_generation", (form == Form::Marked).into()),
        ];
        let special = self.special_tokens.iter().map(|(role, text)| (*role, text.as_str().into()));
        let context = Value::from_pairs(special.chain(variables));
        let (environment, has_tools, given) =
            (Arc::clone(environment), chat.tools.is_some(), context.clone());
        let rendered = guard::run(move || {
            let for_tools = environment.get_template("tool_use").ok().filter(|_| has_tools);
            let template = for_tools.map_or_else(|| environment.get_template("default"), Ok);
            template.and_then(|template| template.render(given))
        });
        let is_in_proportion = |text: &str| {
            text.len() <= LARGEST_TEMPLATE
                || text.len() <= LARGEST_TEMPLATE + MOST_GROWTH * context.to_string().len()
        };
        let problem = match rendered {
            Some(Ok(text)) if is_in_proportion(&text) => return Ok(text),
            Some(Err(error)) if error.kind() != ErrorKind::OutOfFuel => describe(&error),
            _ => TOO_MUCH_WORK.into(),
        };
        Err(invalid(&self.path, format_args!("the chat template failed: {problem}")))
    }
}

fn compile(
    default: &str,
    for_tools: Option<&str>,
    now: Result<NaiveDateTime, String>,
) -> Result<Environment<'static>, String> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the usual ones"));
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(FUEL));
    environment.set_recursion_limit(DEEPEST_RECURSION);
    environment.set_unknown_method_callback(python_method);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_filter("tojson", json::to_json);
    environment.add_filter("generation", mark_generation);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(refusal(message)));
    environment.add_function("strftime_now", move |format: &str| {
        format_time(now.clone().map_err(refusal)?, format)
    });
    for (name, source) in [("default", Some(default)), ("tool_use", for_tools)] {
        let Some(source) = source else { continue };
        if source.trim().is_empty() {
            return Err("it is empty; delete it to use a plain default".into());
        }
        if source.len() > LARGEST_TEMPLATE {
            return Err(format!("it is longer than {LARGEST_TEMPLATE} bytes"));
        }
        // Jinja reads every kind of line break as a line feed.
        let source = with_block_filters(source).replace("\r\n", "\n").replace('\r', "\n");
        environment.add_template_owned(name, source).map_err(|error| describe(&error))?;
    }
    Ok(environment)
}

fn python_method(
    state: &mut State,
    value: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, minijinja::Error> {
    // A field's width could ask for any amount of memory, so `format` pays before it runs.
    if let ("format", Some(text)) = (method, value.as_str()) {
        let longest =
            arguments.iter().filter_map(|it| it.as_str().map(str::len)).max().unwrap_or(0);
        for field in text.split('{').skip(1).filter_map(|rest| rest.split('}').next()) {
            let numbers = field.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse::<u64>);
            state.consume_fuel(numbers.max().unwrap_or(0).max(longest as u64) / 64)?;
        }
    }
    minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
}

/// Turns `generation` blocks, which only `transformers` knows, into filter blocks.
fn with_block_filters(source: &str) -> String {
    let is_trimming = |c: char| c.is_whitespace() || c == '-' || c == '+';
    let pieces = source.split_inclusive("{%").enumerate().map(|(position, piece)| {
        match piece.split_once("%}").map(|(tag, _)| tag.trim_matches(is_trimming)) {
            Some(tag @ "generation") if position > 0 => piece.replacen(tag, "filter generation", 1),
            Some(tag @ "endgeneration") if position > 0 => piece.replacen(tag, "endfilter", 1),
            _ => piece.to_owned(),
        }
    });
    pieces.collect()
}

fn mark_generation(state: &State, text: String) -> String {
    let is_marking = state.lookup("marks_generation").is_some_and(|flag| flag.is_true());
    if is_marking { format!("{}{text}{}", MARKS[0], MARKS[1]) } else { text }
}

fn fixed_date() -> Option<String> {
    std::env::var(DATE_VARIABLE).ok().filter(|date| !date.is_empty())
}

/// Read once for a template, so that midnight does not fall between two renderings of a chat.
fn now() -> Result<NaiveDateTime, String> {
    let Some(text) = fixed_date() else { return Ok(Local::now().naive_local()) };
    let wrong = |_| format!("{DATE_VARIABLE} is {text:?}, not a date such as 2026-01-31");
    text.parse::<NaiveDate>().map(NaiveDateTime::from).map_err(wrong)
}

fn format_time(time: NaiveDateTime, format: &str) -> Result<String, minijinja::Error> {
    let mut text = String::new();
    write!(text, "{}", time.format(format))
        .map_err(|_| refusal(format!("strftime_now does not know the format {format:?}")))?;
    Ok(text)
}

pub(super) fn refusal(message: impl Into<String>) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.into())
}

fn describe(error: &minijinja::Error) -> String {
    let cause = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
    error.line().map_or(cause.clone(), |line| format!("{cause} (line {line} of the template)"))
}
