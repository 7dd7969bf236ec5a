//! How much a pass and the cache may hold, and the few sizes that passes come in.

use rushlight::Device;

use super::pages::PAGE_SIZE;
use super::pass::{PassSizes, Piece};
use super::request::Request;

/// A pass of prompts has a row for so many of its tokens.
const TOKENS_PER_PROMPT: usize = 8;
/// The pages that are listed for a row at first.
const FIRST_WIDTH: usize = 2048 / PAGE_SIZE;

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    /// The sequences that run at once.
    pub rows: usize,
    /// The tokens that a pass of prompts reads.
    pub prompt_tokens: usize,
    /// The tokens that its pieces see together, which are no fewer than the longest prompt has.
    pub prompt_keys: usize,
    /// The pages of all sequences. One that runs alone may take more.
    pub pages: usize,
    /// Whether filler costs little and a plan much, as with CUDA, whose kernels must be compiled.
    pub is_coarse: bool,
    /// Whether sequences with one prompt read it once. A state is of no use to one that joins later.
    pub shares_prompts: bool,
}

impl Limits {
    /// Those of a device with memory to spare.
    pub fn widest(requests: &[Request<'_>], batch: usize, device: &Device) -> Self {
        let is_coarse = matches!(device.info().backend(), "cuda" | "dry");
        let rows = batch.min(requests.len()).max(1);
        let mut limits = Limits {
            rows,
            prompt_tokens: usize::MAX,
            prompt_keys: 0,
            pages: usize::MAX,
            is_coarse,
            shares_prompts: true,
        };
        let lengths = requests.iter().map(|request| request.prompt.len());
        let (all, longest) = (lengths.clone().sum(), lengths.max().unwrap_or(0));
        limits.prompt_tokens = limits.token_room(all).min(if is_coarse { 2048 } else { 512 });
        limits.prompt_keys = key_room(longest + limits.prompt_tokens, limits.prompt_tokens);
        limits
    }

    /// The pieces of a pass of prompts.
    pub fn prompt_rows(&self) -> usize {
        self.prompt_tokens.div_ceil(TOKENS_PER_PROMPT).min(self.rows)
    }

    pub fn sizes_for(&self, pieces: &[Piece<'_>]) -> PassSizes {
        let lengths = pieces.iter().map(|piece| piece.positions.end);
        let longest = lengths.clone().max().unwrap_or(0);
        if pieces.iter().all(|piece| piece.ids.is_none()) {
            return self.of_decoding(pieces.len(), longest);
        }
        let tokens: usize = pieces.iter().map(|piece| piece.positions.len()).sum();
        self.of_prompts(tokens.max(pieces.len() * TOKENS_PER_PROMPT), lengths.sum(), longest)
    }

    pub fn of_decoding(&self, rows: usize, longest: usize) -> PassSizes {
        let rows = if self.is_coarse && rows > 1 { room(rows, 16, 4) } else { room(rows, 1, 2) };
        let rows = rows.min(self.rows);
        PassSizes { tokens: rows, keys: 0, rows, width: width(longest) }
    }

    pub fn of_prompts(&self, tokens: usize, keys: usize, longest: usize) -> PassSizes {
        let tokens = self.token_room(tokens);
        let rows = Limits { prompt_tokens: tokens, ..*self }.prompt_rows();
        PassSizes {
            tokens,
            keys: key_room(keys, tokens).min(self.prompt_keys),
            rows,
            width: width(longest),
        }
    }

    fn token_room(&self, tokens: usize) -> usize {
        let tokens = if self.is_coarse { room(tokens, 32, 8) } else { room(tokens, 8, 2) };
        tokens.min(self.prompt_tokens)
    }
}

/// The keys that no piece sees cost only their copy, so few sizes do.
fn key_room(keys: usize, tokens: usize) -> usize {
    room(keys, 2 * tokens, 4)
}

fn width(longest: usize) -> usize {
    room(longest.div_ceil(PAGE_SIZE), FIRST_WIDTH, 4)
}

/// The first of `least`, `least * step` and so on that holds `count`.
fn room(count: usize, mut least: usize, step: usize) -> usize {
    while least < count {
        least *= step;
    }
    least
}
