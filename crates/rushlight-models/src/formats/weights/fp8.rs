//! Weights that are stored in eight bits, with a scale for each block, each row or the whole. They are
//! widened as they are read.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use half::{bf16, f16};
use rushlight::Result;
use safetensors::Dtype;

use super::stored::Stored;
use crate::errors::{invalid, unsupported};

/// What follows a weight's name in that of its scales. Despite the first, both multiply it.
const SCALES: [&str; 2] = ["_scale_inv", "_scale"];
/// These serve only to round activations, which a widened model does not do.
const OF_ACTIVATIONS: [&str; 5] =
    [".activation_scale", ".input_scale", ".q_scale", ".k_scale", ".v_scale"];

/// Four bits of exponent and three of mantissa, with no infinity.
static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| {
    // Shifted into an f16, the exponent's bias is 15 and not 7.
    let value =
        |code: u16| 256.0 * f16::from_bits((code & 0x80) << 8 | (code & 0x7f) << 7).to_f32();
    std::array::from_fn(|code| if code & 0x7f == 0x7f { f32::NAN } else { value(code as u16) })
});
/// The high byte of an f16.
static E5M2: LazyLock<[f32; 256]> =
    LazyLock::new(|| std::array::from_fn(|code| f16::from_bits((code as u16) << 8).to_f32()));

pub(super) struct Scales {
    values: Vec<f32>,
    book: &'static [f32; 256],
    /// Of the weight.
    columns: usize,
    /// The rows and columns that share a scale.
    block: [usize; 2],
}

/// Makes one entry of each weight and its scales. `block` is what the config says.
pub(super) fn gather(
    tensors: &mut BTreeMap<String, Stored>,
    block: Option<[usize; 2]>,
) -> Result<()> {
    let is_narrow = |stored: &Stored| matches!(stored.info.dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2);
    let keys = Vec::from_iter(tensors.iter().filter(|it| is_narrow(it.1)).map(|it| it.0.clone()));
    if !keys.is_empty() {
        tensors.retain(|key, _| !OF_ACTIVATIONS.iter().any(|end| key.ends_with(end)));
    }
    for key in keys {
        let scales = SCALES.iter().find_map(|end| tensors.remove(&format!("{key}{end}")));
        if let Some((scales, weight)) = scales.zip(tensors.get_mut(&key)) {
            weight.scales = Some(Arc::new(Scales::read(weight, &scales, block)?));
        }
    }
    Ok(())
}

impl Scales {
    fn read(weight: &Stored, scales: &Stored, stated: Option<[usize; 2]>) -> Result<Self> {
        let (sizes, found) = (&weight.info.shape[..], &scales.info.shape[..]);
        let misfit = || {
            let problem = format_args!(
                "{} has the shape {found:?}, which does not fit its weight of {sizes:?} and config.json",
                scales.name
            );
            invalid(&scales.shard.path, problem)
        };
        let grid = match *found {
            [] => [1, 1],
            [rows] => [rows, 1],
            [rows, columns] => [rows, columns],
            _ => return Err(misfit()),
        };
        let &[rows, columns] = sizes else { return Err(misfit()) };
        let gives_grid = |block: &[usize; 2]| {
            !block.contains(&0) && [rows.div_ceil(block[0]), columns.div_ceil(block[1])] == grid
        };
        let even = [rows / grid[0].max(1), columns / grid[1].max(1)];
        let is_even = [even[0] * grid[0], even[1] * grid[1]] == [rows, columns];
        let block = match stated {
            Some(block) if gives_grid(&block) => block,
            _ if is_even && gives_grid(&even) => even,
            _ => return Err(misfit()),
        };

        let bytes = scales.bytes()?;
        let values = match scales.info.dtype {
            Dtype::F32 => bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)).collect(),
            Dtype::BF16 => {
                bytes.as_chunks().0.iter().map(|&it| bf16::from_le_bytes(it).to_f32()).collect()
            }
            Dtype::F16 => {
                bytes.as_chunks().0.iter().map(|&it| f16::from_le_bytes(it).to_f32()).collect()
            }
            Dtype::F8_E8M0 | Dtype::U8 => {
                bytes.iter().map(|&it| (f32::from(it) - 127.0).exp2()).collect()
            }
            other => {
                return Err(unsupported(
                    &scales.shard.path,
                    format_args!("{} has the type {other}", scales.name),
                ));
            }
        };
        let book = if weight.info.dtype == Dtype::F8_E4M3 { &*E4M3 } else { &*E5M2 };
        Ok(Self { values, book, columns, block })
    }

    /// Writes the f32 values of `codes`, which start at the weight's element `first`.
    pub fn widen(&self, mut first: usize, mut codes: &[u8], into: &mut [u8]) {
        let across = self.columns.div_ceil(self.block[1]);
        let mut into = into.as_chunks_mut().0.iter_mut();
        while !codes.is_empty() {
            let (row, column) = (first / self.columns, first % self.columns);
            let scale = self.values[row / self.block[0] * across + column / self.block[1]];
            let count = (self.block[1] - column % self.block[1])
                .min(self.columns - column)
                .min(codes.len());
            for (&code, place) in codes[..count].iter().zip(into.by_ref()) {
                *place = (self.book[usize::from(code)] * scale).to_le_bytes();
            }
            (first, codes) = (first + count, &codes[count..]);
        }
    }
}
