//! The launch of a [`PutRows`].

use rushlight_ir::library::{Call, PutRows, Role};

use super::addressing::WIDEST_ACCESS;
use super::{MACHINE, SCALAR, Source, constants};

const THREADS: usize = 256;

/// Its parameters are `(target, indices, values, rows, count, fault)`.
pub(crate) fn put_rows(put: &PutRows, call: &Call) -> Source {
    let row_bytes = put.width * put.dtype.size();
    let offsets = call.place(Role::Target).offset | call.place(Role::Values).offset;
    // The lowest bit that any of these has is the widest access that divides them all.
    let bytes = 1 << (row_bytes | offsets | WIDEST_ACCESS).trailing_zeros();
    let unit = if bytes < 4 { format!("u{}", 8 * bytes) } else { format!("Words<{bytes}>") };
    let constants = constants(&[("u32 THREADS", THREADS), ("u64 UNITS", row_bytes / bytes)]);
    let name = format!("put_rows_of_{row_bytes}_bytes");
    let entry = include_str!("put_rows.cu").replace("$name", &name);
    Source {
        name,
        code: format!("{MACHINE}\n{SCALAR}\ntypedef {unit} Unit;\n{constants}\n{entry}"),
        grid: [(put.count * row_bytes / bytes).div_ceil(THREADS) as u32, 1, 1],
        block: [THREADS as u32, 1, 1],
        shared_bytes: 0,
    }
}
