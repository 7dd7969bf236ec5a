//! The built-in graders.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use crate::Grader;

/// A minus right after a digit or a letter is a hyphen, as in `3-5`. Commas part thousands.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?:(?-u:\B)[-−][$€£]?)?(?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?-u:\b)|[0-9]+)(?:\.[0-9]+)?|(?-u:\B)\.[0-9]+)";
    Regex::new(pattern).expect("a valid pattern")
});

impl Grader {
    pub(super) fn accepts(self, given: &str, due: &str) -> bool {
        match self {
            Self::Exact => given.trim() == due.trim(),
            Self::Contains => given.contains(due.trim()),
            Self::Number => last_number(due).is_some_and(|due| last_number(given) == Some(due)),
            Self::Json => {
                json(due).zip(json(given)).is_some_and(|(due, given)| is_same(&due, &given))
            }
        }
    }
}

/// Whether it is negative, and its digits before and after the point. A float would round long ones.
fn last_number(text: &str) -> Option<(bool, String, String)> {
    let number = NUMBER.find_iter(text).last()?.as_str();
    let digits = number.replace(|c: char| !c.is_ascii_digit() && c != '.', "");
    let (whole, fraction) = digits.split_once('.').unwrap_or((&digits, ""));
    let (whole, fraction) = (whole.trim_start_matches('0'), fraction.trim_end_matches('0'));
    let is_zero = whole.is_empty() && fraction.is_empty();
    Some((number.starts_with(['-', '−']) && !is_zero, whole.into(), fraction.into()))
}

fn json(text: &str) -> Option<Value> {
    let text = text.trim();
    let block = text.strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
    block.map_or(text, |block| block.strip_prefix("json").unwrap_or(block)).parse().ok()
}

/// Unlike `==`, it takes 1.0 for 1.
fn is_same(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => {
            a.as_f64() == b.as_f64()
        }
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| is_same(a, b)))
        }
        _ => one == other,
    }
}

#[cfg(test)]
mod tests {
    use crate::Grader::{Contains, Exact, Json, Number};

    #[test]
    fn each_rule_takes_what_it_should_and_no_more() {
        for (rule, due, right, wrong) in [
            (Exact, "card ", &[" card\n"][..], &["Card", "card."][..]),
            (Contains, "card\n", &["a card."], &["car d"]),
            (
                Number,
                "9 + 9 = 18\n#### 1,800",
                &["$1800.00.", "3-1800", "01800"],
                &["1800 or 2", "-1800", "1.800", "none"],
            ),
            (Number, "-0.5", &["x = −.50", "-$0.5"], &["0.5", "1-0.5", "-5"]),
            (Number, "3", &["1,2,3", "is 3.", "No.3"], &["1,003", "0.3"]),
            (Number, "2345", &["1,2345"], &["12,345"]),
            (Number, "9007199254740993", &["9007199254740993.0"], &["9007199254740992"]),
            (
                Json,
                r#"{"a": [1], "b": 2}"#,
                &["```json\n{\"b\":2.0,\"a\":[1]}\n```"],
                &[r#"{"a": [1]}"#, r#"{"a": ["1"], "b": 2}"#, "{"],
            ),
        ] {
            right.iter().for_each(|given| assert!(rule.accepts(given, due), "{given} for {due}"));
            wrong.iter().for_each(|given| assert!(!rule.accepts(given, due), "{given} for {due}"));
        }
    }
}
