//! A table as a spreadsheet writes it keeps every row and its label, or is refused.

#![no_main]

use rushlight_fuzz::{preview, settings};

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<(&str, bool)>)| {
    let (choice, rows) = input;
    let (name, separator) =
        [("a.csv", ','), ("a.csv", ';'), ("a.tsv", '\t')][usize::from(choice % 3)];
    let end = ["\n", "\r\n"][usize::from(choice / 3 % 2)];
    let label = |is_yes| if is_yes { "yes" } else { "no" };
    let mut table = format!("text{separator}label{end}");
    for &(text, is_yes) in &rows {
        if text.contains([separator, '"', '\r', '\n']) {
            table += &format!("\"{}\"", text.replace('"', "\"\""));
        } else {
            table += text;
        }
        table += &format!("{separator}{}{end}", label(is_yes));
    }
    // Where each of its lines looks like a row, a TSV file's quote is taken for text, with a warning.
    let is_ambiguous = |text: &str| separator == '\t' && text.contains('\t') && text.contains('\n');
    if let Ok(preview) = preview("bert", &settings(name, table.as_bytes()))
        && !rows.iter().any(|(text, _)| is_ambiguous(text))
    {
        let found = preview.examples.iter().map(|example| example.label.as_deref());
        assert!(found.eq(rows.iter().map(|&(_, is_yes)| Some(label(is_yes)))), "{table:?}");
    }
});
