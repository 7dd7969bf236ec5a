//! Checks the sizes in Parquet's pages, since `parquet` allocates what they say before it reads them.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};

use parquet::basic::{Compression, Encoding};
use parquet::column::page::Page;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::schema::types::ColumnDescriptor;

use super::thrift::{I32, STRUCT, bytes, read_struct, signed, skip, skip_value, varint};

/// The parts of a page's header, by their ids in Thrift.
const HEADER: i64 = 0;
const DATA: i64 = 5;
const DICTIONARY: i64 = 7;
const DATA_V2: i64 = 8;
/// The numbers of `DELTA_LENGTH_BYTE_ARRAY` and `DELTA_BYTE_ARRAY`.
const WITH_LENGTHS: [u64; 2] = [6, 7];

/// What the headers of a chunk's pages add up to.
#[derive(Default)]
pub(super) struct Pages {
    pub unpacked_bytes: u64,
    pub values: u64,
    /// How many texts are stored after a list of their lengths, which is unpacked whole.
    pub lengths: u64,
}

impl Pages {
    /// There are none if the headers do not fit the chunk.
    pub fn of(chunk: &ColumnChunkMetaData, file: &mut BufReader<File>) -> Option<Self> {
        let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset());
        let (mut at, size) = (u64::try_from(start).ok()?, chunk.compressed_size());
        let end = at + u64::try_from(size).ok()?;
        if end > file.get_ref().metadata().ok()?.len() {
            return None;
        }
        let mut pages = Self::default();
        while at < end {
            file.seek(SeekFrom::Start(at)).ok()?;
            let (mut rest, mut numbers) = (file.by_ref().take(end - at), HashMap::new());
            read_numbers(&mut rest, HEADER, &mut numbers)?;
            let number = |part, id| u32::try_from(*numbers.get(&(part, id))?).ok().map(u64::from);
            let (unpacked, stored) = (number(HEADER, 2)?, number(HEADER, 3)?);
            let is_plain = chunk.compression() == Compression::UNCOMPRESSED;
            let bytes = if is_plain { stored } else { unpacked };
            at = end - rest.limit().checked_sub(stored)?;
            pages.unpacked_bytes = pages.unpacked_bytes.saturating_add(bytes);
            let (values, encoding) = match number(HEADER, 1)? {
                0 => (number(DATA, 1)?, number(DATA, 2)?),
                3 => (number(DATA_V2, 1)?, number(DATA_V2, 4)?),
                // Each entry takes a byte at least, but for the two of booleans.
                2 if number(DICTIONARY, 1)? > bytes.max(2) => return None,
                _ => continue,
            };
            pages.values += values;
            pages.lengths += if WITH_LENGTHS.contains(&encoding) { values } else { 0 };
        }
        Some(pages)
    }
}

/// Notes the integers of a page's header and of its parts, by the part and their own id.
fn read_numbers(
    input: &mut impl Read,
    part: i64,
    numbers: &mut HashMap<(i64, i64), i64>,
) -> Option<()> {
    read_struct(input, &mut |input, id, kind| {
        match (kind, id) {
            (I32, 0..=DATA_V2) => drop(numbers.insert((part, id), signed(input)?)),
            (STRUCT, DATA..=DATA_V2) if part == HEADER => read_numbers(input, id, numbers)?,
            _ => skip_value(input, kind)?,
        }
        Some(())
    })
}

/// There is nothing if `page` lists more lengths than it has values.
pub(super) fn check_lengths(page: &Page, leaf: &ColumnDescriptor) -> Option<()> {
    let lists = match page.encoding() {
        Encoding::DELTA_LENGTH_BYTE_ARRAY => 1,
        Encoding::DELTA_BYTE_ARRAY => 2,
        _ => return Some(()),
    };
    let (input, values) = (&mut &page.buffer()[..], u64::from(page.num_values()));
    match *page {
        Page::DataPage { rep_level_encoding, def_level_encoding, .. } => {
            let highest = [leaf.max_rep_level(), leaf.max_def_level()];
            let levels = highest.into_iter().zip([rep_level_encoding, def_level_encoding]);
            for (highest, encoding) in levels.filter(|it| it.0 > 0) {
                let length = match encoding {
                    Encoding::RLE => u32::from_le_bytes(bytes(input)?).into(),
                    _ => (values * u64::from(highest.ilog2() + 1)).div_ceil(8),
                };
                skip(input, length)?;
            }
        }
        Page::DataPageV2 { rep_levels_byte_len, def_levels_byte_len, .. } => {
            skip(input, u64::from(rep_levels_byte_len) + u64::from(def_levels_byte_len))?
        }
        Page::DictionaryPage { .. } => return None,
    }
    for lists_left in (0..lists).rev() {
        // A page of nulls may end here.
        if input.is_empty() {
            break;
        }
        let (block, parts, count) = (varint(input)?, varint(input)?, varint(input)?);
        if count > values {
            return None;
        }
        if lists_left > 0 {
            skip_deltas(input, block.checked_div(parts).filter(|&it| it > 0)?, parts, count)?;
        }
    }
    Some(())
}

/// Passes over `count` numbers, of which all but the first are in blocks of so many `parts`.
fn skip_deltas(input: &mut &[u8], in_part: u64, parts: u64, count: u64) -> Option<()> {
    varint(input)?;
    let mut left = count.saturating_sub(1);
    while left > 0 {
        varint(input)?;
        for &bits in input.split_off(..usize::try_from(parts).ok()?)? {
            if left > 0 {
                skip(input, in_part.checked_mul(bits.into())? / 8)?;
            }
            left = left.saturating_sub(in_part);
        }
    }
    Some(())
}
