//! Copies between the host and the device.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::{Wake, Waker};

use rushlight_ir::backend::{Download, IndexFault};
use rushlight_ir::{Error, Result};
use wgpu::BufferUsages;

use crate::memory::{Allocation, Memory};
use crate::polling::{self, CAN_WAIT};
use crate::queue::{lock, lost};

/// The size of the record in `fault.wgsl`.
pub(crate) const FAULT_BYTES: usize = 16;
/// Bounds the staging memory of an upload, together with the bound on the queue.
const UPLOAD_PIECE_BYTES: usize = 32 << 20;
/// wgpu copies whole words.
const WORD: usize = wgpu::COPY_BUFFER_ALIGNMENT as usize;

/// Queues a copy of `data` into `allocation`, from `start` on.
pub(crate) fn upload(
    memory: &Memory,
    allocation: &Allocation,
    mut start: usize,
    mut data: &[u8],
) -> Result<()> {
    let queue = &memory.queue;
    while !data.is_empty() {
        let (page, offset) =
            (&allocation.pages[start / memory.page_bytes], start % memory.page_bytes);
        let length = data.len().min(UPLOAD_PIECE_BYTES).min(memory.page_bytes - offset);
        let piece = &data[..length];
        (start, data) = (start + length, &data[length..]);
        let (words, rest) = piece.split_at(piece.len() - piece.len() % WORD);
        let mut last_word = [0; WORD];
        last_word[..rest.len()].copy_from_slice(rest);
        queue.guard(|| {
            queue.queue.write_buffer(page, offset as u64, words);
            if !rest.is_empty() {
                queue.queue.write_buffer(page, (offset + words.len()) as u64, &last_word);
            }
            queue.queue.submit([]);
        })?;
        queue.keep_bounded();
    }
    Ok(())
}

/// Waits for the `bytes` of `allocation` from `start` on, which a word divides.
pub(crate) fn read(
    memory: &Arc<Memory>,
    allocation: &Allocation,
    start: usize,
    bytes: usize,
) -> Result<Vec<u8>> {
    Readback::start(memory, &by_pages(memory, allocation, start..start + bytes))?.into_bytes()
}

/// The part of `range` in each page that has one.
pub(crate) fn by_pages<'a>(
    memory: &Memory,
    allocation: &'a Allocation,
    range: Range<usize>,
) -> Vec<(&'a wgpu::Buffer, Range<usize>)> {
    let part = |(number, page): (usize, _)| {
        let within =
            |at: usize| at.saturating_sub(number * memory.page_bytes).min(memory.page_bytes);
        (page, within(range.start)..within(range.end))
    };
    allocation.pages.iter().enumerate().map(part).filter(|(_, part)| !part.is_empty()).collect()
}

/// Buffers on their way to the host.
pub(crate) struct Readback {
    /// Each with the number of its bytes that count.
    staged: Vec<(wgpu::Buffer, usize)>,
    mapping: Arc<Mapping>,
    /// The error scopes that must end before the bytes can be trusted.
    scopes: u64,
    /// The markers before it, which must count as reached once it has ended.
    markers: u64,
    memory: Arc<Memory>,
}

struct Mapping {
    unfinished: AtomicUsize,
    has_failed: AtomicBool,
}

impl Readback {
    /// Queues a copy of each of `sources`.
    pub fn start(
        memory: &Arc<Memory>,
        sources: &[(&wgpu::Buffer, Range<usize>)],
    ) -> Result<Readback> {
        let (queue, total) = (&memory.queue, sources.iter().map(|(_, range)| range.len()).sum());
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let stage = |(_, range): &(_, Range<usize>)| {
            Ok((memory.buffer(range.len(), usage, total)?, range.len()))
        };
        let staged: Vec<_> = sources.iter().map(stage).collect::<Result<_>>()?;
        queue.guard(|| {
            let mut encoder = queue.device.create_command_encoder(&Default::default());
            for ((source, range), (buffer, bytes)) in sources.iter().zip(&staged) {
                encoder.copy_buffer_to_buffer(
                    source,
                    range.start as u64,
                    buffer,
                    0,
                    bytes.next_multiple_of(WORD) as u64,
                );
            }
            queue.queue.submit([encoder.finish()]);
        })?;
        let mapping =
            Arc::new(Mapping { unfinished: staged.len().into(), has_failed: false.into() });
        queue.guard(|| {
            for (buffer, _) in &staged {
                let (mapping, waiters) = (mapping.clone(), queue.waiters.clone());
                buffer.map_async(wgpu::MapMode::Read, .., move |result| {
                    mapping.has_failed.fetch_or(result.is_err(), Ordering::Relaxed);
                    mapping.unfinished.fetch_sub(1, Ordering::Release);
                    waiters.wake();
                });
            }
        })?;
        let markers = lock(&queue.callbacks).issued();
        Ok(Readback {
            staged,
            mapping,
            markers,
            scopes: queue.started_scopes(),
            memory: memory.clone(),
        })
    }

    fn has_ended(&self) -> bool {
        let queue = &self.memory.queue;
        let is_mapped = self.mapping.unfinished.load(Ordering::Acquire) == 0
            && lock(&queue.callbacks).have_run_up_to(self.markers);
        queue.check().is_err() || (is_mapped && queue.ended_scopes() >= self.scopes)
    }

    /// Waits for the bytes of all the sources, one after another.
    pub fn into_bytes(self) -> Result<Vec<u8>> {
        let queue = &self.memory.queue;
        polling::wait_until(&queue.device, || self.has_ended());
        if !CAN_WAIT && !self.has_ended() {
            let message = "a browser cannot wait for the GPU: await the read instead";
            return Err(Error::Unsupported(message.into()));
        }
        queue.check()?;
        if !self.has_ended() || self.mapping.has_failed.load(Ordering::Relaxed) {
            return Err(queue.fail(lost()));
        }
        let mut bytes = Vec::with_capacity(self.staged.iter().map(|(_, len)| len).sum());
        for (buffer, len) in &self.staged {
            let mapped = buffer.get_mapped_range(..).map_err(|_| queue.fail(lost()))?;
            bytes.extend_from_slice(&mapped[..*len]);
        }
        Ok(bytes)
    }
}

/// The last source is the record of index faults.
impl Download for Readback {
    fn is_ready(&self) -> bool {
        polling::wait_until(&self.memory.queue.device, || true);
        self.has_ended()
    }

    fn wake_when_ready(&self, waker: &Waker) {
        self.memory.queue.waiters.add(waker);
        if CAN_WAIT || self.has_ended() {
            waker.wake_by_ref();
        }
    }

    fn wait(self: Box<Self>) -> Result<(Vec<u8>, Option<IndexFault>)> {
        let mut bytes = self.into_bytes()?;
        let record = bytes.split_off(bytes.len() - FAULT_BYTES);
        let word = |at: usize| u32::from_le_bytes(record.as_chunks().0[at]);
        let index = (i64::from(word(3)) << 32) | i64::from(word(2));
        Ok((bytes, (word(0) != 0).then_some(IndexFault { index, limit: word(1) as usize })))
    }
}
