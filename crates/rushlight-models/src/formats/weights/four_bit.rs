//! Reads weights into four bits, whether they are stored so or rounded as they load.

use rushlight::{DType, FourBit, Parameter, Result};

use super::checksums::Checksum;
use super::experts::stacked;
use super::read::Weights;
use super::stored::{Form, Stored};
use crate::config::Packing;
use crate::errors::of_weight;

impl Weights {
    /// Whether the matrix `name` goes into four bits, if its parameter may hold those. What an
    /// adapter has trained whole, and what bitsandbytes has skipped, stays as it is.
    pub fn packs(&self, name: &str) -> bool {
        self.get(name).is_some_and(|stored| {
            stored.is_packed() || (self.packing == Packing::Rounded && !stored.is_from_adapter)
        })
    }

    /// Fills a parameter that [`packs`](Self::packs), and returns the type that its values had.
    pub(super) fn pack_into(&mut self, name: &str, parameter: &Parameter) -> Result<DType> {
        let values = match self.take_four_bit(name)? {
            Some(values) => values,
            None => {
                // In the stored type, so that the type of a run does not change the codes.
                let stored = self.take(name, &parameter.device())?;
                let rounded = FourBit::round(&self.map.turned(name, stored));
                rounded.map_err(|error| of_weight(&self.model, name, error))?
            }
        };
        parameter.pack(&values).map(|()| values.dtype)
    }

    /// Reads `name` if it is stored in four bits.
    pub(super) fn take_four_bit(&mut self, name: &str) -> Result<Option<FourBit>> {
        if !self.get(name).is_some_and(Stored::is_packed) {
            return Ok(None);
        }
        let key = self.map.key(name);
        let stored = self.tensors.remove(&key).expect("it was just found");
        let (is_frozen, mut number) = (!self.map.is_in_head(name), 0);
        let shape = self.map.stored_shape(name, &stored.info.shape);
        let values = read(&stored, &shape, &mut |bytes| {
            number += 1;
            self.checksums
                .add(Checksum::of(bytes, DType::U8), is_frozen.then(|| format!("{key}.{number}")));
        });
        values.map(Some)
    }
}

/// Reads a packed entry for a parameter of this `shape`, and shows each of its tensors' bytes to `seen`.
fn read(stored: &Stored, shape: &[usize], seen: &mut dyn FnMut(&[u8])) -> Result<FourBit> {
    match &stored.form {
        Form::Joined(parts) => stacked(
            stored,
            parts.iter().map(|part| read(part, &part.info.shape, seen)).collect::<Result<_>>()?,
        ),
        Form::Mxfp4(exponents) => {
            let (codes, exponents) = (stored.bytes()?, exponents.bytes()?);
            seen(&codes);
            seen(&exponents);
            FourBit::from_mxfp4(shape, codes, exponents)
                .map_err(|error| of_weight(&stored.shard.path, &stored.name, error))
        }
        _ => stored.parts.as_ref().expect("it is packed").read(stored, seen),
    }
}
