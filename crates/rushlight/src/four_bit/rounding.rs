//! Rounds values to NF4 with nested scales. The host does it, so that no device changes a bit.

use half::{bf16, f16};

use super::{BlockScales, FourBit};
use crate::error::invalid;
use crate::{DType, Result, Tensor};

pub(crate) const BLOCK: usize = 64;
pub(crate) const GROUP: usize = 256;
/// Fewer blocks are not worth a thread.
const BLOCKS_FOR_A_THREAD: usize = 4096;

/// Quantiles of the normal distribution, from the QLoRA paper.
pub(crate) const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

impl FourBit {
    /// Rounds `values` to NF4, in blocks of 64 whose scales are nested in groups of 256. That takes
    /// 4.13 bits for each. A value that is not finite is an error.
    ///
    /// # Panics
    /// If `values` is not of a float type.
    #[track_caller]
    pub fn round(values: &Tensor) -> Result<FourBit> {
        values.check_float("rounding to four bits");
        let bytes = values.shared_bytes()?;
        let (count, dtype) = (values.numel(), values.dtype());
        let mut codes = vec![0; count.div_ceil(BLOCK) * BLOCK / 2];
        let mut scales = vec![0.0; count.div_ceil(BLOCK)];

        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let share = scales.len().div_ceil(threads).max(BLOCKS_FOR_A_THREAD);
        let mut shares = (bytes.chunks(share * BLOCK * dtype.size()))
            .zip(codes.chunks_mut(share * BLOCK / 2))
            .zip(scales.chunks_mut(share))
            .map(|((bytes, codes), scales)| move || round_blocks(bytes, dtype, codes, scales));
        std::thread::scope(|scope| {
            let own = shares.next();
            shares.for_each(|other| drop(scope.spawn(other)));
            if let Some(mut own) = own {
                own();
            }
        });
        FourBit::of_blocks(values.shape(), dtype, codes, &scales)
    }

    /// The same for little-endian values that come in pieces, on this thread alone. `read` fills each
    /// piece in turn.
    ///
    /// # Panics
    /// If `dtype` is not a float type.
    #[track_caller]
    pub fn round_from(
        shape: &[usize],
        dtype: DType,
        mut read: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<FourBit> {
        assert!(dtype.is_float(), "rounding to four bits needs a float type, not {dtype}");
        let mut left: usize = shape.iter().product();
        let mut codes = vec![0; left.div_ceil(BLOCK) * BLOCK / 2];
        let mut scales = vec![0.0; left.div_ceil(BLOCK)];
        let most = BLOCKS_FOR_A_THREAD * BLOCK;
        let mut piece = vec![0; left.min(most) * dtype.size()];
        for (codes, scales) in codes.chunks_mut(most / 2).zip(scales.chunks_mut(most / BLOCK)) {
            let piece = &mut piece[..left.min(most) * dtype.size()];
            left = left.saturating_sub(most);
            read(piece)?;
            round_blocks(piece, dtype, codes, scales);
        }
        FourBit::of_blocks(shape, dtype, codes, &scales)
    }

    fn of_blocks(
        shape: &[usize],
        dtype: DType,
        mut codes: Vec<u8>,
        scales: &[f32],
    ) -> Result<FourBit> {
        if scales.iter().any(|scale| !scale.is_finite()) {
            return Err(invalid("a value that is not finite cannot be rounded to four bits"));
        }
        codes.truncate(shape.iter().product::<usize>().div_ceil(2));
        let shape = shape.to_vec();
        Ok(FourBit { shape, dtype, codes, book: NF4, block: BLOCK, scales: nested(scales) })
    }
}

fn round_blocks(bytes: &[u8], dtype: DType, codes: &mut [u8], scales: &mut [f32]) {
    let bounds: [f32; 15] = std::array::from_fn(|i| (NF4[i] + NF4[i + 1]) / 2.0);
    let blocks = bytes.chunks(BLOCK * dtype.size()).zip(codes.chunks_exact_mut(BLOCK / 2));
    for ((bytes, codes), scale) in blocks.zip(scales) {
        let values = widened(bytes, dtype);
        *scale = largest_magnitude(&values);
        let inverse = inverse_of(*scale);
        // Counting the bounds below a value has no branch, so it runs on whole vectors.
        let mut places = [0u32; BLOCK];
        for bound in bounds {
            for (place, value) in places.iter_mut().zip(&values) {
                *place += u32::from(value * inverse > bound);
            }
        }
        for (code, [first, second]) in codes.iter_mut().zip(places.as_chunks().0) {
            *code = (first << 4 | second) as u8;
        }
    }
}

/// A block in f32, with zeros after a short one.
fn widened(bytes: &[u8], dtype: DType) -> [f32; BLOCK] {
    fn with<const N: usize>(bytes: &[u8], read: impl Fn([u8; N]) -> f32) -> [f32; BLOCK] {
        let mut values = [0.0; BLOCK];
        values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, it)| *value = read(*it));
        values
    }
    match dtype {
        DType::BF16 => with(bytes, |it| bf16::from_le_bytes(it).to_f32()),
        DType::F16 => with(bytes, |it| f16::from_le_bytes(it).to_f32()),
        _ => with(bytes, f32::from_le_bytes),
    }
}

/// Magnitudes are ordered as their bits are, with NaN above all others.
fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0))
}

fn inverse_of(scale: f32) -> f32 {
    scale.max(f32::MIN_POSITIVE).recip()
}

/// Rounds each scale's distance from the mean to a byte.
fn nested(scales: &[f32]) -> BlockScales {
    let sum: f64 = scales.iter().copied().map(f64::from).sum();
    let offset = (sum / scales.len().max(1) as f64) as f32;
    let book = book_of_scales();
    let bounds = Vec::from_iter(book.windows(2).map(|pair| (pair[0] + pair[1]) / 2.0));
    let centered = Vec::from_iter(scales.iter().map(|scale| scale - offset));
    let (mut codes, mut scales) = (Vec::with_capacity(centered.len()), Vec::new());
    for group in centered.chunks(GROUP) {
        let scale = largest_magnitude(group);
        let inverse = inverse_of(scale);
        let place = |value: &f32| bounds.partition_point(|&bound| bound < value * inverse) as u8;
        codes.extend(group.iter().map(place));
        scales.push(scale);
    }
    BlockScales::Nested { codes, book, group: GROUP, scales, offset }
}

/// The dynamic 8-bit type of Dettmers et al.: 0, 1, and in both signs seven decades, each cut
/// into twice as many equal parts as the one below and standing for their middles.
fn book_of_scales() -> Box<[f32; 256]> {
    let mut book = vec![0.0, 1.0];
    for (parts, top) in
        (0..).map(|decade| 1 << decade).zip([1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0])
    {
        for part in 0..parts {
            let middle = (top * (0.1 + 0.9 * (f64::from(part) + 0.5) / f64::from(parts))) as f32;
            book.extend([middle, -middle]);
        }
    }
    book.sort_by(f32::total_cmp);
    book.try_into().expect("two, and twice 127")
}
