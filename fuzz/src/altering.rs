//! Takes the fuzzer's bytes for changes to valid JSON, since random text seldom gets past the parser.

use serde_json::{Value, json};

pub type Input<'a> = libfuzzer_sys::arbitrary::Unstructured<'a>;

const MOST_CHANGES: usize = 5;
const SIZES: [u64; 12] =
    [0, 1, 2, 3, 64, 4096, 1 << 16, 1 << 24, (1 << 32) - 1, 1 << 32, 1 << 62, u64::MAX];
const FLOATS: [f64; 8] = [-1.0, 0.0, 0.5, 1.0, 1e-300, 1e30, 1e308, -1e308];

fn below(count: usize, input: &mut Input<'_>) -> usize {
    input.choose_index(count).unwrap_or(0)
}

pub fn pick<'a, T>(choices: &'a [T], input: &mut Input<'_>) -> &'a T {
    &choices[below(choices.len(), input)]
}

/// Replaces, adds or removes a few values at any depth. `spare` has entries that the file could have.
pub fn alter(file: &mut Value, spare: &Value, input: &mut Input<'_>) {
    for _ in 0..MOST_CHANGES {
        if input.is_empty() {
            return;
        }
        match below(8, input) {
            0 => {
                let copy = file.pointer(&place(file, input)).unwrap().clone();
                *part(file, input) = copy;
            }
            1 => *part(file, input) = spare.pointer(&place(spare, input)).unwrap().clone(),
            2 => add(file, spare, input),
            3 => add(part(file, input), spare, input),
            4 => remove(part(file, input), input),
            5 => *part(file, input) = any(input),
            _ => vary(part(file, input), spare, input),
        }
    }
}

/// A pointer that is found step by step, so that a long list is no likelier than its neighbour.
fn place(value: &Value, input: &mut Input<'_>) -> String {
    let (name, child) = match value {
        Value::Array(items) if !items.is_empty() => {
            let at = below(items.len(), input);
            (at.to_string(), &items[at])
        }
        Value::Object(entries) if !entries.is_empty() => {
            let (key, child) = entries.iter().nth(below(entries.len(), input)).unwrap();
            (key.replace('~', "~0").replace('/', "~1"), child)
        }
        _ => return String::new(),
    };
    let goes_on = (child.is_array() || child.is_object()) && below(4, input) < 3;
    format!("/{name}{}", if goes_on { place(child, input) } else { String::new() })
}

fn part<'a>(value: &'a mut Value, input: &mut Input<'_>) -> &'a mut Value {
    value.pointer_mut(&place(value, input)).unwrap()
}

fn add(value: &mut Value, spare: &Value, input: &mut Input<'_>) {
    match (value, spare.as_object()) {
        (Value::Object(entries), Some(spare)) if !spare.is_empty() => {
            let (key, entry) = spare.iter().nth(below(spare.len(), input)).unwrap();
            let mut entry = entry.clone();
            if below(2, input) == 1 {
                vary(part(&mut entry, input), &Value::Null, input);
            }
            entries.insert(key.clone(), entry);
        }
        (Value::Array(items), _) if !items.is_empty() => items.push(pick(items, input).clone()),
        (other, _) => *other = json!([other.take()]),
    }
}

fn remove(value: &mut Value, input: &mut Input<'_>) {
    match value {
        Value::Array(items) if !items.is_empty() => drop(items.remove(below(items.len(), input))),
        Value::Object(entries) if !entries.is_empty() => {
            let key = entries.keys().nth(below(entries.len(), input)).unwrap().clone();
            entries.shift_remove(&key);
        }
        other => *other = Value::Null,
    }
}

/// Keeps the type, which the reader checks first.
fn vary(value: &mut Value, spare: &Value, input: &mut Input<'_>) {
    match value {
        Value::Bool(is_on) => *is_on = !*is_on,
        Value::Number(number) if number.is_f64() => *value = json!(pick(&FLOATS, input)),
        Value::Number(_) if below(2, input) == 0 => *value = json!(pick(&SIZES, input)),
        Value::Number(_) => *value = json!(below(40, input)),
        Value::String(own) => match spare.pointer(&place(spare, input)) {
            Some(Value::String(other)) if below(2, input) == 0 => own.clone_from(other),
            _ => {
                let at = own.floor_char_boundary(below(own.len() + 1, input));
                let end = if below(4, input) == 0 { own.len() } else { at };
                own.replace_range(at..end, &text(input));
            }
        },
        _ => *value = any(input),
    }
}

fn any(input: &mut Input<'_>) -> Value {
    match below(4, input) {
        0 => json!(pick(&SIZES, input)),
        1 => json!(pick(&FLOATS, input)),
        2 => pick(&[json!(null), json!(true), json!(-1), json!(""), json!([]), json!({})], input)
            .clone(),
        _ => {
            let text = text(input);
            text.parse().unwrap_or(Value::String(text))
        }
    }
}

fn text(input: &mut Input<'_>) -> String {
    let length = below(24, input).min(input.len());
    String::from_utf8_lossy(input.bytes(length).unwrap()).into_owned()
}
