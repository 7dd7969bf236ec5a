//! A device's buffers: their sum, and the reuse of freed ones.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use rushlight_ir::backend::{Buffer, MemoryUse};
use rushlight_ir::{Error, Result};

use crate::lock::lock;
use crate::memory::{Address, Block};

/// The system allocator unmaps large blocks, so a loop would fault their pages in on every turn.
/// Freed blocks of at least this size are kept for the next request of the same size.
const SMALLEST_SPARE: usize = 64 << 10;
const MOST_SPARE_BYTES: usize = 512 << 20;
const MOST_SPARES: usize = 64;

#[derive(Clone, Default)]
pub struct Buffers(Arc<Mutex<Ledger>>);

#[derive(Default)]
struct Ledger {
    usage: MemoryUse,
    /// The oldest first.
    spares: VecDeque<Block>,
    keeps_no_spares: bool,
}

/// What a [`Buffer`] of this back end is.
struct Lease {
    /// Present until the lease is dropped.
    block: Option<Block>,
    owner: Buffers,
}

impl Buffers {
    pub fn usage(&self) -> MemoryUse {
        lock(&self.0).usage
    }

    /// Under a limit, they would count against it.
    pub fn keep_no_spares(&self) {
        let mut ledger = lock(&self.0);
        (ledger.spares, ledger.keeps_no_spares) = (VecDeque::new(), true);
    }

    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let mut ledger = lock(&self.0);
        let spare = ledger.spares.iter().rposition(|block| block.bytes() == bytes);
        let block = match spare.and_then(|position| ledger.spares.remove(position)) {
            Some(block) => block,
            None => Block::new(bytes).or_else(|_| {
                ledger.spares.clear();
                Block::new(bytes)
            })?,
        };
        ledger.usage.live += bytes;
        ledger.usage.peak = ledger.usage.peak.max(ledger.usage.live);
        Ok(Arc::new(Lease { block: Some(block), owner: self.clone() }))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(block) = self.block.take() else { return };
        let Ledger { usage, spares, keeps_no_spares } = &mut *lock(&self.owner.0);
        usage.live -= block.bytes();
        if !*keeps_no_spares && (SMALLEST_SPARE..=MOST_SPARE_BYTES).contains(&block.bytes()) {
            spares.push_back(block);
            while spares.len() > MOST_SPARES
                || spares.iter().map(Block::bytes).sum::<usize>() > MOST_SPARE_BYTES
            {
                spares.pop_front();
            }
        }
    }
}

/// The address of `buffer`, for work that is about to use its first `bytes`.
pub fn address_of(buffer: &Buffer, bytes: usize) -> Result<Address> {
    let block = buffer.downcast_ref::<Lease>().and_then(|lease| lease.block.as_ref());
    match block {
        Some(block) if block.bytes() >= bytes => Ok(block.touch()),
        _ => Err(Error::Failed(format!("this is not a CPU buffer of at least {bytes} bytes"))),
    }
}
