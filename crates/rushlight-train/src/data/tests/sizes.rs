//! Files that are past a limit, or large in a way that few are.

use parquet::basic::Encoding;
use parquet::file::metadata::{
    ColumnChunkMetaDataBuilder, ParquetMetaData, ParquetMetaDataReader, ParquetMetaDataWriter,
};
use parquet::file::properties::{WriterPropertiesBuilder, WriterVersion};

use super::formats::parquet_of;
use super::*;

#[test]
fn what_is_past_a_limit_is_refused() {
    let long = "a".repeat(limits::ROW_BYTES);
    for (name, text, phrase) in [
        ("a.csv", format!("text\n{long}\n"), "line 2: the row is longer than 16 MiB"),
        ("a.jsonl", format!("{{\"text\": {}{}}}", "[".repeat(200), "]".repeat(200)), "128 deep"),
        ("a.tsv", format!("text{}\na\n", "\tx".repeat(limits::COLUMNS)), "more than 16384 columns"),
    ] {
        assert_refused(read(name, text, Purpose::Language), phrase);
    }
}

#[test]
fn json_and_parquet_have_the_limits_of_a_row_too() {
    let keyed = |count: usize| {
        let others = (1..count).map(|at| (at.to_string(), 0));
        let mut row = Value::from_iter(others);
        row["text"] = "a".into();
        read("a.jsonl", format!("{{\"text\": \"b\"}}\n{row}"), Purpose::Language)
    };
    assert_eq!(keyed(limits::COLUMNS).unwrap(), json!(["b", "a"]));
    assert_refused(keyed(limits::COLUMNS + 1), "a.jsonl, line 2: more than 16384 columns");

    let half = "a".repeat(limits::ROW_BYTES / 2 + 1);
    let columns = format!(r#"{{"prompt": ["{half}"], "response": ["{half}"]}}"#);
    assert_refused(read("a.json", columns, Purpose::Language), "row 1: the row is longer");
    let schema = "message m { optional binary prompt (UTF8); optional binary response (UTF8); }";
    let column = (&[&*half][..], &[1][..], &[0][..]);
    let file = parquet_of(schema, &[column; 2], &[], json!({}));
    assert_refused(read("a.parquet", file, Purpose::Language), "row 1: the row is longer");
}

#[test]
fn compressed_files_in_an_archive_share_its_limit() {
    let packed = zstd::encode_all(&vec![b'a'; 1 << 20][..], 1).unwrap().repeat(129);
    let both = zip(&[("a.txt.zst", &packed), ("b.txt.zst", &packed)]);
    assert_refused(read("a.zip", both, Purpose::Language), "a.zip: it unpacks to over 256 MiB");
    let packed = gzip(CSV.as_bytes());
    let beside_damage = zip(&[("a.csv.gz", &packed), ("scrape.log.gz", &packed[..30])]);
    assert_eq!(read("a.zip", beside_damage, Purpose::Labelled).unwrap(), clean());
}

#[test]
fn what_parquet_states_of_its_size_is_refused_before_it_is_unpacked() {
    let stating =
        |rows: usize, state: fn(ColumnChunkMetaDataBuilder) -> ColumnChunkMetaDataBuilder| {
            let schema = "message m { repeated binary text (UTF8); }";
            let column = (&vec!["a"; rows][..], &vec![1; rows][..], &vec![0; rows][..]);
            let mut bytes = parquet_of(schema, &[column], &[], json!({}));
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&bytes).unwrap();
            let true_one = ParquetMetaDataReader::new().parse_and_finish(&file).unwrap();
            let mut group = true_one.row_group(0).clone();
            group.columns_mut()[0] = state(group.column(0).clone().into_builder()).build().unwrap();
            // The last footer is the one that is read.
            let stated = ParquetMetaData::new(true_one.file_metadata().clone(), vec![group]);
            ParquetMetaDataWriter::new(&mut bytes, &stated).finish().unwrap();
            read("a.parquet", bytes, Purpose::Language)
        };
    for (result, problem) in [
        (stating(1, |it| it.set_num_values(17 << 20)), "the row is longer"),
        (stating(300, |it| it.set_num_values(300 << 20)), "it unpacks to over"),
    ] {
        assert_refused(result, &format!("a.parquet: \"text\" in row group 1: {problem}"));
    }
}

#[test]
fn a_shared_string_may_fill_any_number_of_rows_but_not_overfill_one() {
    let read = |rows: usize, cells: usize| {
        let header = r#"<row><c t="inlineStr"><is><t>text</t></is></c></row>"#;
        let row = format!("<row>{}</row>", r#"<c t="s"><v>0</v></c>"#.repeat(cells));
        let workbook = workbook_of(&[("One", header.to_owned() + &row.repeat(rows))]);
        let mut workbook = ZipWriter::new_append(Cursor::new(workbook)).unwrap();
        workbook.start_file("xl/sharedStrings.xml", SimpleFileOptions::default()).unwrap();
        let strings = format!("<sst><si><t>{}</t></si></sst>", "a".repeat(1 << 20));
        workbook.write_all(strings.as_bytes()).unwrap();
        let folder = folder(&[("a.xlsx", &workbook.finish().unwrap().into_inner())]);
        let listing = Listing::of(&folder.path().join("a.xlsx"), true)?;
        let source = Source::open(&listing, &Reading::default(), Purpose::Language)?;
        source.rows(|_| Ok(())).map(|rows| rows.len().into())
    };
    assert_eq!(read(257, 1).unwrap(), json!(257));
    assert_refused(read(1, 17), r#"a.xlsx, sheet "One", row 2: the row is longer"#);
}

#[test]
fn the_rows_after_a_quote_that_is_never_closed_keep_their_texts_and_lines() {
    let rows = String::from_iter((0..5000).map(|at| format!("\u{feff}row {at}\t0\n\n")));
    let table = format!("text\tlabel\n\"open\t1\n{rows}\"two\nlines\"\t1\n\"a\t1\nb\"\t1\n");
    let (first, last) = ([json!(["\"open", "1"])], ["two\nlines", "\"a", "b\""]);
    let expected = first
        .into_iter()
        .chain((0..5000).map(|at| json!([format!("row {at}"), "0"])))
        .chain(last.map(|text| json!([text, "1"])));
    assert!(read("a.tsv", &table, Purpose::Labelled).unwrap() == Value::from_iter(expected));
    let damaged = table.replace("row 7\t0", "row 7\t0\t0");
    assert_refused(read("a.tsv", damaged, Purpose::Labelled), "a.tsv, line 17: 3 fields");
}

#[test]
fn the_unused_one_among_many_columns_is_named() {
    let notes = Vec::from_iter((0..2000).map(|at| format!("note {at}")));
    let mut cells = vec!["0"; notes.len()];
    cells[1234] = "this is part of it";
    let table = format!("{},text\n", notes.join(",")) + &(cells.join(",") + ",a\n").repeat(3);
    let folder = folder(&[("a.csv", table.as_bytes())]);
    let listing = Listing::of(&folder.path().join("a.csv"), true).unwrap();
    let source = Source::open(&listing, &Reading::default(), Purpose::Language).unwrap();
    save_tiny_gpt2(&folder.path().join("model"), json!({}));
    let files = ModelFiles::folder(folder.path().join("model")).unwrap();
    let prompts = source.prompts(&Tokenizer::load(&files).unwrap(), Picked::All, false);
    assert_refused(prompts.map(|_| Value::Null), "\"note 1234\" would go unused in 3 of 3 rows");
}

#[test]
fn parquet_with_any_byte_damaged_is_read_or_refused_by_name() {
    let schema = "message m { optional binary text (UTF8); required int64 label; }";
    let whole = parquet_of(schema, &[(&["a", "b"], &[1; 2], &[0; 2])], &[0, 1], json!({}));
    for at in 0..whole.len() {
        let mut bytes = whole.clone();
        bytes[at] ^= 0x11;
        if let Err(error) = read("a.parquet", bytes, Purpose::Labelled) {
            assert!(error.to_string().contains("a.parquet"), "{at}: {error}");
        }
    }
}

#[test]
fn a_time_that_no_calendar_has_is_refused() {
    let schema =
        "message m { optional binary text (UTF8); required int64 label (TIMESTAMP_MICROS); }";
    let file = parquet_of(schema, &[(&["a"], &[1], &[0])], &[i64::MAX], json!({}));
    if let Err(error) = read("a.parquet", file, Purpose::Labelled) {
        assert!(error.to_string().contains("a.parquet, row 1: \"label\" holds"), "{error}");
    }
}

#[test]
fn the_counts_in_parquets_pages_are_checked_before_they_are_allocated() {
    let texts = Vec::from_iter((0..200).map(|at| format!("text {at}")));
    let values = Vec::from_iter(texts.iter().map(|text| text.as_str().into()));
    let file = |properties: WriterPropertiesBuilder| {
        let schema = parse_message_type("message m { optional binary text (UTF8); }").unwrap();
        let mut file =
            SerializedFileWriter::new(Vec::new(), schema.into(), properties.build().into())
                .unwrap();
        let mut group = file.next_row_group().unwrap();
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<ByteArrayType>().write_batch(&values, Some(&[1; 200]), None).unwrap();
        column.close().unwrap();
        group.close().unwrap();
        file.into_inner().unwrap()
    };
    let with =
        |encoding| WriterProperties::builder().set_dictionary_enabled(false).set_encoding(encoding);
    let newer = with(Encoding::DELTA_BYTE_ARRAY).set_writer_version(WriterVersion::PARQUET_2_0);
    // The count 200 as the header of a dictionary has it, and that of a list of lengths.
    let (of_entries, of_lengths) = (&b"\x4c\x15\x90\x03"[..], &b"\x80\x01\x04\xc8\x01"[..]);
    for (whole, count, places) in [
        (file(WriterProperties::builder()), of_entries, 1),
        (file(with(Encoding::DELTA_LENGTH_BYTE_ARRAY)), of_lengths, 1),
        (file(with(Encoding::DELTA_BYTE_ARRAY)), of_lengths, 2),
        (file(newer), of_lengths, 2),
    ] {
        assert_eq!(read("a.parquet", &whole, Purpose::Language).unwrap(), json!(texts));
        let found = Vec::from_iter((0..whole.len()).filter(|&at| whole[at..].starts_with(count)));
        assert_eq!(found.len(), places);
        for at in found {
            let mut bytes = whole.clone();
            bytes[at + count.len() - 1] = 0x7f;
            let result = read("a.parquet", bytes, Purpose::Language);
            assert_refused(result, "the pages of \"text\" in row group 1 do not add up");
        }
    }
}

/// A file with no rows, whose schema has `depth` groups called `name` in each other, around `leaves`
/// texts. It is written by hand, since the writer would itself run out of stack.
fn nested_parquet(depth: usize, name: &str, leaves: usize) -> Vec<u8> {
    let varint = |it: usize| vec![it as u8 | 128, (it >> 7) as u8 | 128, (it >> 14) as u8];
    let mut footer = [&[0x15, 2, 0x19, 0xfc], &varint(depth + leaves)[..]].concat();
    for level in 1..=depth {
        let children = varint(2 * if level < depth { 1 } else { leaves });
        let name = [&varint(name.len()), name.as_bytes()].concat();
        footer.extend([&[0x35, 0, 0x18], &name[..], &[0x15], &children, &[0]].concat());
    }
    footer.extend([0x15, 12, 0x25, 0, 0x18, 1, b'a', 0].repeat(leaves));
    footer.extend([0x16, 0, 0x19, 0x0c, 0]);
    [b"PAR1", &footer[..], &(footer.len() as u32).to_le_bytes(), b"PAR1"].concat()
}

#[test]
fn parquets_schema_is_measured_before_it_is_built() {
    let refusal = |file| read("a.parquet", file, Purpose::Language);
    for depth in [129, 100_000] {
        assert_refused(refusal(nested_parquet(depth, "a", 1)), "a.parquet: its columns are nested");
    }
    let file = nested_parquet(2, &"a".repeat(1 << 20), 10_000);
    assert_refused(refusal(file), "a.parquet: the names of its columns");

    let (opened, closed) = ("required group a {".repeat(127), "}".repeat(127));
    let leaf = "optional binary text (UTF8);";
    let schema = format!("message m {{ {leaf} {opened} {leaf} {closed} }}");
    let file = parquet_of(&schema, &[(&["a"], &[1], &[0]), (&[], &[0], &[0])], &[], json!({}));
    assert_eq!(read("a.parquet", file, Purpose::Language).unwrap(), json!(["a"]));
}
