//! Parquet, of which only the columns that are needed are unpacked.

use std::ops::ControlFlow;

use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::Type;
use rushlight::Result;
use serde_json::Value;

use super::{Row, Visit, Wanted, text_bytes};
use crate::data::file::DataFile;
use crate::data::limits;

/// Values are unpacked this many at a time. Each may be a whole book.
const VALUES_AT_ONCE: usize = 64;

pub(super) fn read(file: &DataFile, wanted: Wanted<'_>, visit: Visit<'_>) -> Result<()> {
    let damaged = |error: ParquetError| {
        file.refuse(format_args!("the file is damaged, or is not Parquet ({error}); copy it again"))
    };
    let reader = SerializedFileReader::new(file.raw()?).map_err(damaged)?;
    let metadata = reader.metadata();
    let schema = metadata.file_metadata().schema();
    if wanted.needed.is_empty() {
        // Nothing is unpacked, but a list shows as one.
        let blank =
            |field: &Type| if field.is_group() { Value::Array(Vec::new()) } else { Value::Null };
        let cells = schema.get_fields().iter().map(|field| (field.name().to_owned(), blank(field)));
        let row = (metadata.file_metadata().num_rows() > 0).then(|| Row {
            number: 1,
            cells: cells.collect(),
            follows_empty: false,
        });
        return row.map_or(Ok(()), |row| visit(row).map(drop));
    }

    let mut unpacked = 0u64;
    for chunk in metadata.row_groups().iter().flat_map(|group| group.columns()) {
        if !chunk
            .column_path()
            .parts()
            .first()
            .is_some_and(|name| wanted.needed.contains(&name.as_str()))
        {
            continue;
        }
        use Compression::{GZIP, SNAPPY, UNCOMPRESSED, ZSTD};
        if !matches!(chunk.compression(), UNCOMPRESSED | SNAPPY | GZIP(_) | ZSTD(_)) {
            let codec = chunk.compression().to_string();
            let codec = codec.split('(').next().unwrap_or_default();
            return Err(file.refuse(format_args!(
                "{codec} compression is not supported; save it with snappy, zstd or gzip"
            )));
        }
        unpacked = unpacked.saturating_add(chunk.uncompressed_size().unsigned_abs());
    }
    if unpacked > limits::unpacked_bytes(file.bytes) {
        return Err(file.refuse(limits::expands_too_far()));
    }

    let fields = schema.get_fields().iter().filter(|field| wanted.needed.contains(&field.name()));
    let projection = Type::group_type_builder(schema.name()).with_fields(fields.cloned().collect());
    let rows = RowIter::from_file(Some(projection.build().map_err(damaged)?), &reader);
    for (row, number) in rows.map_err(damaged)?.with_batch_size(VALUES_AT_ONCE).zip(1..) {
        let cells = row.map_err(damaged)?.into_columns().into_iter().map(|(name, field)| {
            let value = match field {
                Field::Str(text) => text.into(),
                // Some writers do not mark their text as such.
                Field::Bytes(bytes) => match bytes.as_utf8() {
                    Ok(text) => text.into(),
                    Err(_) => {
                        return Err(file.at(number, format_args!("{name:?} holds bytes, not text")));
                    }
                },
                other => other.to_json_value(),
            };
            if text_bytes(&value) > limits::ROW_BYTES {
                return Err(file.at(number, limits::row_too_long()));
            }
            Ok((name, value))
        });
        let cells = cells.collect::<Result<_>>()?;
        if let ControlFlow::Break(()) = visit(Row { number, cells, follows_empty: false })? {
            break;
        }
    }
    Ok(())
}
