//! Assembles the source of a fused kernel.

use rushlight_ir::kernel::{Instr, Kernel};
use rushlight_ir::ops::UnaryOp;

use super::addressing::{counter_type, is_stored, may_alias};
use super::geometry::Geometry;
use super::{Gpu, MACHINE, SCALAR, Source, VECTOR, passes};

/// The most blocks along the first dimension of a grid.
const GRID_WIDTH: usize = i32::MAX as usize;

/// What the source says of a side that the grid decides.
const OPEN_SIDE: usize = 1 << 30;

/// The pointers that fit in a launch's 4 KiB of parameters, beside that of the fault record.
const MOST_POINTERS: usize = 511;

pub(super) const FAULT: &str = "\n    u64* __restrict__ fault";

/// The source of `kernel`. Its parameters are a pointer per operand and then the fault record:
/// two `u64`, the limit plus one (0 if there is no fault) and the index.
pub(crate) fn fused(kernel: &Kernel, gpu: &Gpu) -> Source {
    let geometry = Geometry::choose(kernel, gpu);
    let name = name(kernel, &geometry);
    let signature = entry_signature(&name);
    with_signature(kernel, &geometry, gpu, name, &signature)
}

pub(crate) fn most_twins(kernel: &Kernel) -> usize {
    MOST_POINTERS / kernel.operands.len()
}

/// [`fused`] for `count` lists of operands, which lie end to end in the first of two parameters.
pub(crate) fn twins(kernel: &Kernel, count: usize, gpu: &Gpu) -> Source {
    let geometry = Geometry::choose(kernel, gpu);
    let name = format!("twins_{count}_{}", name(kernel, &geometry));
    let operands = kernel.operands.iter().enumerate();
    let fields = operands.map(|(number, one)| format!("\n    {:?}::Bits* p{number};", one.dtype));
    let arguments = (0..kernel.operands.len()).map(|number| format!("global(own.p{number}), "));
    let entry = include_str!("twins.cu")
        .replace("$fields", &fields.collect::<String>())
        .replace("$count", &count.to_string())
        .replace("$entry", &entry_signature(&name))
        .replace("$arguments ", &arguments.collect::<String>());
    let mut source = with_signature(kernel, &geometry, gpu, name, "INLINE void run_twin");
    source.code += &entry;
    source.grid[2] = count as u32;
    source
}

fn entry_signature(name: &str) -> String {
    format!("extern \"C\" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) {name}")
}

fn with_signature(
    kernel: &Kernel,
    geometry: &Geometry,
    gpu: &Gpu,
    name: String,
    signature: &str,
) -> Source {
    let sections = passes::sections(kernel, geometry, gpu);
    let entry = include_str!("fused.cu")
        .replace("$signature", signature)
        .replace("$parameters", &parameters(kernel))
        .replace("$before_rows", &indent(&sections.before_rows, 1))
        .replace("$each_row", &indent(&sections.each_row, 2))
        .replace("$after_rows", &indent(&sections.after_rows, 1));
    let parts =
        [MACHINE, &constants(kernel, geometry), SCALAR, VECTOR, include_str!("reduce.cuh"), &entry];
    let blocks = geometry.blocks(kernel);
    Source {
        name,
        code: parts.join("\n"),
        grid: [blocks.min(GRID_WIDTH) as u32, blocks.div_ceil(GRID_WIDTH) as u32, 1],
        block: [geometry.threads() as u32, 1, 1],
        shared_bytes: sections.shared_bytes as u32,
    }
}

/// The template, the size and the telling instructions, such as `rows_Nx512_max_exp_sum`.
fn name(kernel: &Kernel, geometry: &Geometry) -> String {
    let template = match (kernel.reduces_rows(), kernel.rows_per_block.is_some()) {
        _ if geometry.long_rows => "long_rows",
        (true, true) => "rows_and_columns",
        (true, false) => "rows",
        (false, true) => "columns",
        (false, false) => "map",
    };
    let [rows, cols] = open_sides(kernel, geometry);
    let side = |is_open: bool, size: usize| if is_open { "N".to_owned() } else { size.to_string() };
    let mut words = vec![
        template.to_owned(),
        format!("{}x{}", side(rows, kernel.rows), side(cols, kernel.cols)),
    ];
    for (_, instr) in &kernel.body {
        let word = match instr {
            Instr::Unary(UnaryOp::Neg | UnaryOp::Not, _) => continue,
            Instr::Unary(op, _) => format!("{op:?}").to_lowercase(),
            Instr::Reduce(op, _) => format!("{op:?}").to_lowercase(),
            Instr::Gather { .. } => "gather".into(),
            Instr::Random { .. } => "random".into(),
            _ => continue,
        };
        if !words.contains(&word) {
            words.push(word);
        }
    }
    let stores = kernel.stores.len();
    format!("{}_{}in_{stores}out", words.join("_"), kernel.operands.len() - stores)
}

/// Whether the rows, or the columns of the only row, fill several blocks exactly. The grid alone then
/// says how many there are, and passes of all sizes share the kernel.
fn open_sides(kernel: &Kernel, geometry: &Geometry) -> [bool; 2] {
    let fills = |size: usize, block: usize| {
        size > block && size < OPEN_SIDE / 2 && size.is_multiple_of(block)
    };
    let tile = geometry.team * geometry.slots * geometry.lanes;
    let has_sums = kernel.rows_per_block.is_some();
    [
        !has_sums && geometry.tiles(kernel) == 1 && fills(kernel.rows, geometry.teams),
        !has_sums && kernel.rows == 1 && !kernel.reduces_rows() && fills(kernel.cols, tile),
    ]
}

fn constants(kernel: &Kernel, geometry: &Geometry) -> String {
    let [rows, cols] = open_sides(kernel, geometry);
    let tile = geometry.team * geometry.slots * geometry.lanes;
    let kernel = &Kernel {
        rows: if rows { OPEN_SIDE.next_multiple_of(geometry.teams) } else { kernel.rows },
        cols: if cols { OPEN_SIDE.next_multiple_of(tile) } else { kernel.cols },
        ..kernel.clone()
    };
    let blocks = geometry.blocks(kernel);
    let types = [("Row", kernel.rows), ("Col", kernel.cols), ("Block", blocks)];
    let constants = [
        ("Row ROWS", kernel.rows),
        ("Row BLOCK_ROWS", geometry.block_rows(kernel)),
        ("Col COLS", kernel.cols),
        ("Col TILES", geometry.tiles(kernel)),
        ("Col TILE_VECTORS", geometry.team * geometry.slots),
        ("Block BLOCKS", blocks),
        ("u32 GRID_WIDTH", GRID_WIDTH),
        ("u32 TEAM", geometry.team),
        ("u32 TEAMS", geometry.teams),
        ("u32 THREADS", geometry.threads()),
        ("int LANES", geometry.lanes),
        ("int RESIDENT_BLOCKS", geometry.resident_blocks),
        ("int ROW_UNROLL", geometry.row_unroll),
    ];
    let types = types.map(|(name, count)| format!("typedef {} {name};\n", counter_type(count)));
    types.concat() + &super::constants(&constants)
}

pub(super) fn parameters(kernel: &Kernel) -> String {
    pointers(kernel, "p") + FAULT
}

/// A parameter for each operand, named by `prefix` and its number.
pub(super) fn pointers(kernel: &Kernel, prefix: &str) -> String {
    let pointers = kernel.operands.iter().enumerate().map(|(number, operand)| {
        let constness = if is_stored(kernel, number) { "" } else { "const " };
        let restrict = if may_alias(kernel, number) { "" } else { " UNSHARED" };
        format!("\n    {constness}{:?}::Bits*{restrict} {prefix}{number},", operand.dtype)
    });
    pointers.collect()
}

pub(super) fn indent(lines: &[String], mut depth: usize) -> String {
    let indented = lines.iter().map(|line| {
        depth -= usize::from(line.starts_with('}'));
        let indented = "    ".repeat(depth) + line;
        depth += usize::from(line.ends_with('{'));
        indented
    });
    indented.collect::<Vec<_>>().join("\n")
}
