//! Pages that need no other file and run no script. All text that comes from a user passes through [`escaped`].

use serde_json::Value;

/// A page up to its first heading.
pub(super) fn opening(title: &str) -> String {
    let (title, style) = (escaped(title), include_str!("style.css"));
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
{style}</style>
<h1>{title}</h1>
"#
    )
}

pub(super) fn warning(text: &str) -> String {
    format!("<p class=\"warning\">{}</p>\n", escaped(text))
}

/// A heading and what is under it, or nothing if that is empty.
pub(super) fn section(heading: &str, body: &str) -> String {
    if body.is_empty() { String::new() } else { format!("<h2>{}</h2>\n{body}\n", escaped(heading)) }
}

/// The first cell of each row names it. Without rows there is no table.
pub(super) fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut body = String::new();
    for row in rows {
        body += &format!("<tr><th>{}</th>", escaped(&row[0]));
        body.extend(row[1..].iter().map(|cell| format!("<td>{}</td>", escaped(cell))));
        body += "</tr>\n";
    }
    let cells = String::from_iter(header.iter().map(|name| format!("<th>{}</th>", escaped(name))));
    let head = if header.is_empty() { cells } else { format!("<thead><tr>{cells}</tr></thead>\n") };
    if body.is_empty() {
        body
    } else {
        format!("<div class=\"table\"><table>\n{head}{body}</table></div>\n")
    }
}

/// A [`table`] whose cells keep their lines, in columns of one width.
pub(super) fn table_of_texts(
    header: &[&str],
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let table = table(header, rows);
    if table.is_empty() { table } else { format!("<div class=\"texts\">{table}</div>\n") }
}

/// A setting's value as it would be typed.
pub(super) fn typed(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(typed)).join(","),
        other => other.to_string(),
    }
}

/// For the content of an element. No user's text stands in an attribute.
pub(super) fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
