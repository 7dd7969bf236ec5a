//! Reads weights into four bits, whether they are stored so or rounded as they load.

use rushlight::{DType, FourBit, Parameter, Result};

use super::checksums::Checksum;
use super::read::Weights;
use super::streamed::of_weight;
use crate::config::Packing;

impl Weights {
    /// Whether the matrix `name` goes into four bits, if its parameter may hold those. What an
    /// adapter has trained whole, and what bitsandbytes has skipped, stays as it is.
    pub fn packs(&self, name: &str) -> bool {
        self.get(name).is_some_and(|stored| {
            stored.parts.is_some() || (self.packing == Packing::Rounded && !stored.is_from_adapter)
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
        let Some(parts) = self.get(name).and_then(|stored| stored.parts.clone()) else {
            return Ok(None);
        };
        let key = self.map.key(name);
        let stored = self.tensors.remove(&key).expect("it was just found");
        let (is_frozen, mut number) = (!self.map.is_in_head(name), 0);
        let values = parts.read(&stored, |bytes| {
            number += 1;
            self.checksums
                .add(Checksum::of(bytes, DType::U8), is_frozen.then(|| format!("{key}.{number}")));
        });
        values.map(Some)
    }
}
