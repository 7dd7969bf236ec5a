//! Writes parameters as one safetensors file.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use rushlight::{DType, Parameter, Result};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::WEIGHTS;
use crate::decoder::Storage;
use crate::errors::cannot_write;

/// Writes f32 weights into `folder`. The host holds one tensor at a time, which `safetensors`' own
/// writer allows only for sources that cannot fail.
pub(crate) fn write(
    folder: &Path,
    parameters: &[(String, Parameter)],
    storage: &Storage,
) -> Result<()> {
    let path = folder.join(WEIGHTS);
    let mut end = 0;
    let entries = parameters.iter().map(|(name, parameter)| {
        let (start, shape) = (end, storage.stored_shape(name, parameter));
        end += shape.iter().product::<usize>() * DType::F32.size();
        (name.clone(), TensorInfo { dtype: Dtype::F32, shape, data_offsets: (start, end) })
    });
    let format = [("format".to_owned(), "pt".to_owned())].into();
    let header = Metadata::new(Some(format), entries.collect())
        .map_err(|error| cannot_write(&path, error))?;
    let mut header = serde_json::to_vec(&header).map_err(|error| cannot_write(&path, error))?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let failed = |error| cannot_write(&path, error);
    let mut file = File::create(&path).map_err(failed)?;
    file.write_all(&(header.len() as u64).to_le_bytes()).map_err(failed)?;
    file.write_all(&header).map_err(failed)?;
    for (name, parameter) in parameters {
        let value = parameter.tensor().detach().to(DType::F32);
        let stored = if storage.is_transposed(name) { value.t() } else { value };
        file.write_all(&stored.to_bytes()?).map_err(failed)?;
    }
    file.sync_all().map_err(failed)
}
