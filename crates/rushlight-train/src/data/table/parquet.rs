//! Parquet, of which only the columns that are needed are unpacked.

use std::ops::ControlFlow;

use parquet::basic::{Compression, ConvertedType, Type as PhysicalType};
use parquet::errors::ParquetError;
use parquet::file::metadata::FileMetaData;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::{ColumnDescPtr, Type};
use rushlight::Result;
use serde_json::Value;

use super::{Row, Visit, Wanted, json_text, same_name, text_bytes};
use crate::data::file::{DataFile, Format};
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
        if metadata.file_metadata().num_rows() > 0 {
            let _no_more = visit(Row { number: 1, cells: cells.collect(), empty_before: 0 })?;
        }
        return Ok(());
    }

    let is_spare = |name: &str| {
        let may_be_text = |leaf: &ColumnDescPtr| match leaf.path().parts() {
            [top] => top == name,
            parts => parts[0] == name && leaf.physical_type() == PhysicalType::BYTE_ARRAY,
        };
        let leaves = metadata.file_metadata().schema_descr().columns();
        wanted.spare.contains(&name) && leaves.iter().any(may_be_text)
    };
    let is_needed =
        |name: &str| wanted.needed.iter().any(|it| same_name(it, name)) || is_spare(name);
    let mut unpacked = 0u64;
    for chunk in metadata.row_groups().iter().flat_map(|group| group.columns()) {
        if !chunk.column_path().parts().first().is_some_and(|name| is_needed(name)) {
            continue;
        }
        if chunk.compression() == Compression::LZO {
            return Err(
                file.refuse("LZO compression is not supported; save it with snappy or zstd")
            );
        }
        unpacked = unpacked.saturating_add(chunk.uncompressed_size().unsigned_abs());
    }
    if unpacked > limits::unpacked_bytes(file.bytes) {
        return Err(file.refuse(limits::expands_too_far()));
    }

    let fields =
        Vec::from_iter(schema.get_fields().iter().filter(|it| is_needed(it.name())).cloned());
    let classes = fields.iter().map(|field| names_in(file, metadata.file_metadata(), field.name()));
    let classes = Vec::from_iter(classes);
    let projection = Type::group_type_builder(schema.name()).with_fields(fields.clone());
    let rows = RowIter::from_file(Some(projection.build().map_err(damaged)?), &reader);
    for (row, number) in rows.map_err(damaged)?.with_batch_size(VALUES_AT_ONCE).zip(1..) {
        let cells =
            row.map_err(damaged)?.into_columns().into_iter().zip(fields.iter().zip(&classes));
        let cells = cells.map(|((name, field), (kind, classes))| {
            let refuse = |problem: String| file.at(number, format_args!("{name:?} {problem}"));
            let value = match field {
                Field::Bytes(_) => value(&field, kind),
                _ if file.is_version_1 => Ok(field.to_json_value()),
                _ => value(&field, kind).and_then(|value| named(value, classes)),
            };
            let value = match value {
                Err(_) if wanted.spare.contains(&&*name) => "bytes".into(),
                value => value.map_err(refuse)?,
            };
            if text_bytes(&value) > limits::ROW_BYTES {
                return Err(file.at(number, limits::row_too_long()));
            }
            Ok((name, value))
        });
        let cells = cells.collect::<Result<_>>()?;
        if let ControlFlow::Break(()) = visit(Row { number, cells, empty_before: 0 })? {
            break;
        }
    }
    Ok(())
}

/// The value that JSON would hold for a field of the type `kind`.
fn value(field: &Field, kind: &Type) -> Result<Value, String> {
    Ok(match field {
        Field::Str(text) if kind.get_basic_info().converted_type() == ConvertedType::JSON => {
            decoded(text, kind.name())
        }
        // Some writers do not mark their text as such.
        Field::Bytes(bytes) => bytes.as_utf8().map_err(|_| "holds bytes, not text")?.into(),
        Field::Group(group) => {
            // Each struct has the fields of all others, as null.
            let fields = group.get_column_iter().enumerate().filter(|(_, it)| *it.1 != Field::Null);
            let fields =
                fields.map(|(at, (name, field))| Ok((name, value(field, child(kind, at))?)));
            fields.collect::<Result<_, String>>()?
        }
        Field::ListInternal(list) => {
            let kind = element(kind);
            list.elements().iter().map(|field| value(field, kind)).collect::<Result<_, _>>()?
        }
        // Arrow makes a time of each JSON text that looks like one.
        Field::TimestampMillis(millis) if millis % 1000 == 0 => {
            let text = field.to_string();
            let mut parts = text.split([' ', '.']);
            match (parts.next().unwrap_or_default(), parts.next()) {
                (date, None | Some("00:00:00")) => date.into(),
                (date, Some(time)) => format!("{date}T{time}").into(),
            }
        }
        other => other.to_json_value(),
    })
}

/// `datasets` stores a text that happens to be JSON as it stands, and writes other values without
/// spaces. So the content `12` or `{"a": 1}` was a text.
fn decoded(text: &str, name: &str) -> Value {
    let Ok(value) = json_text::parse(text.as_bytes()) else { return text.into() };
    let was_text = match &value {
        Value::Number(_) | Value::Bool(_) => true,
        Value::Array(parts) => parts.first().is_none_or(|part| part["type"].is_null()),
        Value::Object(_) => text.contains("\": "),
        _ => false,
    };
    if was_text && ["content", "value"].contains(&name) { text.into() } else { value }
}

fn child(kind: &Type, at: usize) -> &Type {
    if kind.is_group() { kind.get_fields().get(at).map_or(kind, |child| child) } else { kind }
}

/// A list's elements are wrapped in a repeated group, except in the oldest files.
fn element(list: &Type) -> &Type {
    if list.get_basic_info().converted_type() != ConvertedType::LIST {
        return list;
    }
    let repeated = child(list, 0);
    let is_wrapper = repeated.is_group() && repeated.get_fields().len() == 1;
    if is_wrapper { child(repeated, 0) } else { repeated }
}

/// The name of the class that `value` numbers, if there are `classes`. -1 stands for none.
fn named(value: Value, classes: &[String]) -> Result<Value, String> {
    if let Value::Array(items) = value {
        return items.into_iter().map(|item| named(item, classes)).collect();
    }
    match value.as_i64() {
        None => Ok(value),
        Some(_) if classes.is_empty() => Ok(value),
        Some(-1) => Ok(Value::Null),
        Some(number) => match usize::try_from(number).ok().and_then(|at| classes.get(at)) {
            Some(name) => Ok(name.as_str().into()),
            None => Err(format!("is {number}, but the file names {} classes", classes.len())),
        },
    }
}

/// The names of the classes of a column that `datasets` wrote as a `ClassLabel`, or else none.
pub(crate) fn class_names(file: &DataFile, column: &str) -> Vec<String> {
    if file.format == Format::Parquet
        && let Ok(raw) = file.raw()
        && let Ok(reader) = SerializedFileReader::new(raw)
    {
        return names_in(file, reader.metadata().file_metadata(), column);
    }
    Vec::new()
}

fn names_in(file: &DataFile, metadata: &FileMetaData, column: &str) -> Vec<String> {
    let mut pairs = metadata.key_value_metadata().into_iter().flatten();
    let text = pairs.find(|pair| pair.key == "huggingface").and_then(|pair| pair.value.as_ref());
    let about: Value = text.and_then(|text| text.parse().ok()).unwrap_or_default();
    let feature = &about["info"]["features"][column];
    // Versions of `datasets` write a list of labels in either of these ways.
    let feature = feature.get("feature").or(feature.get(0)).unwrap_or(feature);
    if feature["_type"] != "ClassLabel" || file.is_version_1 {
        return Vec::new();
    }
    serde_json::from_value(feature["names"].clone()).unwrap_or_default()
}
