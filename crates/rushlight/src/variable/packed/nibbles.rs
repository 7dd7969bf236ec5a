//! Values in four bits on a device: their layout there, and what reads them.

use rushlight_ir::graph::Op;
use rushlight_ir::library::{FourBits, PackedProduct};

use crate::four_bit::{NF4, SCALES_IN_GROUP};
use crate::variable::Placement;
use crate::{BlockScales, DType, Device, FourBit, Groups, Result, Tensor, Variable};

/// With more rows in the mean group, it is faster to decode all matrices once for an ordinary product.
const MOST_ROWS_IN_GROUP: usize = 256;

/// A [`FourBit`] on a device. Its last block and its last group are padded to their full size.
pub(crate) struct Nibbles {
    pub shape: Vec<usize>,
    dtype: DType,
    /// `[blocks, block / 2]`. A byte holds one value of each half of its block, so that neighbouring
    /// values come from neighbouring bytes.
    codes: Variable,
    /// `[2, 256]`: what a byte stands for in each half, so that decoding shifts no bits.
    meanings: Variable,
    /// `[blocks, 1]`, or if they are nested `[groups, 1]`.
    scales: Variable,
    nested: Option<Nested>,
}

struct Nested {
    /// `[groups, group]`.
    codes: Variable,
    /// The book, and then the offset.
    numbers: Variable,
}

impl FourBit {
    /// The values in their own type, as a tensor on `device`. Parts that do not fit each other are an error.
    pub fn tensor(&self, device: &Device) -> Result<Tensor> {
        Ok(Nibbles::upload(self, None, None, device)?.decode())
    }
}

impl Nibbles {
    /// The parts take over the memory of those of `old` that have their shape, so that a model loads
    /// into the memory that it was built with. The large ones get the `placement`.
    pub fn upload(
        values: &FourBit,
        old: Option<&Nibbles>,
        placement: Option<Placement>,
        device: &Device,
    ) -> Result<Nibbles> {
        values.check()?;
        let hold = |value: Tensor, old: Option<&Variable>, is_large: bool| match old {
            Some(old) if old.shape() == value.shape() => old.load(&value).map(|()| old.clone()),
            _ if is_large => Variable::placed(&value, placement.clone()),
            _ => Variable::new(&value),
        };
        let rows_of = |mut bytes: Vec<u8>, width: usize| {
            let rows = bytes.len().div_ceil(width);
            bytes.resize(rows * width, 0);
            Tensor::from_bytes(bytes, [rows, width], DType::U8, device)
        };
        let floats = |numbers: Vec<f32>, width: usize| {
            let rows = numbers.len() / width;
            Tensor::from_vec(numbers, [rows, width], device)
        };
        let (scales, nested) = match &values.scales {
            BlockScales::Plain(scales) => (scales, None),
            BlockScales::Nested { codes, book, group, scales, offset } => {
                let old = old.and_then(|old| old.nested.as_ref());
                let numbers = floats([&book[..], &[*offset]].concat(), 1);
                let numbers = hold(numbers, old.map(|old| &old.numbers), false)?;
                let codes = hold(rows_of(codes.clone(), *group), old.map(|old| &old.codes), true)?;
                (scales, Some(Nested { codes, numbers }))
            }
        };
        let codes = rows_of(by_halves(&values.codes, values.block), values.block / 2);
        let meanings = meanings_of(&values.book, device);
        Ok(Nibbles {
            shape: values.shape.clone(),
            dtype: values.dtype,
            codes: hold(codes, old.map(|old| &old.codes), true)?,
            meanings: hold(meanings, old.map(|old| &old.meanings), false)?,
            scales: hold(floats(scales.clone(), 1), old.map(|old| &old.scales), nested.is_none())?,
            nested,
        })
    }

    /// Zeros that take the memory of values in blocks of this size, and that the host never holds.
    pub fn zeros(
        shape: &[usize],
        block: usize,
        dtype: DType,
        placement: Option<Placement>,
        device: &Device,
    ) -> Result<Nibbles> {
        let codes = |shape: [usize; 2]| {
            Variable::placed(&Tensor::zeros(shape, DType::U8, device), placement.clone())
        };
        let zeros = |shape: [usize; 2]| Variable::new(&Tensor::zeros(shape, DType::F32, device));
        let blocks = shape.iter().product::<usize>().div_ceil(block);
        let groups = blocks.div_ceil(SCALES_IN_GROUP);
        Ok(Nibbles {
            shape: shape.to_vec(),
            dtype,
            codes: codes([blocks, block / 2])?,
            meanings: zeros([2, 256])?,
            scales: zeros([groups, 1])?,
            nested: Some(Nested {
                codes: codes([groups, SCALES_IN_GROUP])?,
                numbers: zeros([257, 1])?,
            }),
        })
    }

    /// Has the device draw each code of NF4 equally often, with one scale that gives the values this `spread`.
    #[track_caller]
    pub fn draw(&self, spread: f64) {
        let device = &self.codes.device();
        let mean = NF4.iter().sum::<f32>() / 16.0;
        let book = NF4.map(|value| value - mean);
        let scale = spread / f64::from(book.iter().map(|it| it * it).sum::<f32>() / 16.0).sqrt();
        let fill = |part: &Variable, value| {
            part.assign(&Tensor::full(part.shape(), value, DType::F32, device))
        };
        self.codes.assign(&(Tensor::rand(self.codes.shape(), device) * 256.0).to(DType::U8));
        self.meanings.assign(&meanings_of(&book, device));
        match &self.nested {
            // The offset is then the whole scale.
            Some(nested) => {
                fill(&self.scales, 0.0);
                fill(&nested.numbers, scale);
            }
            None => fill(&self.scales, scale),
        }
    }

    pub fn variables(&self) -> impl Iterator<Item = &Variable> {
        let nested = self.nested.iter().flat_map(|it| [&it.codes, &it.numbers]);
        [&self.codes, &self.meanings, &self.scales].into_iter().chain(nested)
    }

    /// Records the values. It is ordinary graph, which each back end fuses into a kernel for the
    /// scales and one for the values.
    #[track_caller]
    pub fn decode(&self) -> Tensor {
        let codes = self.codes.tensor();
        let (blocks, block) = (codes.size(0), 2 * codes.size(1));
        let scales = self.block_scales().fixed_slice(0, 0, blocks);
        // A byte is never out of range in a table of 256.
        let places = codes.unsqueeze(1).to(DType::I64);
        let entries = self.meanings.tensor().expand([blocks, 2, 256]).pick(2, &places);
        let values = entries.reshape([blocks, block]) * scales;
        let values = values.to(self.dtype).reshape([blocks * block]);
        values.fixed_slice(0, 0, self.shape.iter().product()).reshape(&self.shape)
    }

    /// `x · valuesᵀ` without the values ever being stored, if `x` has few rows and the blocks suit.
    #[track_caller]
    pub fn product(&self, x: &Tensor) -> Option<Tensor> {
        let &[outputs @ (1..), inputs @ (1..)] = &self.shape[..] else { return None };
        let rows = x.numel() / inputs;
        let suits = x.shape().last() == Some(&inputs)
            && (1..=PackedProduct::MOST_ROWS).contains(&rows)
            && self.block() == PackedProduct::BLOCK
            && inputs.is_multiple_of(PackedProduct::BLOCK);
        if !suits {
            return None;
        }
        let (FourBits { dtype: weight_dtype, group, .. }, parts) = self.operands();
        let op =
            PackedProduct { rows, inputs, outputs, dtype: x.dtype().ir(), weight_dtype, group };
        let (op, shape) = (Op::PackedProduct(Box::new(op)), [rows, outputs][..].into());
        let product =
            Tensor::record(op, &Vec::from_iter([x].into_iter().chain(&parts)), shape, x.dtype());
        Some(product.reshape(x.shape_with(x.rank() - 1, outputs)))
    }

    /// The same for a matrix of each group, if those have few rows and the blocks suit. It has a gradient.
    #[track_caller]
    pub fn grouped_product(&self, x: &Tensor, groups: &Groups) -> Option<Tensor> {
        let &[count, _, inputs] = &self.shape[..] else { return None };
        let suits = x.size(0) <= MOST_ROWS_IN_GROUP * count
            && [32, 64].contains(&self.block())
            && inputs.is_multiple_of(self.block());
        if !suits {
            return None;
        }
        let (four_bits, parts) = self.operands();
        Some(groups.multiply(x, &self.shape, Some(four_bits), &parts))
    }

    fn block(&self) -> usize {
        2 * self.codes.shape()[1]
    }

    /// How an op finds the values, whose blocks are all whole.
    #[track_caller]
    fn operands(&self) -> (FourBits, Vec<Tensor>) {
        // The bytes up to 15 stand for each code once in the second half.
        let meanings = self.meanings.tensor().fixed_slice(0, 1, 1).fixed_slice(1, 0, 16);
        let (mut parts, mut group) =
            (vec![self.codes.tensor(), meanings, self.scales.tensor()], None);
        if let Some(Nested { codes, numbers }) = &self.nested {
            let (codes, blocks) = (codes.tensor(), parts[0].size(0));
            group = Some(codes.size(1));
            parts.extend([codes.flatten(0, 1).fixed_slice(0, 0, blocks), numbers.tensor()]);
        }
        (FourBits { dtype: self.dtype.ir(), block: self.block(), group }, parts)
    }

    #[track_caller]
    fn block_scales(&self) -> Tensor {
        let Some(Nested { codes, numbers }) = &self.nested else { return self.scales.tensor() };
        let (codes, numbers) = (codes.tensor(), numbers.tensor());
        let (book, offset) = (numbers.fixed_slice(0, 0, 256), numbers.fixed_slice(0, 256, 1));
        let entries = book.pick(0, &codes.reshape([codes.numel(), 1]).to(DType::I64));
        let centered = entries.reshape(codes.shape()) * self.scales.tensor();
        // The bound changes no value. It keeps a GPU's compiler from joining the product and the
        // sum into one instruction, which would round once where bitsandbytes rounds twice.
        let scales = centered.maximum(centered.constant(f32::MIN.into())) + offset;
        scales.reshape([codes.numel(), 1])
    }
}

/// What each byte stands for in the first half of a block, and in the second.
fn meanings_of(book: &[f32; 16], device: &Device) -> Tensor {
    let half = |shift: usize| (0..256).map(move |byte| book[(byte >> shift) & 15]);
    Tensor::from_vec(half(4).chain(half(0)).collect(), [2, 256], device)
}

/// Turns the codes `ab cd ef gh` of each block into `ae bf cg dh`.
fn by_halves(codes: &[u8], block: usize) -> Vec<u8> {
    let mut shuffled = vec![0; codes.len().next_multiple_of(block / 2)];
    let whole = codes.chunks_exact(block / 2);
    let mut last = whole.remainder().to_vec();
    last.resize(block / 2, 0);
    for (old, new) in whole.chain([&last[..]]).zip(shuffled.chunks_exact_mut(block / 2)) {
        let (first, second) = old.split_at(block / 4);
        for ((first, second), new) in first.iter().zip(second).zip(new.as_chunks_mut().0) {
            *new = [first & 0xf0 | second >> 4, first << 4 | second & 0x0f];
        }
    }
    shuffled
}
