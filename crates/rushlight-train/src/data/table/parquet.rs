//! Parquet, of which only the columns that are needed are unpacked.

use std::collections::HashSet;
use std::fmt::Display;
use std::fs::File;
use std::io::BufReader;
use std::ops::ControlFlow;

use parquet::basic::{Compression, ConvertedType, Type as PhysicalType};
use parquet::file::metadata::{FileMetaData, ParquetMetaData};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::record::reader::RowIter;
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor, Type};
use rushlight::{Error, Result};
use rushlight_models::catch_panic;
use serde_json::Value;

use super::parquet_pages::{Pages, check_lengths};
use super::parquet_schema::SchemaSize;
use super::{Row, Visit, Wanted, json_text, same_name};
use crate::data::file::{DataFile, Format};
use crate::data::limits;

/// Values are unpacked this many at a time. Each may be a whole book.
const VALUES_AT_ONCE: usize = 64;

pub(super) fn read(file: &DataFile, wanted: Wanted<'_>, visit: Visit<'_>) -> Result<()> {
    let reader = open(file)?;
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

    let spare = HashSet::<_>::from_iter(wanted.spare.iter().copied());
    let may_be_text = |leaf: &&ColumnDescPtr| {
        leaf.path().parts().len() == 1 || leaf.physical_type() == PhysicalType::BYTE_ARRAY
    };
    let leaves = metadata.file_metadata().schema_descr().columns().iter();
    let texts = HashSet::<_>::from_iter(leaves.filter(may_be_text).map(|leaf| column_of(leaf)));
    let is_read = |name: &str| {
        wanted.needed.iter().any(|it| same_name(it, name))
            || (spare.contains(name) && texts.contains(name))
    };
    let fields =
        Vec::from_iter(schema.get_fields().iter().filter(|it| is_read(it.name())).cloned());
    let columns = fields.iter().map(|field| field.name()).collect();
    check_stated_sizes(file, metadata, &columns)?;
    check_pages(file, &reader, &columns)?;

    let features = features(file, metadata.file_metadata());
    let classes = Vec::from_iter(fields.iter().map(|field| names_in(&features[field.name()])));
    let projection = Type::group_type_builder(schema.name()).with_fields(fields.clone());
    let rows = parse(file, || RowIter::from_file(Some(projection.build()?), &reader))?;
    let mut rows = rows.with_batch_size(VALUES_AT_ONCE);
    for number in 1.. {
        let Some(row) = parse(file, || rows.next().transpose())? else { break };
        let cells = row.into_columns().into_iter().zip(fields.iter().zip(&classes));
        let cells = cells.map(|((name, field), (kind, classes))| {
            let refuse = |problem: String| file.at(number, format_args!("{name:?} {problem}"));
            let value = catch_panic(|| match field {
                Field::Bytes(_) => value(&field, kind),
                _ if file.is_version_1 => Ok(field.to_json_value()),
                _ => value(&field, kind).and_then(|value| named(value, classes)),
            });
            let unreadable = |cause| Err(format!("holds a value that cannot be read ({cause})"));
            let value = match value.unwrap_or_else(unreadable) {
                Err(_) if spare.contains(&*name) => "bytes".into(),
                value => value.map_err(refuse)?,
            };
            Ok((name, value))
        });
        let cells = cells.collect::<Result<_>>()?;
        if let ControlFlow::Break(()) = visit(Row { number, cells, empty_before: 0 })? {
            break;
        }
    }
    Ok(())
}

fn open(file: &DataFile) -> Result<SerializedFileReader<File>> {
    let raw = file.raw()?;
    let SchemaSize { depth, path_bytes } = SchemaSize::of(&raw);
    if depth > limits::NESTING {
        let most = limits::NESTING;
        return Err(file.refuse(format_args!("its columns are nested more than {most} deep")));
    }
    if path_bytes > limits::PATHS_BYTES {
        let most = limits::PATHS_BYTES >> 20;
        return Err(file.refuse(format_args!("the names of its columns take more than {most} MiB")));
    }
    parse(file, || SerializedFileReader::new(raw))
}

fn parse<T>(file: &DataFile, step: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T> {
    catch_panic(step).map_err(|cause| damaged(file, cause))?.map_err(|error| damaged(file, error))
}

fn damaged(file: &DataFile, cause: impl Display) -> Error {
    file.refuse(format_args!("the file is damaged, or is not Parquet ({cause}); copy it again"))
}

/// The name of the table's column that holds `leaf`.
fn column_of(leaf: &ColumnDescriptor) -> &str {
    leaf.path().parts().first().map_or("", String::as_str)
}

/// Refuses what the file says of `columns` itself, since a row is in memory before it can be measured.
fn check_stated_sizes(
    file: &DataFile,
    metadata: &ParquetMetaData,
    columns: &HashSet<&str>,
) -> Result<()> {
    let mut left = limits::unpacked_bytes(file.bytes);
    for (group, number) in metadata.row_groups().iter().zip(1..) {
        for chunk in group.columns() {
            let (leaf, name) = (chunk.column_descr(), column_of(chunk.column_descr()));
            if !columns.contains(name) {
                continue;
            }
            if chunk.compression() == Compression::LZO {
                return Err(
                    file.refuse("LZO compression is not supported; save it with snappy or zstd")
                );
            }
            let refuse =
                |problem| file.refuse(format_args!("{name:?} in row group {number}: {problem}"));
            // A dictionary or a run holds any number of values in a few bytes.
            let items = if leaf.max_rep_level() > 0 { chunk.num_values() } else { 0 };
            if items / group.num_rows().max(1) > limits::ROW_BYTES as i64 {
                return Err(refuse(limits::row_too_long()));
            }
            // A text that repeats counts once, since real data has a long system prompt in every row.
            let bytes = chunk.uncompressed_size().max(items).unsigned_abs();
            left = left.checked_sub(bytes).ok_or_else(|| refuse(limits::expands_too_far()))?;
        }
    }
    Ok(())
}

/// Holds the pages of `columns` to what the file has said of them, and to the same limit.
fn check_pages(file: &DataFile, reader: &dyn FileReader, columns: &HashSet<&str>) -> Result<()> {
    let (mut raw, mut left) = (BufReader::new(file.raw()?), limits::unpacked_bytes(file.bytes));
    for (index, group) in reader.metadata().row_groups().iter().enumerate() {
        for (at, chunk) in group.columns().iter().enumerate() {
            let (leaf, name) = (chunk.column_descr(), column_of(chunk.column_descr()));
            if !columns.contains(name) {
                continue;
            }
            let place = || format!("{name:?} in row group {}", index + 1);
            let unfit = || damaged(file, format_args!("the pages of {} do not add up", place()));
            let due = group.num_rows()..=chunk.num_values();
            let pages = Pages::of(chunk, &mut raw).filter(|it| due.contains(&(it.values as i64)));
            let Pages { unpacked_bytes, lengths, .. } = pages.ok_or_else(unfit)?;
            left = left.checked_sub(unpacked_bytes.max(lengths)).ok_or_else(|| {
                file.refuse(format_args!("{}: {}", place(), limits::expands_too_far()))
            })?;
            if lengths > 0 {
                let mut pages =
                    parse(file, || reader.get_row_group(index)?.get_column_page_reader(at))?;
                while let Some(page) = parse(file, || pages.get_next_page())? {
                    check_lengths(&page, leaf).ok_or_else(unfit)?;
                }
            }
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
        && let Ok(reader) = open(file)
    {
        return names_in(&features(file, reader.metadata().file_metadata())[column]);
    }
    Vec::new()
}

/// What `datasets` says of each column. A run of version 1 began without that.
fn features(file: &DataFile, metadata: &FileMetaData) -> Value {
    let mut pairs = metadata.key_value_metadata().into_iter().flatten();
    let text = pairs.find(|pair| pair.key == "huggingface").and_then(|pair| pair.value.as_ref());
    let about: Value = text.and_then(|text| text.parse().ok()).unwrap_or_default();
    if file.is_version_1 { Value::Null } else { about["info"]["features"].clone() }
}

fn names_in(feature: &Value) -> Vec<String> {
    // Versions of `datasets` write a list of labels in either of these ways.
    let feature = feature.get("feature").or(feature.get(0)).unwrap_or(feature);
    if feature["_type"] != "ClassLabel" {
        return Vec::new();
    }
    serde_json::from_value(feature["names"].clone()).unwrap_or_default()
}
