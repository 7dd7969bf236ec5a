//! Writes parameters as one safetensors file.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use rushlight::{DType, Result, Tensor};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::{DTYPES, round_unbiased};
use crate::errors::cannot_write;

pub(crate) struct Entry {
    pub name: String,
    pub value: Tensor,
    /// The type in the file. A wider value is rounded to it without bias.
    pub dtype: DType,
}

impl Entry {
    pub fn exact((name, value): (String, Tensor)) -> Self {
        Self { name, dtype: value.dtype(), value }
    }
}

/// Computes, writes and drops each tensor in turn, which `safetensors`' own writer allows only for
/// sources that cannot fail.
pub(crate) fn write(path: &Path, tensors: Vec<Entry>) -> Result<()> {
    let mut end = 0;
    let entries = tensors.iter().map(|Entry { name, value, dtype }| {
        let (start, shape) = (end, value.shape().to_vec());
        end += value.numel() * dtype.size();
        let mut known = DTYPES.into_iter().chain([(DType::I64, Dtype::I64)]);
        let (_, dtype) = known.find(|it| it.0 == *dtype).expect("a weight or a count");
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
    for Entry { name, mut value, dtype } in tensors {
        if value.dtype() != dtype {
            value = round_unbiased(&value, dtype, &name)?;
        }
        file.write_all(&value.to_bytes()?).map_err(failed)?;
    }
    file.sync_all().map_err(failed)
}
