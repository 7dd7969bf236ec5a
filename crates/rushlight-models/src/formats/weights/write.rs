//! Writes parameters as one safetensors file.

use std::fs::File;
use std::io::Write;
use std::panic::resume_unwind;
use std::path::Path;
use std::sync::mpsc::sync_channel;
use std::thread;

use rushlight::{DType, Result, Tensor};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::DTYPES;
use crate::errors::cannot_write;
use crate::layers::token_table::Rows;

/// Bounds the time of the last sync, for which the other ranks of a sharded model wait.
const MOST_UNSYNCED_BYTES: usize = 1 << 30;

pub(crate) struct Entry {
    pub name: String,
    pub value: Tensor,
    /// What takes the place of some of its rows. The host puts them in, so that no table is copied.
    pub rows: Option<Rows>,
    /// Whether it is more than a parameter as it lies.
    pub is_computed: bool,
    /// If present, it gives the true value, and `value` is only like that.
    pub later: Option<Box<dyn FnOnce() -> Result<Tensor>>>,
}

/// A tensor as a file holds it, whose bytes are made when their turn comes.
pub(crate) struct Raw {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// If it is stored as several matrices of one size, their names.
    pub parts: Vec<String>,
    pub bytes: Box<dyn FnOnce() -> Result<Vec<u8>>>,
}

impl From<Entry> for Raw {
    fn from(entry: Entry) -> Self {
        let mut known = DTYPES.into_iter().chain([(DType::I64, Dtype::I64)]);
        let (_, dtype) = known.find(|it| it.0 == entry.value.dtype()).expect("a weight or a count");
        let (name, shape) = (entry.name.clone(), entry.value.shape().to_vec());
        Raw { name, dtype, shape, parts: Vec::new(), bytes: Box::new(|| entry.into_bytes()) }
    }
}

impl Entry {
    pub fn exact((name, value): (String, Tensor)) -> Self {
        Self { name, value, rows: None, is_computed: false, later: None }
    }

    fn into_bytes(self) -> Result<Vec<u8>> {
        if let Some(later) = self.later {
            return later()?.to_bytes();
        }
        let mut bytes = self.value.to_bytes()?;
        if let Some(Rows { ids, values }) = self.rows {
            let width = bytes.len() / self.value.size(0);
            for (id, row) in ids.into_iter().zip(values.to_bytes()?.chunks(width)) {
                bytes[id as usize * width..][..width].copy_from_slice(row);
            }
        }
        Ok(bytes)
    }
}

/// Computes, writes and drops each tensor in turn, which `safetensors`' own writer allows only for
/// sources that cannot fail.
pub(crate) fn write(path: &Path, tensors: Vec<Raw>) -> Result<()> {
    let mut end = 0;
    let listed = tensors.iter().flat_map(|Raw { name, dtype, shape, parts, .. }| match shape[..] {
        [count, rows, cols] if !parts.is_empty() => Vec::from_iter(
            parts.iter().map(|part| (part, *dtype, vec![count * rows / parts.len(), cols])),
        ),
        _ => vec![(name, *dtype, shape.clone())],
    });
    let entries = listed.map(|(name, dtype, shape)| {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        (name.clone(), TensorInfo { dtype, shape, data_offsets: (start, end) })
    });
    let format = [("format".to_owned(), "pt".to_owned())].into();
    let header = Metadata::new(Some(format), entries.collect())
        .map_err(|error| cannot_write(path, error))?;
    let mut header = serde_json::to_vec(&header).map_err(|error| cannot_write(path, error))?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let failed = |error| cannot_write(path, error);
    let mut file = File::create(path).map_err(failed)?;
    file.write_all(&(header.len() as u64).to_le_bytes()).map_err(failed)?;
    file.write_all(&header).map_err(failed)?;
    // The disk takes each tensor while the next one is computed and crosses the bus.
    let (sender, receiver) = sync_channel::<Vec<u8>>(0);
    thread::scope(|scope| {
        let writer = thread::Builder::new().spawn_scoped(scope, move || {
            let mut unsynced = 0;
            for bytes in receiver {
                file.write_all(&bytes)?;
                unsynced += bytes.len();
                if unsynced > MOST_UNSYNCED_BYTES {
                    file.sync_data()?;
                    unsynced = 0;
                }
            }
            file.sync_all()
        });
        let writer = writer.map_err(failed)?;
        for entry in tensors {
            if sender.send((entry.bytes)()?).is_err() {
                break;
            }
        }
        drop(sender);
        writer.join().unwrap_or_else(|panic| resume_unwind(panic)).map_err(failed)
    })
}
