//! Passes over Thrift's compact protocol, in which Parquet has its footer and its pages' headers.
//! A function gives nothing if its input is cut short or is not Thrift.

use std::io::{self, Read};

/// The kinds of values that are read, and not only skipped.
pub(super) const I32: u8 = 5;
pub(super) const BINARY: u8 = 8;
pub(super) const LIST: u8 = 9;
pub(super) const STRUCT: u8 = 12;
const DEEPEST: usize = 8;

/// Has `read_value` take each field of a struct, by its id and its kind. Booleans are left out.
pub(super) fn read_struct<R: Read>(
    input: &mut R,
    read_value: &mut dyn FnMut(&mut R, i64, u8) -> Option<()>,
) -> Option<()> {
    let mut id = 0i64;
    loop {
        let (step, kind) = nibbles(input)?;
        if kind == 0 {
            return Some(());
        }
        id = if step == 0 { signed(input)? } else { id.checked_add(step.into())? };
        if kind > 2 {
            read_value(input, id, kind)?;
        }
    }
}

/// The number of a list's items, and their kind.
pub(super) fn list_header(input: &mut impl Read) -> Option<(u64, u8)> {
    let (count, kind) = nibbles(input)?;
    Some((if count == 15 { varint(input)? } else { count.into() }, kind))
}

pub(super) fn skip_value(input: &mut impl Read, kind: u8) -> Option<()> {
    skip_nested(input, kind, 0)
}

fn skip_nested(input: &mut impl Read, kind: u8, depth: usize) -> Option<()> {
    match kind {
        _ if depth > DEEPEST => None,
        1..=3 => skip(input, 1),
        4..=6 => varint(input).map(drop),
        7 => skip(input, 8),
        BINARY => varint(input).and_then(|length| skip(input, length)),
        LIST | 10 => {
            let (count, kind) = list_header(input)?;
            (0..count).try_for_each(|_| skip_nested(input, kind, depth + 1))
        }
        STRUCT => read_struct(input, &mut |input, _, kind| skip_nested(input, kind, depth + 1)),
        _ => None,
    }
}

pub(super) fn bytes<const N: usize>(input: &mut impl Read) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).ok().map(|()| bytes)
}

fn nibbles(input: &mut impl Read) -> Option<(u8, u8)> {
    bytes(input).map(|[byte]| (byte >> 4, byte & 15))
}

pub(super) fn skip(input: &mut impl Read, count: u64) -> Option<()> {
    (io::copy(&mut input.take(count), &mut io::sink()).ok()? == count).then_some(())
}

pub(super) fn varint(input: &mut impl Read) -> Option<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let [byte] = bytes(input)?;
        number |= u64::from(byte & 127) << shift;
        if byte < 128 {
            return Some(number);
        }
    }
    None
}

pub(super) fn signed(input: &mut impl Read) -> Option<i64> {
    varint(input).map(|it| (it >> 1) as i64 ^ -((it & 1) as i64))
}
