//! Reads the lists and dictionaries that pandas writes into a cell, which are Python's and not JSON.

use serde_json::{Map, Value};

use super::limits;

/// The value that `text` is the `repr` of. NumPy's arrays, which may lack commas, are lists.
pub(super) fn literal(text: &str) -> Option<Value> {
    let mut parser = Parser { rest: text };
    let value = parser.value(0)?;
    parser.rest.trim().is_empty().then_some(value)
}

struct Parser<'a> {
    rest: &'a str,
}

impl Parser<'_> {
    /// Goes past `word` if it comes next.
    fn takes(&mut self, word: &str) -> bool {
        self.rest = self.rest.trim_start();
        let Some(rest) = self.rest.strip_prefix(word) else { return false };
        self.rest = rest;
        true
    }

    fn value(&mut self, depth: usize) -> Option<Value> {
        if depth > limits::NESTING {
            None
        } else if self.takes("[") {
            self.items("]", depth)
        } else if self.takes("(") {
            self.items(")", depth)
        } else if self.takes("{") {
            self.entries(depth)
        } else if self.takes("array(") {
            let items = self.value(depth + 1)?;
            // Its type is of no use.
            self.rest = self.rest.split_once(')')?.1;
            Some(items)
        } else if self.takes("'") {
            self.text('\'').map(Value::from)
        } else if self.takes("\"") {
            self.text('"').map(Value::from)
        } else {
            self.word()
        }
    }

    fn items(&mut self, end: &str, depth: usize) -> Option<Value> {
        let mut items = Vec::new();
        while !self.takes(end) {
            items.push(self.value(depth + 1)?);
            self.takes(",");
        }
        Some(items.into())
    }

    fn entries(&mut self, depth: usize) -> Option<Value> {
        let mut entries = Map::new();
        while !self.takes("}") {
            let key = self.value(depth + 1)?;
            if !self.takes(":") {
                return None;
            }
            let key = key.as_str().map_or_else(|| key.to_string(), str::to_owned);
            entries.insert(key, self.value(depth + 1)?);
            self.takes(",");
        }
        Some(entries.into())
    }

    fn word(&mut self) -> Option<Value> {
        let is_in_word = |c: char| c.is_ascii_alphanumeric() || "+-.".contains(c);
        let (word, rest) = self.rest.split_at(self.rest.find(|c| !is_in_word(c))?);
        self.rest = rest;
        match word {
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            "None" | "nan" => Some(Value::Null),
            number => number.parse().ok().or_else(|| Some(number.parse::<f64>().ok()?.into())),
        }
    }

    fn text(&mut self, quote: char) -> Option<String> {
        let mut text = String::new();
        loop {
            let (plain, rest) = self.rest.split_at(self.rest.find([quote, '\\'])?);
            text += plain;
            self.rest = &rest[1..];
            if rest.starts_with(quote) {
                return Some(text);
            }
            text.push(self.escape()?);
        }
    }

    fn escape(&mut self) -> Option<char> {
        let (letter, rest) = self.rest.split_at_checked(1)?;
        self.rest = rest;
        let digits = match letter {
            "n" => return Some('\n'),
            "r" => return Some('\r'),
            "t" => return Some('\t'),
            "\\" | "'" | "\"" => return letter.chars().next(),
            "x" => 2,
            "u" => 4,
            "U" => 8,
            _ => return None,
        };
        let (code, rest) = self.rest.split_at_checked(digits)?;
        self.rest = rest;
        char::from_u32(u32::from_str_radix(code, 16).ok()?)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn lists_and_numpys_arrays_are_read_as_python_wrote_them() {
        let list = r#"[{'a': "it's\n\xa0\u200b\\", 'b': (1, -2.5e-07, True, None)}, {}]"#;
        let expected = json!([{"a": "it's\n\u{a0}\u{200b}\\", "b": [1, -2.5e-7, true, null]}, {}]);
        assert_eq!(literal(list), Some(expected));
        let array = "[{'a': array([{'b': nan}],\n      dtype=object)}\n {'a': array([1., 2.])}]";
        assert_eq!(literal(array), Some(json!([{"a": [{"b": null}]}, {"a": [1.0, 2.0]}])));
        for broken in ["[{'a': 1}", "[1 ... 9]", "['a]", "{'a'}", "[] x", &"[".repeat(9999)] {
            assert_eq!(literal(broken), None, "{broken}");
        }
    }
}
