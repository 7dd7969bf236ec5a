//! Loads the weights that need no work on the device, on all cores and a piece at a time. Of a sharded
//! one, a rank reads only its share, unless it is rounded to four or eight bits.

use std::collections::BTreeMap;
use std::path::Path;

use half::{bf16, f16};
use rayon::prelude::*;
use rushlight::{DType, FourBit, Parameter, Result};

use super::checksums::Checksum;
use super::read::Weights;
use super::stored::{Form, Stored};
use super::unrounded::Unrounded;
use crate::errors::of_weight;

struct Source<'a> {
    name: &'a str,
    parameter: &'a Parameter,
    stored: &'a Stored,
    dtype: DType,
    /// Whether it goes into four bits.
    is_rounded: bool,
}

/// A parameter's stored type, its checksum, and if it went into FP8 the way back.
type Streamed = (DType, Checksum, Option<Unrounded>);

impl Weights {
    /// Fills those of `parameters` that are stored as they are held, but for their type.
    pub(super) fn stream<'a>(
        &self,
        parameters: &'a [(String, Parameter)],
        is_merged: impl Fn(&str) -> bool,
    ) -> Result<BTreeMap<&'a str, Streamed>> {
        let source = |(name, parameter): &'a (String, Parameter)| {
            let stored = self
                .get(name)
                .filter(|it| !it.is_packed() && !matches!(it.form, Form::ExpertsLast))?;
            let is_rounded = parameter.is_packed() && self.packs(name);
            let is_plain = !self.map.is_transposed(name) && (is_rounded || !is_merged(name));
            let dtype = stored.dtype()?;
            is_plain.then_some((&**name, Source { name, parameter, stored, dtype, is_rounded }))
        };
        let (sources, model) = (Vec::from_iter(parameters.iter().filter_map(source)), &self.model);
        let loaded = sources.par_iter().with_max_len(1).map(|(_, it)| it.load(model));
        let (mut checksums, unrounded): (Vec<_>, Vec<_>) = loaded.collect::<Result<_>>()?;
        let shares = sources.iter().map(|(_, it)| it).zip(&mut checksums);
        join(
            shares
                .filter(|(it, _)| {
                    !it.is_rounded && !it.parameter.is_fp8() && it.parameter.sharding().is_some()
                })
                .collect(),
        )?;
        Ok(sources
            .iter()
            .zip(checksums.into_iter().zip(unrounded))
            .map(|((name, it), (sum, unrounded))| (*name, (it.dtype, sum, unrounded)))
            .collect())
    }
}

/// Turns the checksum of each share into that of its whole.
fn join(shares: Vec<(&Source<'_>, &mut Checksum)>) -> Result<()> {
    let Some((Source { parameter, .. }, _)) = shares.first() else { return Ok(()) };
    let own = shares.iter().flat_map(|(source, checksum)| {
        checksum.as_numbers(source.parameter.own_range().len() * source.dtype.size())
    });
    let ranks = parameter.sharding().expect("it is sharded");
    let all = ranks.exchange(&Vec::from_iter(own), &parameter.device())?;
    for (number, (source, checksum)) in shares.into_iter().enumerate() {
        *checksum = Checksum::new(source.dtype);
        all.iter().for_each(|of_rank| checksum.append(of_rank.as_chunks().0[number]));
    }
    Ok(())
}

impl Source<'_> {
    fn load(&self, model: &Path) -> Result<(Checksum, Option<Unrounded>)> {
        if self.parameter.is_fp8() {
            let (unrounded, checksum) =
                Unrounded::load(self.stored, self.dtype, self.parameter, model)?;
            return Ok((checksum, Some(unrounded)));
        }
        let first = if self.is_rounded { 0 } else { self.parameter.own_range().start };
        let (mut checksum, mut offset) = (Checksum::new(self.dtype), first * self.dtype.size());
        let mut read = |piece: &mut [u8]| {
            self.stored.read_at(offset, piece)?;
            offset += piece.len();
            checksum.update(piece);
            Ok(())
        };
        let wanted = self.parameter.dtype();
        if self.is_rounded {
            // In the stored type, so that the type of a run does not change the codes.
            let values = FourBit::round_from(&self.parameter.shape(), self.dtype, read);
            self.parameter.pack(&values.map_err(|error| of_weight(model, self.name, error))?)?;
        } else if wanted == self.dtype {
            self.parameter.load_own_from(read)?;
        } else {
            let mut stored = Vec::new();
            self.parameter.load_own_from(|piece| {
                stored.resize(piece.len() / wanted.size() * self.dtype.size(), 0);
                read(&mut stored).map(|()| convert(&stored, self.dtype, piece, wanted))
            })?;
        }
        Ok((checksum, None))
    }
}

/// Doing this here takes none of the device's memory, and compiles no kernel.
fn convert(stored: &[u8], from: DType, into: &mut [u8], to: DType) {
    fn each<const N: usize>(
        stored: &[u8],
        into: &mut [u8],
        to: DType,
        read: impl Fn([u8; N]) -> f32,
    ) {
        let values = stored.as_chunks().0.iter().map(|&value| read(value));
        match to {
            DType::BF16 => fill(into, values.map(|it| bf16::from_f32(it).to_le_bytes())),
            DType::F16 => fill(into, values.map(|it| f16::from_f32(it).to_le_bytes())),
            _ => fill(into, values.map(f32::to_le_bytes)),
        }
    }
    fn fill<const N: usize>(into: &mut [u8], values: impl Iterator<Item = [u8; N]>) {
        into.as_chunks_mut().0.iter_mut().zip(values).for_each(|(place, value)| *place = value);
    }
    match from {
        DType::BF16 => each(stored, into, to, |it| bf16::from_le_bytes(it).to_f32()),
        DType::F16 => each(stored, into, to, |it| f16::from_le_bytes(it).to_f32()),
        _ => each(stored, into, to, f32::from_le_bytes),
    }
}
