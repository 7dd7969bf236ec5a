//! Frozen weights in four bits, laid out as bitsandbytes lays them out.

mod rounding;

pub(crate) use self::rounding::{BLOCK as NF4_BLOCK, GROUP as SCALES_IN_GROUP, NF4};
use crate::error::invalid;
use crate::{DType, Result};

/// Values in four bits each, on the host. [`Parameter::pack`](crate::Parameter::pack) puts them on
/// a device.
///
/// In row-major order, the values fall into blocks. Each is an entry of `book` times the scale of
/// its block, rounded to `dtype`.
///
/// ```
/// use rushlight::{FourBit, prelude::*};
///
/// let device = Device::cpu()?;
/// let layer = Linear::without_bias(64, 8, &device)?;
/// layer.weight().pack(&FourBit::round(&layer.weight().tensor())?)?;
/// assert_eq!(layer.forward(&Tensor::randn([3, 64], &device)).shape(), [3, 8]);
/// assert!(!layer.weight().is_trainable());
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct FourBit {
    /// The shape that the values fill.
    pub shape: Vec<usize>,
    /// The float type that they had before they were rounded to four bits.
    pub dtype: DType,
    /// Two places in `book` to a byte, the first in its high bits.
    pub codes: Vec<u8>,
    /// What the codes stand for.
    pub book: [f32; 16],
    /// The number of values in a block, which is a multiple of 4.
    pub block: usize,
    /// The scale of each block.
    pub scales: BlockScales,
}

/// The scales of a [`FourBit`].
#[derive(Clone, Debug, PartialEq)]
pub enum BlockScales {
    /// One number for each block.
    Plain(Vec<f32>),
    /// A byte for each block, whose scale is `book[codes[block]] * scales[block / group] + offset`.
    #[allow(missing_docs)]
    Nested { codes: Vec<u8>, book: Box<[f32; 256]>, group: usize, scales: Vec<f32>, offset: f32 },
}

impl FourBit {
    /// The values in a block of MXFP4.
    pub const MXFP4_BLOCK: usize = 32;

    /// Values in MXFP4, as gpt-oss has them. Each byte of `codes` holds two E2M1 floats, the first in its
    /// low bits, and each block is scaled by 2 to the power of its entry in `exponents` less 127.
    pub fn from_mxfp4(shape: &[usize], mut codes: Vec<u8>, exponents: Vec<u8>) -> Result<FourBit> {
        const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
        if exponents.contains(&u8::MAX) {
            return Err(invalid("a scale in MXFP4 is not a number"));
        }
        codes.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
        let power = |code: usize| 2f64.powi(code.min(254) as i32 - 127) as f32;
        let (book, group) = (Box::new(std::array::from_fn(power)), rounding::GROUP);
        let scales = vec![1.0; exponents.len().div_ceil(group)];
        let values = FourBit {
            shape: shape.to_vec(),
            dtype: DType::BF16,
            codes,
            book: std::array::from_fn(|code| {
                MAGNITUDES[code % 8] * if code < 8 { 1.0 } else { -1.0 }
            }),
            block: FourBit::MXFP4_BLOCK,
            scales: BlockScales::Nested { codes: exponents, book, group, scales, offset: 0.0 },
        };
        values.check().map(|()| values)
    }

    /// Fails unless the parts fit each other.
    pub fn check(&self) -> Result<()> {
        let require = |what: &str, found: usize, needed: usize| {
            if found == needed {
                return Ok(());
            }
            let shape = &self.shape;
            Err(invalid(format!("{shape:?} in four bits needs {needed} {what}, not {found}")))
        };
        if !self.dtype.is_float() {
            return Err(invalid(format!("four bits hold floats, not {}", self.dtype)));
        }
        if !(4..=LARGEST_BLOCK).contains(&self.block) || !self.block.is_multiple_of(4) {
            let block = self.block;
            return Err(invalid(format!(
                "a block's size is a multiple of 4 up to {LARGEST_BLOCK}, not {block}"
            )));
        }
        let count = self.shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
        require("bytes of codes", self.codes.len(), count.div_ceil(2))?;
        let blocks = count.div_ceil(self.block);
        match &self.scales {
            BlockScales::Plain(scales) => require("scales", scales.len(), blocks),
            BlockScales::Nested { group, .. } if !(1..=LARGEST_BLOCK).contains(group) => {
                Err(invalid(format!("a group has 1 to {LARGEST_BLOCK} scales, not {group}")))
            }
            BlockScales::Nested { codes, group, scales, .. } => {
                require("scales", codes.len(), blocks)?;
                require("nested scales", scales.len(), blocks.div_ceil(*group))
            }
        }
    }
}

/// The largest that bitsandbytes has. It bounds the padding of the last block and group.
const LARGEST_BLOCK: usize = 4096;
