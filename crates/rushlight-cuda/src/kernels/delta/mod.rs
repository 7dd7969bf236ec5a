//! The kernels of the gated delta rule. `chunks.cuh` has the method.

use rushlight_ir::DType;
use rushlight_ir::library::{DeltaRule, DeltaSteps};
use rushlight_ir::plan::BUFFER_ALIGNMENT;

use super::{Gpu, MACHINE, SCALAR, Source, constants, with_squares};

const CHUNK: usize = DeltaRule::CHUNK;
/// The size of `Gates`.
const GATES_BYTES: usize = 5 * CHUNK * 4;

/// The rule, or its gradient.
pub(crate) struct Chunked {
    pub rule: DeltaRule,
    pub is_gradient: bool,
}

fn sizes(rule: &DeltaRule, threads: usize) -> String {
    let sizes = constants(&[
        ("u32 THREADS", threads),
        ("u32 TOKENS", rule.tokens),
        ("u32 HEADS", rule.heads),
        ("u32 KEY_HEADS", rule.key_heads),
        ("u32 KEY_SIZE", rule.key_size),
        ("u32 VALUE_SIZE", rule.value_size),
        ("u32 IS_BF16", (rule.dtype == DType::BF16).into()),
    ]);
    format!("{sizes}typedef {:?} T;\n", rule.dtype)
}

/// The size of a `Tile` with a line for each token of a chunk.
fn tile_bytes(width: usize) -> usize {
    CHUNK * (width + 8) * 2
}

impl Chunked {
    /// The sizes of the parts of the workspace, in the order of `Arguments`.
    pub fn workspace_parts(&self) -> [usize; 5] {
        let DeltaRule { tokens, heads, key_size, value_size, .. } = self.rule;
        let records = tokens.div_ceil(CHUNK) * heads;
        let [states, vectors] = [records * key_size, tokens * heads]
            .map(|lines| if self.is_gradient { lines * value_size * 2 } else { 0 });
        [records * (4 * CHUNK * CHUNK + GATES_BYTES), states, states, vectors, vectors]
            .map(|bytes| bytes.next_multiple_of(BUFFER_ALIGNMENT))
    }

    /// The kernels to launch in order. The one parameter of each is the `Arguments` of `chunks.cuh`.
    pub fn kernels(&self, gpu: &Gpu) -> Vec<Source> {
        let DeltaRule { tokens, heads, key_size, value_size, .. } = self.rule;
        let common = 2 * tile_bytes(key_size) + GATES_BYTES;
        // A long row is as slow as one block is, and more warps would wait for its shared memory.
        let slice = value_size.min(64);
        let stage = common + 2 * tile_bytes(CHUNK) + tile_bytes(slice);
        let stages = (gpu.max_shared_bytes / stage).min(2);
        let source = |word: &str, entry: &str, threads: usize, depth: usize, bytes: usize| {
            let own =
                constants(&[("u32 IS_GRADIENT", self.is_gradient.into()), ("u32 STAGES", stages)]);
            let name = format!("delta_{word}_{key_size}x{value_size}");
            let (headers, entry) =
                (with_squares(sizes(&self.rule, threads) + &own), entry.replace("$name", &name));
            Source {
                name,
                code: [MACHINE, SCALAR, &headers, include_str!("chunks.cuh"), &entry].join("\n"),
                grid: [tokens.div_ceil(CHUNK), heads, depth].map(|size| size as u32),
                block: [threads as u32, 1, 1],
                shared_bytes: bytes as u32,
            }
        };
        let scans = value_size / slice * if self.is_gradient { 2 } else { 1 };
        let mut sources = vec![
            source("prepare", include_str!("prepare.cu"), 128, 1, common + CHUNK * (CHUNK + 6) * 4),
            source("scan", include_str!("scan.cu"), 2 * slice, scans, stages * stage),
        ];
        if self.is_gradient {
            let bytes = common + 3 * tile_bytes(value_size) + 2 * CHUNK * 4;
            sources.push(source("finish", include_str!("finish.cu"), 128, 1, bytes));
        }
        sources
    }
}

/// Its one parameter has the operands in their order.
pub(crate) fn steps(op: &DeltaSteps) -> Source {
    let DeltaRule { heads, key_size, value_size, .. } = op.rule;
    let threads = value_size.next_multiple_of(32).min(128);
    let own =
        constants(&[("u32 PIECES", op.pieces), ("u32 BATCH", (2048 / key_size).clamp(1, 16))]);
    let name = format!("delta_steps_{key_size}x{value_size}");
    let entry = include_str!("steps.cu").replace("$name", &name);
    Source {
        name,
        code: [MACHINE, SCALAR, &sizes(&op.rule, threads), &own, &entry].join("\n"),
        grid: [op.pieces * heads, value_size.div_ceil(threads), 1].map(|size| size as u32),
        block: [threads as u32, 1, 1],
        shared_bytes: 0,
    }
}
