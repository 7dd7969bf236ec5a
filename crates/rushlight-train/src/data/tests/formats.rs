//! Tables as pandas, `datasets`, spreadsheets and archivers save them.

use parquet::file::metadata::KeyValue;

use super::*;

#[test]
fn json_reads_the_same_whatever_is_put_around_its_rows() {
    let labels = [1, 0, 1];
    let rows = [0, 1, 2].map(|at| json!({"text": TEXTS[at], "label": labels[at]}));
    let lists = [0, 1, 2].map(|at| json!([TEXTS[at], labels[at]]));
    let keyed = |values: [Value; 3]| Value::from_iter(["9", "10", "2"].into_iter().zip(values));
    for table in [
        json!({"text": keyed(TEXTS.map(Into::into)), "label": keyed(labels.map(Into::into))}),
        json!({"text": TEXTS, "label": labels}),
        keyed(rows.clone()),
        json!({"columns": ["text", "label"], "index": [0, 1, 2], "data": lists}),
        json!({"data": lists, "columns": ["text", "label"]}),
        json!({"schema": {"fields": [{"name": "text"}]}, "data": rows}),
        json!({"topic": "tickets", "labels": ["0", "1"], "data": rows}),
        json!({"authors": [{"name": "Ann"}], "tickets": rows}),
    ] {
        for text in [table.to_string(), format!("{table:#}")] {
            assert_eq!(read("a.json", &text, Purpose::Labelled).unwrap(), clean(), "{text}");
        }
    }
    for (table, phrase) in [
        (json!({"train": rows, "test": rows}), r#"several lists of rows, "train", "test""#),
        (json!({"text": TEXTS, "label": [1, 0]}), "do not have the same rows"),
        (json!(lists), r#"The columns are "0", "1""#),
        (json!({"data": [rows[0], {"text": [], "label": 1}]}), "a.json, row 2"),
        (json!([rows[0], {"text": [], "label": 1}]), "a.json, row 2"),
    ] {
        assert_refused(read("a.json", table.to_string(), Purpose::Labelled), phrase);
    }
}

#[test]
fn a_lone_row_with_a_list_is_not_taken_for_the_lists_wrapper() {
    let row = json!({"text": "a", "label": 1, "entities": [{"text": "b", "label": 2}]});
    assert_eq!(read("a.json", row.to_string(), Purpose::Labelled).unwrap(), json!([["a", "1"]]));
}

#[test]
fn the_limit_of_a_row_is_not_that_of_the_object_around_the_rows() {
    let row = json!({"text": "a".repeat(limits::ROW_BYTES / 2)});
    let rows = read("a.json", format!(r#"{{"data": [{row}, {row}]}}"#), Purpose::Language);
    assert_eq!(rows.unwrap().as_array().unwrap().len(), 2);
}

#[test]
fn numbers_that_json_lacks_are_missing_values() {
    let row = r#"{"a": NaN, "b": [Infinity, -Infinity], "text": "NaN \" NaN", "label": 1}"#;
    assert_eq!(read("a.jsonl", row, Purpose::Labelled).unwrap(), json!([["NaN \" NaN", "1"]]));
    assert_refused(read("a.jsonl", r#"{"text": NaN}"#, Purpose::Language), "has no value");
}

#[test]
fn joined_files_read_as_one() {
    let rows = json!([["a", "1"], ["b", "0"]]);
    for (name, text) in [
        ("a.csv", "text,label\na,1\ntext,label\nb,0\n"),
        ("a.csv", "\u{feff}text,label\r\na,1\r\n\u{feff}\"text\",\"label\"\r\nb,0\r\n"),
        ("a.csv", "text,label\na,1\nLabel,Text\n0,b\n"),
        (
            "a.jsonl",
            "\u{feff}{\"text\": \"a\", \"label\": 1}\n\u{feff}{\"text\": \"b\", \"label\": 0}",
        ),
    ] {
        assert_eq!(read(name, text, Purpose::Labelled).unwrap(), rows, "{text}");
    }
}

#[test]
fn a_first_row_is_never_lost_as_a_header() {
    let rows = read("a.csv", "my card is gone\nwhere is it\n", Purpose::Language);
    assert_eq!(rows.unwrap(), json!(["my card is gone", "where is it"]));
    assert_eq!(read("a.csv", "ticket_text\na b\n", Purpose::Language).unwrap(), json!(["a b"]));
    for text in ["thanks\nwhere is it\n", "no comment\nwhere is it\n", "a b c d\nreview\ne f\n"] {
        assert_refused(read("a.csv", text, Purpose::Language), "could be the header or a row");
    }
    let late = read("a.csv", "a,1\ntext,label\nb,0\nc,1\n", Purpose::Labelled);
    assert_refused(late, "line 2: rows stand above this header");
    for text in ["nice one,comment\nbuy now,spam\nagreed,comment\n", "review,1\nb,0\nc,1\n"] {
        assert_refused(read("a.csv", text, Purpose::Labelled), "line 1: this is a row");
    }
}

/// `xz -0 --check=crc32` of `text\na\n`, since the library here only unpacks.
const XZ: &[u8] = b"\xfd7zXZ\0\0\x01i\x22\xde6\x02\0\x21\x01\x0c\0\0\0\x8f\x98A\x9c\x01\0\x06text\x0aa\x0a\0\0D\x1f\x29a\0\x01\x1b\x07\x12\xeb\xd4\x17\x90B\x99\x0d\x01\0\0\0\0\x01YZ";

#[test]
fn packed_files_read_as_their_content() {
    let mut bzip = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    bzip.write_all(CSV.as_bytes()).unwrap();
    let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(CSV.len() as u64);
    tar.append_data(&mut header, "set/a.csv", CSV.as_bytes()).unwrap();
    let (first, last) = (CSV.replace("plain,1\n", ""), "text,label\nplain,1");
    for (name, bytes) in [
        ("a.csv.bz2", bzip.finish().unwrap()),
        ("a.tar.gz", gzip(&tar.into_inner().unwrap())),
        ("a.zip", zip(&[("a.csv", CSV.as_bytes()), ("__MACOSX/._a.csv", b"\0")])),
        ("a.zip", zip(&[("s/2.csv", last.as_bytes()), ("s/1.csv", first.as_bytes())])),
        ("a.zip", zip(&[("a.parquet", &parquet(Compression::SNAPPY))])),
        ("a.parquet", parquet(Compression::LZ4)),
        ("a.parquet", parquet(Compression::LZ4_RAW)),
        ("a.parquet", parquet(Compression::BROTLI(Default::default()))),
    ] {
        assert_eq!(read(name, bytes, Purpose::Labelled).unwrap(), clean(), "{name}");
    }
    assert_eq!(read("a.csv.xz", XZ, Purpose::Language).unwrap(), json!(["a"]));
    assert_refused(read("a.csv.xz", &XZ[..40], Purpose::Language), "cut short");
    assert_refused(read("a.zip", zip(&[("../a.csv", b"")]), Purpose::Language), "leads out of");
    assert_refused(read("a.zip", CSV, Purpose::Language), "a.zip: it is damaged");
}

fn sheet(rows: &str) -> String {
    let row = |(line, number): (&str, usize)| {
        let cells = line.split(',').zip('A'..).map(|(text, column)| {
            format!(r#"<c r="{column}{number}" t="inlineStr"><is><t>{text}</t></is></c>"#)
        });
        format!("<row>{}</row>", String::from_iter(cells))
    };
    rows.lines().zip(1..).map(row).collect()
}

#[test]
fn every_sheet_of_data_is_read_or_refused() {
    let with = |name, rows| {
        let sheets = [("Jan", sheet("text,label\na,1\nb,0")), (name, sheet(rows))];
        read("a.xlsx", workbook_of(&sheets), Purpose::Labelled)
    };
    let both = json!([["a", "1"], ["b", "0"], ["c", "1"]]);
    assert_eq!(with("Feb", "text,label\nc,1").unwrap(), both);
    assert_eq!(with("Feb", "February\nLabel,id,Text\n1,7,c").unwrap(), both);
    for (name, rows) in [("Notes", "Exported on Monday\nby Ann"), ("Test", "text,label\nc,1")] {
        assert_eq!(with(name, rows).unwrap(), json!([["a", "1"], ["b", "0"]]));
    }
    for rows in ["sentence,class\nc,1", "c,1\nd,0"] {
        assert_refused(with("Feb", rows), r#""Jan" and "Feb" have different headers"#);
    }
}

/// A column's values, with their definition and repetition levels.
pub(super) type Column<'a> = (&'a [&'a str], &'a [i16], &'a [i16]);

pub(super) fn parquet_of(
    schema: &str,
    texts: &[Column<'_>],
    numbers: &[i64],
    features: Value,
) -> Vec<u8> {
    let about = json!({"info": {"features": features}}).to_string();
    let properties = WriterProperties::builder()
        .set_key_value_metadata(Some(vec![KeyValue::new("huggingface".into(), about)]));
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let mut file =
        SerializedFileWriter::new(Vec::new(), schema, Arc::new(properties.build())).unwrap();
    let mut group = file.next_row_group().unwrap();
    for (values, definitions, repetitions) in texts {
        let values = Vec::from_iter(values.iter().map(|&text| text.into()));
        let mut column = group.next_column().unwrap().unwrap();
        let written = column.typed::<ByteArrayType>().write_batch(
            &values,
            Some(definitions),
            Some(repetitions),
        );
        written.and_then(|_| column.close()).unwrap();
    }
    if let Some(mut column) = group.next_column().unwrap() {
        column.typed::<Int64Type>().write_batch(numbers, None, None).unwrap();
        column.close().unwrap();
    }
    group.close().unwrap();
    file.into_inner().unwrap()
}

#[test]
fn parquet_gives_the_cells_of_the_json_that_it_was_made_from() {
    let schema = "message m {
        required group messages (LIST) { repeated group list { required group element {
            required binary content (JSON);
            optional group call { optional binary port (UTF8); optional binary city (UTF8); }
        } } }
        required group tools (LIST) { repeated group list { required binary element (JSON); } }
    }";
    let repetitions = &[0, 1, 1, 1];
    let contents = [r#"[{"type":"text","text":"q"}]"#, r#""a\/b""#, "12", r#"{"a": 1}"#];
    let columns: [Column<'_>; 4] = [
        (&contents, &[1; 4], repetitions),
        (&["Hull"], &[1, 3, 1, 1], repetitions),
        (&[], &[1, 2, 1, 1], repetitions),
        (&[r#"{"name":"f","default":null}"#], &[1], &[0]),
    ];
    let folder = folder(&[("a.parquet", &parquet_of(schema, &columns, &[], json!({})))]);
    let listing = Listing::of(&folder.path().join("a.parquet"), true).unwrap();
    let file = file::DataFile::open(&listing.entries[0], &Reading::default()).unwrap().unwrap();
    let mut cells = Value::Null;
    let wanted = Wanted { likely: &[], needed: &["messages", "tools"], spare: &[] };
    let read = table::read(&file, wanted, &mut |row| {
        cells = Value::from_iter(row.cells);
        Ok(ControlFlow::Continue(()))
    });
    read.unwrap();
    let messages = json!([
        {"content": [{"type": "text", "text": "q"}]},
        {"content": "a/b", "call": {"port": "Hull"}},
        {"content": "12"},
        {"content": "{\"a\": 1}"},
    ]);
    assert_eq!(cells, json!({"messages": messages, "tools": [{"name": "f", "default": null}]}));
}

#[test]
fn class_labels_have_their_names_and_still_fit_a_model_that_numbers_them() {
    let schema = "message m { optional binary text (UTF8); required int64 label; }";
    let features = json!({"label": {"names": ["pos", "neg"], "_type": "ClassLabel"}});
    let file = |labels| {
        parquet_of(schema, &[(&["a", "b", "c"], &[1; 3], &[0; 3])], labels, features.clone())
    };
    let folder = folder(&[("a.parquet", &file(&[1, -1, 0]))]);
    save_tiny_gpt2(&folder.path().join("model"), json!({}));
    let tokenizer =
        Tokenizer::load(&ModelFiles::folder(folder.path().join("model")).unwrap()).unwrap();
    let labels = |is_version_1| {
        let listing = Listing::of(&folder.path().join("a.parquet"), true).unwrap();
        let reading = Reading { is_version_1, ..Reading::default() };
        let source = Source::open(&listing, &reading, Purpose::Labelled).unwrap();
        tokenize(&source, &tokenizer, Encoding::Rows { may_cut: true, seq: 8 }, &mut |_| {})
            .unwrap()
            .summary
            .labels
    };
    assert!(labels(false).iter().map(|label| &label.name).eq(["neg", "pos"]));
    assert!(labels(true).iter().map(|label| &label.name).eq(["1", "-1", "0"]));
    let indices = |classes: [&str; 2]| labels::indices(&labels(false), &classes.map(Into::into));
    assert_eq!(indices(["Neg", "Pos"]).unwrap(), [0, 1]);
    assert_eq!(indices(["LABEL_0", "LABEL_1"]).unwrap(), [1, 0]);
    assert_refused(read("a.parquet", file(&[0, 2, 1]), Purpose::Labelled), "row 2: \"label\" is 2");
}
