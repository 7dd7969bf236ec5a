//! The stored weights behind parameters that are held in FP8. An adapter is merged into those, so
//! that the saved model keeps none of the rounding.

use std::path::Path;

use rushlight::{DType, Device, Parameter, Result, Tensor};

use super::checksums::Checksum;
use super::stored::Stored;
use crate::errors::{invalid, of_weight};

#[derive(Clone)]
pub(crate) struct Unrounded {
    stored: Stored,
    dtype: DType,
    crc32: u32,
}

impl Unrounded {
    /// Rounds `stored`, which is read as `dtype`, into `parameter`.
    pub(super) fn load(
        stored: &Stored,
        dtype: DType,
        parameter: &Parameter,
        model: &Path,
    ) -> Result<(Self, Checksum)> {
        let bytes = stored.bytes()?;
        let (checksum, crc32) = (Checksum::of(&bytes, dtype), crc32fast::hash(&bytes));
        let values = Tensor::from_bytes(bytes, parameter.shape(), dtype, &parameter.device());
        parameter.pack_fp8(&values).map_err(|error| of_weight(model, &stored.name, error))?;
        Ok((Self { stored: stored.clone(), dtype, crc32 }, checksum))
    }

    pub fn read(&self, device: &Device) -> Result<Tensor> {
        let Stored { name, shard, info, .. } = &self.stored;
        let bytes = self.stored.bytes()?;
        if crc32fast::hash(&bytes) != self.crc32 {
            return Err(invalid(
                &shard.path,
                format_args!("{name} has changed since it was loaded"),
            ));
        }
        Ok(Tensor::from_bytes(bytes, &info.shape[..], self.dtype, device))
    }
}
