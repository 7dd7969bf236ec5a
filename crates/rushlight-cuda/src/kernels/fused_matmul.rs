//! The source of a matmul that runs a fused kernel on its result, for Hopper GPUs.

use rushlight_ir::DType;
use rushlight_ir::kernel::{Instr, StoreKind};
use rushlight_ir::plan::{FusedMatmul, Matmul};

use super::addressing::{WIDEST_ACCESS, access_bytes, position};
use super::fused::{indent, parameters};
use super::scalar::class_type;
use super::values::{Level, Values};
use super::{Gpu, HOPPER, MACHINE, SCALAR, Source, constants};

const TILE_ROWS: usize = FusedMatmul::BLOCK_ROWS;
const TILE_COLS: usize = 256;
const LANES: usize = 8;
/// Three stages of factors, a tile's result, the barriers, and room to align them.
const SHARED_BYTES: usize = (3 * 48 + 64 + 2) << 10;
/// Past this length of sum, the pass that is saved is too small a part to pay for leaving cuBLASLt.
const MOST_TERMS: usize = 2048;
/// What the warps that run the kernel get through in about the time of a tile's products. The bytes are for each element.
const MOST_INSTRUCTIONS: usize = 48;
const MOST_MOVED_BYTES: usize = 10;
/// Each takes 7 KiB of shared memory beside `SHARED_BYTES`, and a block may have 227 KiB.
const MOST_COLUMN_SUMS: usize = 2;

/// Whether [`fused_matmul`] can do this work, faster than cuBLASLt and a kernel behind it.
pub(crate) fn suits_fused_matmul(fused: &FusedMatmul, gpu: &Gpu) -> bool {
    let FusedMatmul { matmul, kernel, .. } = fused;
    let Matmul { m, n, k, a, b, bias, input_dtype, output_dtype, .. } = *matmul;
    let offsets = a.place.offset | b.place.offset | bias.map_or(0, |bias| bias.offset);
    let product_suits = [input_dtype, output_dtype] == [DType::BF16; 2]
        && !a.transposed
        && (a.pitch | b.pitch | n).is_multiple_of(LANES)
        && offsets.is_multiple_of(WIDEST_ACCESS)
        && k <= MOST_TERMS
        && m.max(n) < 1 << 30
        && 10 * n.next_multiple_of(TILE_COLS) <= 11 * n
        && m.div_ceil(TILE_ROWS) * n.div_ceil(TILE_COLS) >= 2 * gpu.multiprocessors;

    let values = Values::new(kernel, LANES);
    let loads = loaded_ahead(fused, &values).map(|(_, operand)| operand);
    let stores = kernel.stores.iter().filter(|store| store.kind == StoreKind::Element);
    let moved: Vec<_> =
        loads.chain(stores.map(|store| store.operand)).map(|one| &kernel.operands[one]).collect();
    let column_sums = kernel.stores.iter().filter(|store| store.kind == StoreKind::ColumnSum);
    let is_plain =
        |(_, instr): &(_, Instr)| !matches!(instr, Instr::Gather { .. } | Instr::CheckIndex { .. });
    gpu.compute_capability == (9, 0)
        && product_suits
        && kernel.body.len() <= MOST_INSTRUCTIONS
        && kernel.body.iter().all(is_plain)
        && kernel.stores.iter().all(|store| store.kind != StoreKind::Largest)
        && column_sums.count() <= MOST_COLUMN_SUMS
        && moved.iter().map(|operand| operand.dtype.size()).sum::<usize>() <= MOST_MOVED_BYTES
        && moved.iter().all(|operand| access_bytes(operand, LANES, 0) == Some(WIDEST_ACCESS))
}

/// The value and the operand of each load of whole vectors from global memory.
fn loaded_ahead<'a>(
    fused: &'a FusedMatmul,
    values: &'a Values<'_>,
) -> impl Iterator<Item = (usize, usize)> + 'a {
    fused.kernel.body.iter().enumerate().filter_map(|(value, (_, instr))| match *instr {
        Instr::Load(operand) if operand != fused.product => {
            (values.level(value) == Level::Packed).then_some((value, operand))
        }
        _ => None,
    })
}

/// Its parameters are the tensor maps of a and b, the bias, and then those of a fused kernel.
pub(crate) fn fused_matmul(fused: &FusedMatmul, gpu: &Gpu) -> Source {
    let FusedMatmul { matmul: Matmul { m, n, k, b, bias, .. }, kernel, product, .. } = fused;
    let values = Values::new(kernel, LANES);
    let [mut before_rows, mut load_ahead, mut take_loads]: [Vec<String>; 3] = Default::default();
    for (value, operand) in loaded_ahead(fused, &values) {
        let pack = format!("Pack<{:?}>", kernel.operands[operand].dtype);
        before_rows.push(format!("{pack} ahead{value}[BATCH];"));
        load_ahead.push(format!("ahead{value}[k] = {};", values.expression(value)));
        take_loads.push(format!("{pack} v{value}[BATCH];"));
        take_loads.push(format!("EACH(k, BATCH) v{value}[k] = ahead{value}[k];"));
    }
    let loads_product = |(_, instr): &(_, Instr)| *instr == Instr::Load(*product);
    let result = kernel.body.iter().position(loads_product).expect("the kernel loads the product");
    take_loads.push(format!("Pack<BF16> v{result}[BATCH];"));

    let (mut each_row, mut each_lane, mut writes) = (Vec::new(), Vec::new(), Vec::new());
    for (value, (class, _)) in kernel.body.iter().enumerate() {
        let (held, statement) = (class_type(*class), values.compute(value));
        match values.level(value) {
            Level::Row => each_row.push(format!("{held} {statement}")),
            Level::Vector => each_row.extend([format!("{held} v{value}[BATCH];"), statement]),
            Level::Packed => {}
            Level::Lane => {
                each_row.push(format!("{held} v{value}[BATCH][LANES];"));
                each_lane.push(statement);
            }
        }
    }
    let mut after_rows = Vec::new();
    for store in &kernel.stores {
        let (operand, stored) = (store.operand, &kernel.operands[store.operand]);
        if store.kind == StoreKind::ColumnSum {
            before_rows.push(format!("float sums{operand}[LANES] = {{}};"));
            each_lane
                .push(format!("if (active) sums{operand}[l] += {};", values.read(store.value)));
            let (row, col) =
                (values.row_address(operand, "row"), position(&stored.access.cols, "col"));
            after_rows.extend([
                format!(
                    "finish_column_sums(sums{operand}, tile, warp, [=](Row row, Col col, float sum) {{"
                ),
                format!("({row})[{col}] = {:?}::narrow(sum);", stored.dtype),
                "});".into(),
            ]);
        } else if store.value == result && stored.dtype == DType::BF16 {
            let to = values.vector_address(operand);
            writes.push(format!("stream_out({to}, at, v{result}[k]);"));
        } else {
            each_row
                .push(format!("{} out{operand}[LANES];", class_type(kernel.body[store.value].0)));
            each_lane.push(format!("out{operand}[l] = {};", values.stored(store)));
            let (to, dtype) = (values.vector_address(operand), stored.dtype);
            writes.push(format!("stream_out({to}, at, pack<{dtype:?}>(out{operand}));"));
        }
    }
    let each_row = [each_row, vec!["EACH(l, LANES) {".into()], each_lane, vec!["}".into()], writes];

    let name = format!("matmul_{m}x{k}x{n}_then_{}_instructions", kernel.body.len());
    let entry = include_str!("fused_matmul.cu")
        .replace("$name", &name)
        .replace("$parameters", &parameters(kernel))
        .replace("$product", &format!("v{result}"))
        .replace("$before_rows", &indent(&before_rows, 3))
        .replace("$load_ahead", &indent(&load_ahead, 5))
        .replace("$take_loads", &indent(&take_loads, 4))
        .replace("$each_row", &indent(&each_row.concat(), 5))
        .replace("$after_rows", &indent(&after_rows, 3));
    let sizes = constants(&[
        ("Row ROWS", *m),
        ("Col COLS", *n),
        ("u32 TERMS", *k),
        ("u32 TILE_ROWS", TILE_ROWS),
        ("u32 TILE_COLS", TILE_COLS),
        ("u32 TEAM", 32),
        ("int LANES", LANES),
        ("int B_BY_ROW", usize::from(!b.transposed)),
        ("int HAS_BIAS", usize::from(bias.is_some())),
    ]);
    let types = "typedef u32 Row;\ntypedef u32 Col;";
    let headers = [SCALAR, include_str!("vector.cuh"), HOPPER];
    let code = [MACHINE, types, &sizes, &headers.join("\n"), &entry].join("\n");
    Source {
        name,
        code,
        grid: [gpu.multiprocessors as u32 / 2 * 2, 1, 1],
        block: [512, 1, 1],
        shared_bytes: SHARED_BYTES as u32,
    }
}
