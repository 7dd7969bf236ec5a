mod folders;
mod formats;
mod sizes;

use std::fs;
use std::io::{Cursor, Write};
use std::ops::ControlFlow;
use std::sync::Arc;

use parquet::basic::Compression;
use parquet::data_type::{ByteArrayType, Int64Type};
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use rushlight::Result;
use rushlight_models::testing::save_tiny_gpt2;
use rushlight_models::{ModelFiles, Tokenizer};
use serde_json::{Value, json};
use tempfile::TempDir;
use zip::write::{SimpleFileOptions, ZipWriter};

use super::columns::Layout;
use super::table::Wanted;
use super::*;

type Files<'a> = &'a [(&'a str, &'a [u8])];

fn folder(files: Files<'_>) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    folder
}

/// What the tokenizer would be given: texts, pairs of text and label, or lists of messages.
fn read_with(files: Files<'_>, columns: &Columns, purpose: Purpose) -> Result<Value> {
    let folder = folder(files);
    let path = folder.path().join(if let [(name, _)] = files { name } else { "" });
    let reading = Reading { columns: columns.clone(), ..Reading::default() };
    let source = Source::open(&Listing::of(&path, true)?, &reading, purpose)?;
    let mut all = Vec::new();
    for source::Part { file, layout, .. } in &source.parts {
        let Some(layout) = layout else {
            all.push(std::io::read_to_string(file.text()?).unwrap().into());
            continue;
        };
        table::read(
            file,
            Wanted { likely: &source.likely, needed: &layout.columns(), spare: &[] },
            &mut |row| {
                let read = || match layout {
                    Layout::Text { text } => Ok(record::text(&row, text)?.into()),
                    Layout::Labelled { text, label, .. } => Ok(json!([
                        record::text(&row, text)?,
                        labels::canonical(&record::text(&row, label)?)
                    ])),
                    Layout::Chat { turns, beside } => {
                        record::chat(&row, turns, beside).map(|chat| chat["messages"].clone())
                    }
                    other => panic!("{other}"),
                };
                all.push(read().map_err(|problem| file.at(row.number, problem))?);
                Ok(ControlFlow::Continue(()))
            },
        )?;
    }
    Ok(all.into())
}

fn read(name: &str, bytes: impl AsRef<[u8]>, purpose: Purpose) -> Result<Value> {
    read_with(&[(name, bytes.as_ref())], &Columns::default(), purpose)
}

#[track_caller]
fn assert_refused(result: Result<Value>, phrase: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(phrase), "{phrase:?} in {error}");
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(bytes).and_then(|()| packer.finish()).unwrap()
}

const TEXTS: [&str; 3] = ["café, \"hot\"; £5", "two\nlines", "plain"];
const CSV: &str = "text,label\n\"café, \"\"hot\"\"; £5\",1\n\"two\nlines\",0\nplain,1\n";

fn clean() -> Value {
    json!([[TEXTS[0], "1"], [TEXTS[1], "0"], [TEXTS[2], "1"]])
}

fn parquet(compression: Compression) -> Vec<u8> {
    let schema =
        parse_message_type("message m { required binary text (UTF8); required int64 label; }");
    let properties = WriterProperties::builder().set_compression(compression).build();
    let mut file =
        SerializedFileWriter::new(Vec::new(), Arc::new(schema.unwrap()), Arc::new(properties))
            .unwrap();
    let mut group = file.next_row_group().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<ByteArrayType>().write_batch(&TEXTS.map(Into::into), None, None).unwrap();
    column.close().unwrap();
    let mut column = group.next_column().unwrap().unwrap();
    column.typed::<Int64Type>().write_batch(&[1, 0, 1], None, None).unwrap();
    column.close().unwrap();
    group.close().unwrap();
    file.into_inner().unwrap()
}

/// A sheet with a title, whose table starts at B3.
fn workbook() -> Vec<u8> {
    let text =
        |at: String, text: &str| format!(r#"<c r="{at}" t="inlineStr"><is><t>{text}</t></is></c>"#);
    let mut rows = format!("<row>{}</row>", text("A1".into(), "Tickets"));
    rows += &format!("<row>{}{}</row>", text("B3".into(), "Text"), text("C3".into(), "Label"));
    for ((row, value), label) in (4..).zip(TEXTS).zip([1, 0, 1]) {
        rows += &format!(
            r#"<row>{}<c r="C{row}"><v>{label}</v></c></row>"#,
            text(format!("B{row}"), value)
        );
    }
    workbook_of(&[("One", rows)])
}

/// Takes each sheet's name and the XML of its rows.
fn workbook_of(sheets: &[(&str, String)]) -> Vec<u8> {
    let schema = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";
    let link = |id: &str, kind: &str, target: &str| {
        format!(r#"<Relationship Id="{id}" Type="{schema}/{kind}" Target="{target}"/>"#)
    };
    let (mut parts, mut links, mut names) = (Vec::new(), String::new(), String::new());
    for (name, rows) in sheets {
        links += &link(name, "worksheet", &format!("worksheets/{name}.xml"));
        names += &format!(r#"<sheet name="{name}" r:id="{name}"/>"#);
        let sheet = format!("<worksheet><sheetData>{rows}</sheetData></worksheet>");
        parts.push((format!("xl/worksheets/{name}.xml"), sheet));
    }
    let root = link("a", "officeDocument", "xl/workbook.xml");
    parts.extend([
        ("_rels/.rels".into(), format!("<Relationships>{root}</Relationships>")),
        ("xl/_rels/workbook.xml.rels".into(), format!("<Relationships>{links}</Relationships>")),
        (
            "xl/workbook.xml".into(),
            format!(r#"<workbook xmlns:r="{schema}"><sheets>{names}</sheets></workbook>"#),
        ),
    ]);
    zip(&Vec::from_iter(parts.iter().map(|(name, xml)| (name.as_str(), xml.as_bytes()))))
}

fn zip(files: Files<'_>) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, bytes) in files {
        archive.start_file(name, SimpleFileOptions::default()).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap().into_inner()
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let with = |separator: &str| {
        let joined = CSV.replace("t,l", &format!("t{separator}l"));
        joined.replace(",1", &format!("{separator}1")).replace(",0", &format!("{separator}0"))
    };
    let marked = format!("\u{feff}{}", CSV.replace('\n', "\r\n"));
    let rows = TEXTS
        .iter()
        .zip([1.0, 0.0, 1.0])
        .map(|(text, label)| json!({"Text": text, "label": label}));
    let rows: Vec<_> = rows.collect();
    let lines: String = rows.iter().map(|row| format!("{row}\r\n\n")).collect();
    let files: Vec<(_, Vec<u8>)> = vec![
        ("clean.csv", CSV.into()),
        ("marked.CSV", marked.clone().into()),
        ("little.csv", marked.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("big.csv", marked.encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("mac.csv", CSV.replace('\n', "\r").into()),
        ("semicolons.csv", format!("sep=;\n{}", with(";")).into()),
        ("tabs.txt", with("\t").into()),
        ("spaced.csv", with(", ").into()),
        ("header.csv", CSV.replace("text,label", "TEXT ,Label ,").into()),
        ("title.csv", format!("Tickets, all of them\nExported by,Ann\n\n{CSV}").into()),
        ("gaps.csv", (CSV.replace("plain", "\n  \n,\nplain") + ",\n").into()),
        ("decimals.csv", CSV.replace(",1\n", ", 1.0\n").into()),
        ("a földer/packed.csv.gz", gzip(CSV.as_bytes())),
        ("packed.jsonl.zst", zstd::encode_all(lines.as_bytes(), 1).unwrap()),
        ("lines.txt", lines.clone().into()),
        ("ends.csv", CSV.replace(",1\n", ",1,\n").replace(",0\n", ",0,\n").into()),
        ("lines.json", lines.into()),
        ("array.jsonl", format!("{:#}", Value::from(rows)).into()),
        ("snappy.parquet", parquet(Compression::SNAPPY)),
        ("zstd.parquet", parquet(Compression::ZSTD(Default::default()))),
        ("sheet.xlsx", workbook()),
    ];
    for (name, bytes) in files {
        assert_eq!(read(name, bytes, Purpose::Labelled).unwrap(), clean(), "{name}");
    }
}

#[test]
fn quotes_that_are_part_of_a_text_cost_no_row() {
    let rows = read(
        "a.tsv",
        "text\tlabel\n\"Hi\" he said\tTRUE\n\"open\tFalse\n5\" nail\ttrue\n",
        Purpose::Labelled,
    );
    assert_eq!(
        rows.unwrap(),
        json!([["\"Hi\" he said", "true"], ["\"open", "false"], ["5\" nail", "true"]])
    );
    let rows = read("a.tsv", "text\tlabel\n\"open\t1\nb\t0\nnail 5\"\t1\n", Purpose::Labelled);
    assert_eq!(rows.unwrap(), json!([["\"open", "1"], ["b", "0"], ["nail 5\"", "1"]]));
}

#[test]
fn a_table_is_told_from_prose_without_its_extension() {
    let chat = json!([[{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]]);
    for table in ["prompt,response\nq,a", r#"[ {"id": 1, "prompt": "q", "response": "a"}]"#] {
        assert_eq!(read("rows", table, Purpose::Language).unwrap(), chat);
    }
    for prose in ["Question, answer, and all the rest", "{ a brace, and \"text\" in quotes"] {
        assert_eq!(read("a.txt", prose, Purpose::Language).unwrap(), json!([prose]));
    }
}

#[test]
fn alpacas_history_comes_before_its_instruction() {
    let row = json!({"instruction": "c", "output": "d", "history": [["a", "b"]]});
    let chats = read("a.jsonl", row.to_string(), Purpose::Language).unwrap();
    let turns = chats[0].as_array().unwrap().iter();
    assert!(turns.map(|turn| turn["content"].as_str().unwrap()).eq(["a", "b", "c", "d"]));
    assert_eq!(chats[0][1]["role"], "assistant");
}

#[test]
fn a_malformed_row_is_named_by_its_line() {
    let row = r#"{"text": "a", "label": 1}"#;
    for (name, text, phrase) in [
        ("a.csv", format!("{CSV}a, b,1\n"), "a.csv, line 6: 3 fields"),
        ("a.csv", format!("{CSV}\"open,1\nnext,0\n"), "line 6: a field opens with a quote"),
        ("a.csv", format!("{CSV}\"open,1\n\"next\",0\n"), "line 6: a field opens with a quote"),
        ("a.csv", "text,label,note\na,1,\nb, c,0,\n".into(), "a.csv, line 3: 4 fields"),
        ("a.csv", format!("{CSV}short\n"), "line 6: \"label\" has no value"),
        ("a.csv", format!("{CSV}sentence,label\n"), "line 6: another header stands here"),
        (
            "a.jsonl",
            format!("{row}\n\n{{\"text\": \"a\"\n{row}\n"),
            "a.jsonl, line 3: not valid JSON",
        ),
        (
            "a.jsonl",
            format!("{row}\n{{\"text\": \"a\n{row}\n"),
            "line 2: not valid JSON: a string is not closed",
        ),
        ("a.jsonl", format!("{row}\nnull\n"), "line 2: not valid JSON"),
        (
            "a.jsonl",
            format!("{row}\n{{\"text\": null, \"label\": 1}}"),
            "line 2: \"text\" has no value",
        ),
        (
            "a.jsonl",
            format!("{row}\n{{\"text\": \"a\", \"label\": [1]}}"),
            "line 2: \"label\" holds a list",
        ),
        ("a.json", format!("[{row},\n{row}"), "line 2: the array is never closed"),
        ("a.json", format!("[{row}]\n[{row}]"), "line 2: more follows the array"),
        ("a.parquet", CSV.into(), "a.parquet: the file is damaged"),
        ("a.xlsx", CSV.into(), "a.xlsx: the workbook is damaged"),
    ] {
        assert_refused(read(name, text, Purpose::Labelled), phrase);
    }
    assert_refused(read("a.csv.gz", &gzip(CSV.as_bytes())[..30], Purpose::Labelled), "cut short");
}

#[test]
fn a_column_holds_chats_or_text_by_its_values() {
    let turns = json!([{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]);
    for (column, value) in [("dialogue", turns), ("conversation", json!("A: q B: a"))] {
        let columns = Columns { text: Some(column.into()), ..Columns::default() };
        let row = json!({column: value}).to_string();
        let rows = read_with(&[("a.jsonl", row.as_bytes())], &columns, Purpose::Language);
        assert_eq!(rows.unwrap()[0], value);
    }
}

#[test]
fn an_empty_text_keeps_its_place_among_the_rows_to_predict() {
    let rows = read("a.csv", "text\na\n\"\"\n\nb\n", Purpose::Predict);
    assert_eq!(rows.unwrap(), json!(["a", "", "b"]));
    assert_eq!(read("a.csv", format!("{CSV}\"\"\n"), Purpose::Labelled).unwrap(), clean());
}

#[test]
fn columns_are_guessed_only_where_that_is_plain() {
    let guess = |names: &str, text: Option<&str>, purpose: Purpose| {
        let columns = Columns { text: text.map(String::from), ..Columns::default() };
        let reading = Reading { columns, ..Reading::default() };
        let layout =
            Layout::guess(&Vec::from_iter(names.split(',')), &[], &reading, &purpose.into());
        layout.map_or_else(|problem| problem, |layout| layout.columns().join("+"))
    };
    for (names, text, purpose, expected) in [
        ("id,text,category", None, Purpose::Labelled, "text+category"),
        ("id,Satz,label", None, Purpose::Labelled, "Satz+label"),
        ("v1,v2", Some("V2"), Purpose::Labelled, "v2+v1"),
        ("Satz,label", None, Purpose::Predict, "Satz"),
        ("input,output", None, Purpose::Language, "input+output"),
        ("url,content,text", None, Purpose::Language, "text"),
        ("question,answer", Some("answer"), Purpose::Language, "answer"),
    ] {
        assert_eq!(guess(names, text, purpose), expected);
    }
    for (names, text, purpose, phrase) in [
        ("v1,v2", None, Purpose::Labelled, "The columns are \"v1\", \"v2\""),
        ("text,intent,topic", None, Purpose::Labelled, "both \"intent\" and \"topic\""),
        ("review,label", Some("reveiw"), Purpose::Labelled, "did you mean \"review\"?"),
        ("text,text,label", None, Purpose::Labelled, "two columns are named"),
        ("Where is my card?", None, Purpose::Predict, "--text-column"),
        ("role,content", None, Purpose::Language, "single message"),
    ] {
        let problem = guess(names, text, purpose);
        assert!(problem.contains(phrase), "{problem}");
    }
}

#[test]
fn a_folder_gives_its_visible_documents_or_its_tables_by_sorted_path() {
    let documents: Files<'_> = &[
        ("b.md", b"the third document"),
        ("a/z", b"the second document"),
        ("a/b.txt", b"the first document"),
        (".git/config", b"hidden"),
        ("logo.png", b"\x89PNG\0"),
        ("a/rows.jsonl", b"\"a row\""),
        ("rows.CSV", b"a,b\n1,2"),
        ("run/.rushlight.lock", b""),
        ("run/model/merges.txt", b"t h"),
    ];
    let read = |files| read_with(files, &Columns::default(), Purpose::Language);
    let expected =
        json!(["the first document", "a row", "the second document", "the third document"]);
    assert_eq!(read(documents).unwrap(), expected);
    let tables: Files<'_> = &[
        ("README.md", &[b'a'; 99]),
        ("2.csv", b"content\ntwo"),
        ("1.jsonl", br#"{"text": "one"}"#),
    ];
    assert_eq!(read(tables).unwrap(), json!(["one", "two"]));
    assert_refused(
        read(&[("1.csv", b"text\na"), ("2.csv", b"prompt,response\na,b")]),
        "data of one kind",
    );
}

#[test]
fn a_stray_nul_does_not_make_a_text_binary() {
    let text = "word ".repeat(30) + "\0";
    assert_eq!(read("a.txt", &text, Purpose::Language).unwrap(), json!([text]));
}

#[test]
fn text_that_is_damaged_or_in_an_unknown_encoding_is_refused() {
    for (bytes, phrase) in [
        (&b"caf\xc3\xa9\ncaf\xe9 "[..], "b.txt, line 2: not valid UTF-8"),
        (&encoding_rs::WINDOWS_1251.encode("Привет, мир").0, "b.txt, line 1: not valid UTF-8"),
        (b"h\0i\0", "b.txt is not text"),
        (b"\xff\xfe\0\0h\0\0\0", "b.txt is not text"),
    ] {
        assert_refused(
            read_with(
                &[("a.txt", b"fine"), ("b.txt", bytes)],
                &Columns::default(),
                Purpose::Language,
            ),
            phrase,
        );
    }
}

#[test]
fn a_document_read_in_pieces_has_the_tokens_of_the_whole() {
    let folder = folder(&[]);
    let [model, path] = ["model", "a.txt"].map(|name| folder.path().join(name));
    save_tiny_gpt2(&model, json!({}));
    let tokenizer = Tokenizer::load(&ModelFiles::folder(model).unwrap()).unwrap();
    // These shifts end the first block inside characters, and on both sides of an LF.
    for shift in [0, 10, 11, 17] {
        let text = "x".repeat(shift) + &"the  naïve 🕯 he\r\n\r\n".repeat(720);
        fs::write(&path, format!("\u{feff}{text}")).unwrap();
        let source = Source::open(
            &Listing::of(&path, true).unwrap(),
            &Reading::default(),
            Purpose::Language,
        )
        .unwrap();
        let store =
            tokenize(&source, &tokenizer, Encoding::Documents { end: 9 }, &mut |_| {}).unwrap();
        let whole = tokenizer.encode(&text.replace("\r\n", "\n")).unwrap();
        assert!(store.tokens(0..store.summary.tokens).eq(whole.into_iter().chain([9])), "{shift}");
    }
}
