//! All that comes before the tensors' data. Numbers are little-endian.

use crate::Format;

const VERSION: u32 = 3;
/// Each tensor's data is filled up with zeros to a multiple of this many bytes.
pub const ALIGNMENT: usize = 32;

/// What a key may hold.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each is the type that it holds")]
pub enum Value {
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    Text(String),
    /// Its items are all of one type.
    List(Vec<Value>),
}

/// A tensor's record.
pub struct TensorInfo {
    /// Such as `blk.0.attn_q.weight`.
    pub name: String,
    /// With the rows first. The last size is a multiple of the format's block.
    pub shape: Vec<usize>,
    /// How its values are stored.
    pub format: Format,
}

impl TensorInfo {
    /// Of its data, without the filling.
    pub fn bytes(&self) -> usize {
        self.format.bytes_of(self.shape.iter().product())
    }
}

/// The start of a file, which the data of `tensors` follow in their order.
pub fn header(keys: &[(String, Value)], tensors: &[&TensorInfo]) -> Vec<u8> {
    let mut out = [*b"GGUF", VERSION.to_le_bytes()].concat();
    put_count(&mut out, tensors.len());
    put_count(&mut out, keys.len());
    for (key, value) in keys {
        put_text(&mut out, key);
        out.extend(value.code().to_le_bytes());
        value.put(&mut out);
    }
    let mut offset = 0;
    for tensor in tensors {
        put_text(&mut out, &tensor.name);
        out.extend((tensor.shape.len() as u32).to_le_bytes());
        tensor.shape.iter().rev().for_each(|&size| put_count(&mut out, size));
        out.extend((tensor.format as u32).to_le_bytes());
        put_count(&mut out, offset);
        offset += tensor.bytes().next_multiple_of(ALIGNMENT);
    }
    out.resize(out.len().next_multiple_of(ALIGNMENT), 0);
    out
}

fn put_count(out: &mut Vec<u8>, count: usize) {
    out.extend((count as u64).to_le_bytes());
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    put_count(out, text.len());
    out.extend(text.as_bytes());
}

impl Value {
    fn code(&self) -> u32 {
        match self {
            Self::U32(_) => 4,
            Self::I32(_) => 5,
            Self::F32(_) => 6,
            Self::Bool(_) => 7,
            Self::Text(_) => 8,
            Self::List(_) => 9,
        }
    }

    fn put(&self, out: &mut Vec<u8>) {
        match self {
            Self::U32(number) => out.extend(number.to_le_bytes()),
            Self::I32(number) => out.extend(number.to_le_bytes()),
            Self::F32(number) => out.extend(number.to_le_bytes()),
            Self::Bool(is_true) => out.push((*is_true).into()),
            Self::Text(text) => put_text(out, text),
            Self::List(items) => {
                let empty = Self::Text(String::new());
                out.extend(items.first().unwrap_or(&empty).code().to_le_bytes());
                put_count(out, items.len());
                items.iter().for_each(|item| item.put(out));
            }
        }
    }
}

impl From<usize> for Value {
    fn from(size: usize) -> Self {
        Self::U32(size.try_into().unwrap_or(u32::MAX))
    }
}

impl From<f64> for Value {
    fn from(number: f64) -> Self {
        Self::F32(number as f32)
    }
}

impl From<bool> for Value {
    fn from(is_true: bool) -> Self {
        Self::Bool(is_true)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl<T: Into<Value>> FromIterator<T> for Value {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        Self::List(items.into_iter().map(Into::into).collect())
    }
}
