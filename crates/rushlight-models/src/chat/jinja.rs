//! Sets up the template engine as `transformers` sets up Jinja, with no access to files.

use std::fmt::Write;

use chrono::{NaiveDate, NaiveDateTime};
use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, State, Value};

use super::failure::{describe, refusal};
use super::json;

pub(super) const LARGEST_TEMPLATE: usize = 1 << 20;
/// The variable from which `strftime_now` takes the day.
pub(super) const TODAY: &str = "rushlight_today";
/// With this variable on, a `generation` block is put between [`MARKS`], which Unicode keeps out of texts.
pub(super) const MARKS_GENERATION: &str = "marks_generation";
pub(super) const MARKS: [char; 2] = ['\u{fdd0}', '\u{fdd1}'];
const DEEPEST_RECURSION: usize = 100;
/// The parser goes one call deeper for each operator of a chain, and for each `elif`.
const MOST_TOKENS_IN_A_TAG: usize = 2000;
const MOST_ELIFS: usize = 1000;

/// An environment with the templates `default` and, if there is one, `tool_use`.
pub(super) fn compile(
    default: &str,
    for_tools: Option<&str>,
) -> Result<Environment<'static>, String> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the usual ones"));
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_recursion_limit(DEEPEST_RECURSION);
    environment.set_unknown_method_callback(python_method);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_filter("tojson", json::to_json);
    environment.add_filter("generation", mark_generation);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(refusal(message)));
    environment.add_function("strftime_now", format_today);
    for (name, source) in [("default", Some(default)), ("tool_use", for_tools)] {
        let Some(source) = source else { continue };
        check_size(source)?;
        // Jinja reads every kind of line break as a line feed.
        let source = with_block_filters(source).replace("\r\n", "\n").replace('\r', "\n");
        environment.add_template_owned(name, source).map_err(|error| describe(&error))?;
    }
    Ok(environment)
}

fn check_size(source: &str) -> Result<(), String> {
    if source.trim().is_empty() {
        return Err("it is empty; delete it to use a plain default".into());
    }
    if source.len() > LARGEST_TEMPLATE {
        return Err(format!("it is longer than {LARGEST_TEMPLATE} bytes"));
    }
    let (mut in_tag, mut elifs) = (0, 0);
    for (token, _) in tokenize(source, false, SyntaxConfig::default()).map_while(Result::ok) {
        in_tag =
            if matches!(token, Token::BlockStart | Token::VariableStart) { 0 } else { in_tag + 1 };
        elifs += usize::from(matches!(token, Token::Ident("elif")));
        if in_tag > MOST_TOKENS_IN_A_TAG {
            return Err(format!(
                "one of its tags has more than {MOST_TOKENS_IN_A_TAG} words and signs"
            ));
        }
        if elifs > MOST_ELIFS {
            return Err(format!("it has elif more than {MOST_ELIFS} times"));
        }
    }
    Ok(())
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
    let is_marking = state.lookup(MARKS_GENERATION).is_some_and(|flag| flag.is_true());
    if is_marking { format!("{}{text}{}", MARKS[0], MARKS[1]) } else { text }
}

fn format_today(state: &State, format: &str) -> Result<String, minijinja::Error> {
    let today = state.lookup(TODAY).and_then(|day| day.as_str()?.parse::<NaiveDate>().ok());
    let midnight = NaiveDateTime::from(today.ok_or_else(|| refusal("the date is not known"))?);
    let mut text = String::new();
    write!(text, "{}", midnight.format(format))
        .map_err(|_| refusal(format!("strftime_now does not know the format {format:?}")))?;
    Ok(text)
}
