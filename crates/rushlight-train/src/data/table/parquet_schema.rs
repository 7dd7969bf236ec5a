//! Measures Parquet's schema before it is built. `parquet` recurses once for each level, and gives
//! each leaf a copy of all the names above it.

use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};

use super::thrift::{self, BINARY, I32, LIST};
use crate::data::limits;

/// The ids in Thrift of the footer's schema, and of two fields of its elements.
const SCHEMA: i64 = 2;
const NAME: i64 = 4;
const CHILDREN: i64 = 5;
/// The footer's length and the four letters that end the file.
const TAIL_BYTES: i64 = 8;

#[derive(Default)]
pub(super) struct SchemaSize {
    /// The most groups around one element, with the root. It is not counted past the limit.
    pub depth: usize,
    /// Of all the leaves' paths.
    pub path_bytes: u64,
}

struct OpenGroup {
    children_left: i64,
    path_bytes: u64,
}

impl SchemaSize {
    /// It measures as far as the footer can be read, and leaves it to `parquet` to name any damage.
    pub fn of(file: &File) -> Self {
        let mut size = Self::default();
        size.measure_footer(&mut BufReader::new(file));
        size
    }

    fn measure_footer(&mut self, file: &mut BufReader<&File>) -> Option<()> {
        file.seek(SeekFrom::End(-TAIL_BYTES)).ok()?;
        let length = u32::from_le_bytes(thrift::bytes(file)?);
        file.seek(SeekFrom::End(-TAIL_BYTES - i64::from(length))).ok()?;
        thrift::read_struct(file, &mut |input, id, kind| match (id, kind) {
            (SCHEMA, LIST) => {
                self.measure_elements(input);
                // The rest is mostly row groups, and `parquet` passes over any second schema.
                None
            }
            _ => thrift::skip_value(input, kind),
        })
    }

    /// The list has each group before its children.
    fn measure_elements(&mut self, input: &mut impl Read) -> Option<()> {
        let mut open = Vec::<OpenGroup>::new();
        for _ in 0..thrift::list_header(input)?.0 {
            let (name_bytes, children) = read_element(input)?;
            self.depth = self.depth.max(open.len());
            if self.depth > limits::NESTING {
                return None;
            }
            let mut path_bytes = name_bytes + size_of::<String>() as u64;
            if let Some(parent) = open.last_mut() {
                parent.children_left -= 1;
                path_bytes += parent.path_bytes;
            }
            if children > 0 {
                open.push(OpenGroup { children_left: children, path_bytes });
            } else {
                self.path_bytes = self.path_bytes.saturating_add(path_bytes);
                while open.pop_if(|group| group.children_left == 0).is_some() {}
            }
        }
        Some(())
    }
}

/// The length of an element's name, and the number of its children.
fn read_element(input: &mut impl Read) -> Option<(u64, i64)> {
    let (mut name_bytes, mut children) = (0, 0);
    thrift::read_struct(input, &mut |input, id, kind| {
        match (id, kind) {
            (NAME, BINARY) => {
                name_bytes = thrift::varint(input)?;
                thrift::skip(input, name_bytes)?;
            }
            (CHILDREN, I32) => children = thrift::signed(input)?,
            _ => thrift::skip_value(input, kind)?,
        }
        Some(())
    })?;
    Some((name_bytes, children))
}
