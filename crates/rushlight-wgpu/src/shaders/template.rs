//! The preprocessor of the `.wgsl` files.
//!
//! - `$NAME` is replaced by its value.
//! - `#if $FLAG` or `#if word in list`, `#else` and `#end` choose lines.
//! - `#each NAME in list` and `#end` repeat lines for each word of a list, or for each number below
//!   a count. Loops over registers are unrolled this way, since not every driver does it.

use std::fmt::Display;

/// The values of a template's names.
#[derive(Default)]
pub(super) struct Template(Vec<(&'static str, String)>);

impl Template {
    pub fn set(mut self, name: &'static str, value: impl Display) -> Template {
        self.0.push((name, value.to_string()));
        self
    }

    pub fn list(self, name: &'static str, words: impl IntoIterator<Item: Display>) -> Template {
        self.set(name, words.into_iter().map(|word| format!("{word} ")).collect::<String>())
    }

    pub fn expand(&mut self, source: &'static str) -> String {
        let is_code = |line: &&str| !line.trim_start().starts_with("//");
        let mut text = String::with_capacity(source.len());
        self.write(&source.lines().filter(is_code).collect::<Vec<_>>(), &mut text);
        text
    }

    fn write(&mut self, mut lines: &[&'static str], text: &mut String) {
        while let [line, rest @ ..] = lines {
            lines = rest;
            if !line.starts_with('#') {
                self.substitute(line, text);
                text.push('\n');
                continue;
            }
            let [first, second, after] = branches(rest);
            lines = after;
            if let Some(condition) = line.strip_prefix("#if ") {
                let condition = self.substituted(condition);
                let holds = match condition.split_once(" in ") {
                    Some((word, list)) => list.split_whitespace().any(|listed| listed == word),
                    None => condition.parse().expect("a condition is true or false"),
                };
                self.write(if holds { first } else { second }, text);
                continue;
            }
            let each = line.strip_prefix("#each ").and_then(|each| each.split_once(" in "));
            let (name, list) = each.expect("a directive is #if or #each");
            let list = self.substituted(list);
            let words: Vec<String> = match list.parse::<usize>() {
                Ok(count) => (0..count).map(|number| number.to_string()).collect(),
                Err(_) => list.split_whitespace().map(String::from).collect(),
            };
            for word in words {
                self.0.push((name, word));
                self.write(first, text);
                self.0.pop();
            }
        }
    }

    fn substituted(&self, line: &str) -> String {
        let mut text = String::new();
        self.substitute(line, &mut text);
        text
    }

    fn substitute(&self, mut line: &str, text: &mut String) {
        while let Some((before, rest)) = line.split_once('$') {
            let length = rest.bytes().take_while(|&c| c.is_ascii_uppercase() || c == b'_').count();
            let name = rest[..length].trim_end_matches('_');
            let known = self.0.iter().rfind(|(known, _)| *known == name);
            text.push_str(before);
            text.push_str(&known.unwrap_or_else(|| panic!("${name} has no value")).1);
            line = &rest[name.len()..];
        }
        text.push_str(line);
    }
}

/// The lines up to a directive's `#else`, from there to its `#end`, and after that.
fn branches<'a>(lines: &'a [&'static str]) -> [&'a [&'static str]; 3] {
    let (mut depth, mut otherwise) = (0, None);
    for (at, line) in lines.iter().enumerate().filter(|(_, line)| line.starts_with('#')) {
        match (*line, depth) {
            ("#end", 0) => {
                let second = otherwise.map_or(at, |otherwise| otherwise + 1);
                return [&lines[..otherwise.unwrap_or(at)], &lines[second..at], &lines[at + 1..]];
            }
            ("#end", _) => depth -= 1,
            ("#else", 0) => otherwise = Some(at),
            ("#else", _) => {}
            _ => depth += 1,
        }
    }
    panic!("a directive has no #end");
}
