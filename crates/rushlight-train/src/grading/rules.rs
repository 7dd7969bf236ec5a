//! The built-in graders.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

use crate::Grader;

/// A minus right after a digit or a letter is a hyphen, as in `3-5`. Commas part thousands.
static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?x)
        (?:(?-u:\B)[-−][$€£]?)?
        (?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?-u:\b)|[0-9]+)(?:\.[0-9]+)? | (?-u:\B)\.[0-9]+)
        (?:[eE][-+]?[0-9]{1,3}(?-u:\b) | /[1-9][0-9]*)?";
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

/// Its sign, its digits without zeros around them, and their power of ten. A float would round long ones.
fn last_number(text: &str) -> Option<(bool, String, i64)> {
    // As LaTeX writes them.
    let text = text.replace("{,}", ",").replace("\\$", "$");
    let number = NUMBER.find_iter(&text).last()?.as_str();
    let mut size = number.trim_start_matches(['-', '−', '$', '€', '£']).replace(',', "");
    if let Some((above, below)) = size.split_once('/') {
        size = (above.parse::<f64>().ok()? / below.parse::<f64>().ok()?).to_string();
    }
    let (digits, power) = size.split_once(['e', 'E']).unwrap_or((&size, "0"));
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let all = [whole, fraction].concat();
    let kept = all.trim_end_matches('0');
    let power = power.parse::<i64>().ok()? + whole.len() as i64 - kept.len() as i64;
    Some(match kept.trim_start_matches('0') {
        "" => (false, String::new(), 0),
        digits => (number.starts_with(['-', '−']), digits.into(), power),
    })
}

/// That of the whole text, or else of its first code block.
fn json(text: &str) -> Option<Value> {
    text.parse().ok().or_else(|| {
        let block = text.split("```").nth(1)?;
        block.parse().or_else(|_| block.trim_start_matches(char::is_alphabetic).parse()).ok()
    })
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
            (Number, "1/4", &["0.25", "2/8"], &["3/4", "4"]),
            (Number, "1e-7", &["0.0000001"], &["7", "1"]),
            (Number, "-10000", &[r"-\$10{,}000", "-1E4"], &["-1000"]),
            (Json, "[1]", &["Here:\n```JSON\n[1]\n```"], &["Here: [1]"]),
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
