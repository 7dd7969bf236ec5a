//! Completes a shader with the shared functions that it calls, and drops those that it does not.

use std::collections::HashMap;

const LIBRARY: [&str; 3] = [
    include_str!("wgsl/numbers.wgsl"),
    include_str!("wgsl/integers.wgsl"),
    include_str!("wgsl/floats.wgsl"),
];

/// Comes before a user's code, which ends the shader and is taken as it is.
pub(crate) const USERS_CODE: &str = "// The user's code:\n";

/// A function must start a line with `fn`, and end on that line or on one that is just `}`.
pub(crate) fn link(source: &str) -> String {
    let (source, users) = source.split_once(USERS_CODE).unwrap_or((source, ""));
    let mut functions: HashMap<&str, Vec<&str>> = HashMap::new();
    // It goes first, so that a compiler's message has its line numbers.
    let mut kept: Vec<&str> = users.lines().collect();
    let mut lines = LIBRARY.into_iter().chain([source]).flat_map(str::lines);
    while let Some(line) = lines.next() {
        let name = line.strip_prefix("fn ").and_then(|rest| rest.split('(').next());
        if let Some(name) = name.filter(|&name| name != "main") {
            let mut body = vec![line];
            if !line.ends_with('}') {
                body.extend(lines.by_ref().take_while(|&line| line != "}").chain(["}"]));
            }
            functions.insert(name, body);
        } else if line.starts_with("enable ") || line.starts_with("diagnostic(") {
            // Directives must come before every declaration.
            kept.insert(0, line);
        } else if !line.is_empty() && !line.starts_with("//") {
            kept.push(line);
        }
    }
    let mut scanned = 0;
    while let Some(&line) = kept.get(scanned) {
        for (opening, _) in line.match_indices('(') {
            let is_in_name = |c: &u8| c.is_ascii_alphanumeric() || *c == b'_';
            let length = line[..opening].bytes().rev().take_while(is_in_name).count();
            kept.extend(functions.remove(&line[opening - length..opening]).unwrap_or_default());
        }
        scanned += 1;
    }
    kept.join("\n")
}
