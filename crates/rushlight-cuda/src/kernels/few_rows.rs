//! Products of few rows, alone or abreast. `few_rows.cu` has the method.

use rushlight_ir::DType;
use rushlight_ir::library::{Call, Library, PackedProduct, Role};
use rushlight_ir::plan::{Action, Matmul, Matrix, Place};

use super::addressing::WIDEST_ACCESS;
use super::{FOUR_BITS, Gpu, MACHINE, PAIR, SCALAR, Source, WARP_PRODUCT};

const WARPS: usize = 8;
/// The inputs that a warp takes at a time.
const ROUND: usize = 256;
/// The most rows of a dense product: one left factor of the tensor cores.
const MOST_ROWS: usize = 16;

/// One product that these kernels take.
pub(crate) struct FewRows {
    rows: usize,
    inputs: usize,
    outputs: usize,
    pub dtype: DType,
    output_dtype: DType,
    /// Of the input, the weight, the addend and the output.
    pitches: [usize; 4],
    packing: Option<PackedProduct>,
    /// The `Addresses` of `few_rows.cu`.
    pub places: [Option<Place>; 9],
}

impl FewRows {
    /// The products of `action`, if these kernels run it.
    pub fn all_of(action: &Action, gpu: &Gpu) -> Option<Vec<FewRows>> {
        match action {
            Action::Abreast(actions) => actions.iter().map(|one| FewRows::of(one, gpu)).collect(),
            one => FewRows::of(one, gpu).map(|product| vec![product]),
        }
    }

    pub fn of(action: &Action, gpu: &Gpu) -> Option<FewRows> {
        match action {
            Action::Matmul(matmul) => FewRows::dense(matmul, gpu),
            Action::Library(call) => match call.op {
                Library::PackedProduct(op) => Some(FewRows::packed(op, call)),
                _ => None,
            },
            _ => None,
        }
    }

    fn dense(matmul: &Matmul, gpu: &Gpu) -> Option<FewRows> {
        let Matmul {
            batch, m, n, k, input_dtype, output_dtype, a, b, bias, addend, output, ..
        } = *matmul;
        let is_aligned = |matrix: Matrix| {
            (matrix.place.offset | (2 * matrix.pitch) | (2 * k)).is_multiple_of(WIDEST_ACCESS)
        };
        let suits = batch == 1
            && m <= MOST_ROWS
            && n.max(k) < 1 << 30
            && has_tensor_cores(input_dtype, gpu)
            && (!a.transposed && b.transposed)
            && (is_aligned(a) && is_aligned(b));
        let mut places = [None; 9];
        places[..5].copy_from_slice(&[
            Some(a.place),
            Some(b.place),
            bias,
            addend.map(|it| it.place),
            Some(output.place),
        ]);
        let pitches = [a, b, addend.unwrap_or(output), output].map(|matrix| matrix.pitch);
        suits.then_some(FewRows {
            rows: m,
            inputs: k,
            outputs: n,
            dtype: input_dtype,
            output_dtype,
            pitches,
            packing: None,
            places,
        })
    }

    fn packed(op: PackedProduct, call: &Call) -> FewRows {
        let PackedProduct { rows, inputs, outputs, dtype, .. } = op;
        let [input, weight, output, meanings, scales, scale_codes, scale_meanings] = [
            Role::Input,
            Role::Weight,
            Role::Output,
            Role::Meanings,
            Role::Scale,
            Role::ScaleCodes,
            Role::ScaleMeanings,
        ]
        .map(|role| call.optional(role));
        let places =
            [input, weight, None, None, output, meanings, scales, scale_codes, scale_meanings];
        let pitches = [inputs, inputs, outputs, outputs];
        FewRows {
            rows,
            inputs,
            outputs,
            dtype,
            output_dtype: dtype,
            pitches,
            packing: Some(op),
            places,
        }
    }

    /// The warps that share their outputs, and the tiles of 8 outputs that they have.
    fn geometry(&self, gpu: &Gpu) -> (usize, usize) {
        let split = 1 << self.inputs.div_ceil(ROUND).min(WARPS).ilog2();
        // Two tiles load the rows half as often, but there must be blocks enough.
        let shares_rows = self.rows > 4 || self.packing.is_some();
        let is_wide = self.outputs * split / (16 * WARPS) >= gpu.multiprocessors;
        (split, if shares_rows && is_wide { 2 } else { 1 })
    }

    /// Left to itself, the compiler saves registers by having a thread's loads wait for each other.
    fn resident_blocks(&self, gpu: &Gpu) -> usize {
        let holds_much = self.packing.is_none() && self.geometry(gpu).1 > 1;
        if holds_much || self.rows > MOST_ROWS { 2 } else { 4 }
    }

    fn blocks(&self, gpu: &Gpu) -> usize {
        let (split, tiles) = self.geometry(gpu);
        let has_tensor_cores = has_tensor_cores(self.dtype, gpu);
        self.outputs.div_ceil(if has_tensor_cores { WARPS / split * tiles * 8 } else { WARPS })
    }

    /// Its struct of constants.
    fn declare(&self, name: &str, is_written: &dyn Fn(Place) -> bool, gpu: &Gpu) -> String {
        let ((split, tiles), [input, weight, addend, output]) = (self.geometry(gpu), self.pitches);
        let mut of_weight = self.places[1..2].iter().chain(&self.places[5..]).flatten();
        let constants = [
            ("u32 ROWS", self.rows),
            ("u32 INPUTS", self.inputs),
            ("u32 OUTPUTS", self.outputs),
            ("u32 SPLIT", split),
            ("u32 TILES", tiles),
            ("u64 INPUT_PITCH", input),
            ("u64 WEIGHT_PITCH", weight),
            ("u64 ADDEND_PITCH", addend),
            ("u64 OUTPUT_PITCH", output),
            ("u32 IS_SETTLED", of_weight.all(|&place| !is_written(place)).into()),
            ("u32 HAS_BIAS", self.places[2].is_some().into()),
            ("u32 HAS_ADDEND", self.places[3].is_some().into()),
            ("u32 IS_PACKED", self.packing.is_some().into()),
            ("u64 SCALE_GROUP", self.packing.and_then(|op| op.group).unwrap_or(0)),
        ];
        let constants = super::constants(&constants).replace("constexpr", "    static constexpr");
        // Rounding to the type of the rows comes anyway.
        let stored = self.packing.map(|op| op.weight_dtype).filter(|&dtype| dtype != self.dtype);
        let (stored, output) = (stored.unwrap_or(DType::F32), self.output_dtype);
        format!(
            "struct {name} {{\n    typedef {stored:?} Stored;\n    typedef {output:?} Output;\n{constants}}};\n"
        )
    }
}

fn has_tensor_cores(dtype: DType, gpu: &Gpu) -> bool {
    match dtype {
        DType::BF16 => gpu.compute_capability >= (8, 0),
        DType::F16 => gpu.compute_capability >= (7, 5),
        _ => false,
    }
}

/// One launch for products of one type. Its one parameter has the places of each, end to end.
/// `is_written` says whether a step of the plan may write there.
pub(crate) fn few_rows(
    products: &[FewRows],
    is_written: &dyn Fn(Place) -> bool,
    gpu: &Gpu,
) -> Source {
    let (mut declared, mut calls, mut first) = (String::new(), String::new(), 0);
    for (number, product) in products.iter().enumerate() {
        let own = format!("P{number}");
        declared += &product.declare(&own, is_written, gpu);
        let function = match (has_tensor_cores(product.dtype, gpu), product.packing) {
            (true, Some(_)) => format!("on_tensor_cores<{own}, Packed<{own}>>"),
            (true, None) => format!("on_tensor_cores<{own}, Dense<{own}>>"),
            (false, _) => format!("on_plain_cores<{own}>"),
        };
        let end = first + product.blocks(gpu);
        calls += &format!(
            "    if (blockIdx.x < {end}u) return {function}(table.of[{number}], blockIdx.x - {first}u);\n"
        );
        first = end;
    }
    let sizes = products.iter().map(|it| format!("_{}x{}x{}", it.rows, it.inputs, it.outputs));
    let name = format!("few_rows{}", String::from_iter(sizes));
    let entry = include_str!("few_rows.cu")
        .replace("$products", &declared)
        .replace("$count", &products.len().to_string())
        .replace("$calls", &calls)
        .replace("$name", &name);
    let of_warp = products.iter().map(|it| it.rows * 8 * it.geometry(gpu).1);
    let is_bf16 = products[0].dtype == DType::BF16;
    let constants = super::constants(&[
        ("u32 THREADS", 32 * WARPS),
        ("u32 IS_BF16", is_bf16.into()),
        (
            "u32 RESIDENT_BLOCKS",
            products.iter().map(|it| it.resident_blocks(gpu)).min().unwrap_or(1),
        ),
    ]);
    Source {
        name,
        code: [MACHINE, SCALAR, &constants, PAIR, FOUR_BITS, WARP_PRODUCT, &entry].join("\n"),
        grid: [first as u32, 1, 1],
        block: [32 * WARPS as u32, 1, 1],
        shared_bytes: (WARPS * of_warp.max().unwrap_or(0) * size_of::<f32>()) as u32,
    }
}
