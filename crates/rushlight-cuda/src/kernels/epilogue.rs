//! The source of one kernel behind a fused matmul.

use rushlight_ir::DType;
use rushlight_ir::kernel::{Instr, StoreKind};
use rushlight_ir::plan::Epilogue;

use super::addressing::{WIDEST_ACCESS, access_bytes, position};
use super::constants;
use super::factor_tiles::TILE_COLS;
use super::fused::{indent, parameters};
use super::scalar::class_type;
use super::values::{Level, Values};

pub(super) const LANES: usize = 8;
/// What the warps that run the kernel get through in about the time of a tile's products. Both are for
/// each element of the product.
const MOST_INSTRUCTIONS: usize = 48;
const MOST_MOVED_BYTES: usize = 10;
/// Each takes 7 KiB of shared memory beside the matmul's, and a block may have 227 KiB.
const MOST_COLUMN_SUMS: usize = 2;

/// Whether [`source`] can do this work, and keep up with the products.
pub(super) fn suits(epilogue: &Epilogue) -> bool {
    let Epilogue { kernel, columns, products, run, .. } = epilogue;
    let values = Values::new(kernel, LANES);
    let loads = loaded_ahead(epilogue, &values).map(|(_, operand)| operand);
    let stores = kernel.stores.iter().filter(|store| store.kind == StoreKind::Element);
    let moved: Vec<_> =
        loads.chain(stores.map(|store| store.operand)).map(|one| &kernel.operands[one]).collect();
    let moved_bytes: usize = moved.iter().map(|operand| operand.dtype.size()).sum();
    let column_sums = kernel.stores.iter().filter(|store| store.kind == StoreKind::ColumnSum);
    let is_plain =
        |(_, instr): &(_, Instr)| !matches!(instr, Instr::Gather { .. } | Instr::CheckIndex { .. });
    let stays_in_tiles = match products.len() {
        1 => columns.start.is_multiple_of(LANES),
        2 => TILE_COLS.is_multiple_of(2 * run) && columns.start.is_multiple_of(2 * run),
        _ => false,
    };
    stays_in_tiles
        && run.is_multiple_of(LANES)
        && kernel.body.len() <= MOST_INSTRUCTIONS * products.len()
        && kernel.body.iter().all(is_plain)
        && kernel.stores.iter().all(|store| store.kind != StoreKind::Largest)
        && column_sums.count() <= if products.len() == 1 { MOST_COLUMN_SUMS } else { 0 }
        && moved_bytes <= MOST_MOVED_BYTES * products.len()
        && moved.iter().all(|operand| access_bytes(operand, LANES, 0) == Some(WIDEST_ACCESS))
}

/// The value and the operand of each load of whole vectors from global memory.
fn loaded_ahead<'a>(
    epilogue: &'a Epilogue,
    values: &'a Values<'_>,
) -> impl Iterator<Item = (usize, usize)> + 'a {
    epilogue.kernel.body.iter().enumerate().filter_map(|(value, (_, instr))| match *instr {
        Instr::Load(operand) if !epilogue.products.contains(&operand) => {
            (values.level(value) == Level::Packed).then_some((value, operand))
        }
        _ => None,
    })
}

/// A namespace with the function `finish`, which takes a tile and then the parameters of a fused kernel.
pub(super) fn source(epilogue: &Epilogue, namespace: &str) -> String {
    let Epilogue { kernel, columns, products, run, .. } = epilogue;
    let values = Values::new(kernel, LANES);
    let [mut before_rows, mut load_ahead, mut take_loads]: [Vec<String>; 3] = Default::default();
    for (value, operand) in loaded_ahead(epilogue, &values) {
        let pack = format!("Pack<{:?}>", kernel.operands[operand].dtype);
        before_rows.push(format!("{pack} ahead{value}[BATCH];"));
        load_ahead.push(format!("ahead{value}[k] = {};", values.expression(value)));
        take_loads.push(format!("{pack} v{value}[BATCH];"));
        take_loads.push(format!("EACH(k, BATCH) v{value}[k] = ahead{value}[k];"));
    }
    let mut results = Vec::new();
    for (number, &product) in products.iter().enumerate() {
        let result = kernel.find(&Instr::Load(product)).expect("the kernel loads its products");
        let from = format!("memory.result(done + k, vector + {number} * RUN_VECTORS)");
        take_loads.push(format!("Pack<BF16> v{result}[BATCH];"));
        take_loads.push(format!("EACH(k, BATCH) load_shared(v{result}[k].word, {from});"));
        results.push(result);
    }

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
        } else if results.contains(&store.value) && stored.dtype == DType::BF16 {
            let to = values.vector_address(operand);
            writes.push(format!("stream_out({to}, at, v{}[k]);", store.value));
        } else {
            each_row
                .push(format!("{} out{operand}[LANES];", class_type(kernel.body[store.value].0)));
            each_lane.push(format!("out{operand}[l] = {};", values.stored(store)));
            let (to, dtype) = (values.vector_address(operand), stored.dtype);
            writes.push(format!("stream_out({to}, at, pack<{dtype:?}>(out{operand}));"));
        }
    }
    let each_row = [each_row, vec!["EACH(l, LANES) {".into()], each_lane, vec!["}".into()], writes];

    let sizes = constants(&[
        ("u32 FIRST", columns.start),
        ("u32 END", columns.end),
        ("u32 PRODUCTS", products.len()),
        ("u32 RUN", *run),
    ]);
    include_str!("epilogue.cu")
        .replace("$epilogue", namespace)
        .replace("$constants", &sizes)
        .replace("$parameters", &parameters(kernel))
        .replace("$before_rows", &indent(&before_rows, 1))
        .replace("$load_ahead", &indent(&load_ahead, 3))
        .replace("$take_loads", &indent(&take_loads, 2))
        .replace("$each_row", &indent(&each_row.concat(), 3))
        .replace("$after_rows", &indent(&after_rows, 1))
}
