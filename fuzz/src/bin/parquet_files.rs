//! Any bytes as a Parquet file are read or refused.

#![no_main]

use std::sync::Arc;

use parquet::basic::Compression;
use parquet::column::writer::ColumnWriter;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterVersion};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use rushlight_fuzz::{allow, preview, settings, start_from};

const SCHEMAS: [&str; 5] = [
    "optional binary text (UTF8); required int64 label;",
    "required binary text; optional double score; required int64 at (TIMESTAMP_MILLIS);",
    "required binary text (UTF8); required int32 label (DATE); required int32 a (DECIMAL(5, 2));",
    "optional group tokens (LIST) { repeated group list { optional binary element (UTF8); } }
     repeated int32 tags;",
    "required binary text (JSON); optional boolean label;
     optional group a (MAP) { repeated group key_value { required binary key; optional int64 value; } }
     optional group b { optional binary c (UTF8); }",
];
const FEATURES: &str =
    r#"{"info": {"features": {"label": {"_type": "ClassLabel", "names": ["a", "b"]}}}}"#;

/// Two rows, in which every value is present.
fn file(schema: &str, compression: Compression, is_new: bool) -> Vec<u8> {
    let schema = Arc::new(parse_message_type(&format!("message m {{ {schema} }}")).unwrap());
    let properties = WriterProperties::builder()
        .set_compression(compression)
        .set_writer_version(if is_new {
            WriterVersion::PARQUET_2_0
        } else {
            WriterVersion::PARQUET_1_0
        })
        .set_dictionary_enabled(!is_new)
        .set_statistics_enabled(EnabledStatistics::None)
        .set_key_value_metadata(Some(vec![KeyValue::new(
            "huggingface".into(),
            FEATURES.to_owned(),
        )]));
    let mut file =
        SerializedFileWriter::new(Vec::new(), schema, properties.build().into()).unwrap();
    let depths = Vec::from_iter(file.schema_descr().columns().iter().map(|it| it.max_def_level()));
    let mut group = file.next_row_group().unwrap();
    for depth in depths {
        let mut column = group.next_column().unwrap().unwrap();
        let (defined, repeated) = (Some(&[depth; 2][..]), Some(&[0; 2][..]));
        let written = match column.untyped() {
            ColumnWriter::BoolColumnWriter(it) => it.write_batch(&[true, false], defined, repeated),
            ColumnWriter::Int32ColumnWriter(it) => it.write_batch(&[0, 1], defined, repeated),
            ColumnWriter::Int64ColumnWriter(it) => it.write_batch(&[0, 1], defined, repeated),
            ColumnWriter::DoubleColumnWriter(it) => it.write_batch(&[0.5, 1.0], defined, repeated),
            ColumnWriter::ByteArrayColumnWriter(it) => {
                it.write_batch(&["ab".into(), "\"c\"".into()], defined, repeated)
            }
            _ => unreachable!("no schema has another type"),
        };
        written.and_then(|_| column.close()).unwrap();
    }
    group.close().unwrap();
    file.into_inner().unwrap()
}

fn files() -> Vec<Vec<u8>> {
    let plain = SCHEMAS.map(|it| [false, true].map(|new| file(it, Compression::UNCOMPRESSED, new)));
    let compressions = [
        Compression::SNAPPY,
        Compression::LZ4,
        Compression::LZ4_RAW,
        Compression::GZIP(Default::default()),
        Compression::ZSTD(Default::default()),
        Compression::BROTLI(Default::default()),
    ];
    plain.into_iter().flatten().chain(compressions.map(|it| file(SCHEMAS[0], it, false))).collect()
}

start_from!(files());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    allow(preview("bert", &settings("a.parquet", bytes)));
});
