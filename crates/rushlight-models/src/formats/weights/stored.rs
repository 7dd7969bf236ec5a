//! One weight in a model's files, which may be several tensors there.

use std::sync::Arc;

use rushlight::{DType, Result};
use safetensors::tensor::TensorInfo;

use super::bitsandbytes::Parts;
use super::fp8::Scales;
use super::{DTYPES, Shard};

#[derive(Clone)]
pub(super) struct Stored {
    pub name: String,
    pub shard: Arc<Shard>,
    pub info: TensorInfo,
    pub is_from_adapter: bool,
    /// If it is stored in four bits.
    pub parts: Option<Arc<Parts>>,
    /// If it is stored in eight. It is then read as f32.
    pub scales: Option<Arc<Scales>>,
    pub form: Form,
}

/// How an entry with a matrix for each expert differs from its parameter.
#[derive(Clone)]
pub(super) enum Form {
    Plain,
    /// It is these entries, end to end. Its other fields are those of the first, but for the shape.
    Joined(Arc<[Stored]>),
    /// It is the codes for these exponents.
    Mxfp4(Arc<Stored>),
    /// Its first dimension comes last.
    ExpertsLast,
}

impl Stored {
    pub fn is_packed(&self) -> bool {
        self.parts.is_some() || matches!(self.form, Form::Mxfp4(_))
    }

    fn length(&self) -> usize {
        let (start, end) = self.info.data_offsets;
        match &self.form {
            Form::Joined(parts) => parts.iter().map(Stored::length).sum(),
            _ if self.scales.is_some() => (end - start) * DType::F32.size(),
            _ => end - start,
        }
    }

    pub fn bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = self.shard.room_for(self.length())?;
        self.read_at(0, &mut bytes).map(|()| bytes)
    }

    /// Fills `piece` with whole elements, from an `offset` into its [`bytes`](Self::bytes).
    pub fn read_at(&self, mut offset: usize, mut piece: &mut [u8]) -> Result<()> {
        if let Form::Joined(parts) = &self.form {
            let each = parts[0].length();
            while !piece.is_empty() {
                let (own, rest) = piece.split_at_mut(piece.len().min(each - offset % each));
                parts[offset / each].read_at(offset % each, own)?;
                (offset, piece) = (offset + own.len(), rest);
            }
            return Ok(());
        }
        let start = self.info.data_offsets.0;
        let Some(scales) = &self.scales else { return self.shard.read_at(start + offset, piece) };
        let first = offset / DType::F32.size();
        let mut codes = vec![0; piece.len() / DType::F32.size()];
        self.shard.read_at(start + first, &mut codes).map(|()| scales.widen(first, &codes, piece))
    }

    /// The type that it is read in, if that is one of the floats.
    pub fn dtype(&self) -> Option<DType> {
        if self.scales.is_some() {
            return Some(DType::F32);
        }
        DTYPES.iter().find(|(_, stored)| *stored == self.info.dtype).map(|&(dtype, _)| dtype)
    }
}
