//! The most that a user's file may ask for. Each limit is far above real use.

/// The bytes of one row of a table.
pub(crate) const ROW_BYTES: usize = 16 << 20;
pub(crate) const COLUMNS: usize = 16_384;
/// The levels of a nested value. `serde_json` has the same limit.
pub(crate) const NESTING: usize = 128;
/// The whole names of all the nested fields of a Parquet file.
pub(crate) const PATHS_BYTES: u64 = 256 << 20;
/// The bytes of a text that the tokenizer must take at once, having no place to cut it.
pub(crate) const UNCUT_BYTES: usize = 32 << 20;
pub(crate) const CLASSES: usize = 100_000;
pub(crate) const LABEL_BYTES: usize = 1000;
/// Of one anchor.
pub(crate) const NEGATIVES: usize = 256;
/// The unpacked bytes of a workbook, whose strings are all held in memory.
pub(crate) const WORKBOOK_BYTES: u64 = 1 << 30;
/// The bytes of a JSON file that lists one column after another, which is held in memory.
pub(crate) const COLUMNS_BYTES: usize = 512 << 20;
pub(crate) const ARCHIVE_FILES: usize = 2_000_000;
/// The bytes of a run's description or summary, which list its labels.
pub(crate) const RUN_FILE_BYTES: u64 = 1 << 30;
/// The answers that a grader's command may have graded without reading them.
pub(crate) const UNREAD_ANSWERS: usize = 1024;

/// Less than this is not worth asking for beforehand.
const PROBED_BYTES: usize = 128 << 20;
const EXPANSION: u64 = 200;
const ALWAYS_UNPACKED_BYTES: u64 = 256 << 20;

/// The most bytes that a compressed file of `packed` bytes may unpack to.
pub(crate) fn unpacked_bytes(packed: u64) -> u64 {
    packed.saturating_mul(EXPANSION).max(ALWAYS_UNPACKED_BYTES)
}

pub(crate) fn expands_too_far() -> String {
    format!(
        "it unpacks to over {} MiB and over {EXPANSION} times its size; if that is right, give the unpacked data",
        ALWAYS_UNPACKED_BYTES >> 20
    )
}

pub(crate) fn row_too_long() -> String {
    format!("the row is longer than {} MiB; split it", ROW_BYTES >> 20)
}

pub(crate) fn too_many_columns() -> String {
    format!("more than {COLUMNS} columns")
}

/// Whether the process may take `bytes` more. A library that cannot have them aborts it.
pub(crate) fn has_memory(bytes: usize) -> bool {
    let mut blocks = vec![Vec::<u8>::new(); bytes / PROBED_BYTES];
    let is_granted = blocks.iter_mut().all(|block| block.try_reserve_exact(PROBED_BYTES).is_ok());
    std::hint::black_box(&blocks);
    is_granted
}
