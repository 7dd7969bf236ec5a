//! Copies between the host and a device that keep neither waiting for the other.

use std::sync::{Arc, Mutex};

use rushlight_ir::backend::{Download, IndexFault};
use rushlight_ir::{Error, Result};

use crate::driver::{Address, Event, Pinned, Stream, call};
use crate::memory::{Allocation, Queue};
use crate::threads::lock;

const CHUNK_BYTES: usize = 1 << 20;
/// How many chunks may be on their way. Each run takes one, so this also bounds the queue.
const UPLOAD_SLOTS: usize = 32;
/// The fault record is two words: the limit plus one (0 if there is no fault), and the index.
const FAULT_BYTES: usize = 16;

/// A ring of pinned slots, each free again once its event is reached.
struct UploadRing {
    memory: Pinned,
    copied: Vec<Event>,
    next: usize,
}

/// A device's uploads, downloads and fault record.
pub(crate) struct Transfers {
    pub queue: Arc<Queue>,
    pub fault: Allocation,
    uploads: Mutex<UploadRing>,
    /// Downloads cross the bus on this stream, beside the device's work.
    download_stream: Stream,
    download_chunk: Mutex<Pinned>,
}

impl Transfers {
    pub fn new(queue: Arc<Queue>) -> Result<Arc<Transfers>> {
        let context = queue.context();
        let ring = UploadRing {
            memory: Pinned::new(context, UPLOAD_SLOTS * CHUNK_BYTES)?,
            copied: (0..UPLOAD_SLOTS).map(|_| Event::sleeping(context)).collect::<Result<_>>()?,
            next: 0,
        };
        let transfers = Transfers {
            fault: queue.allocate(FAULT_BYTES)?,
            uploads: Mutex::new(ring),
            download_stream: Stream::new(context)?,
            download_chunk: Mutex::new(Pinned::new(context, CHUNK_BYTES)?),
            queue,
        };
        transfers.clear_fault()?;
        Ok(Arc::new(transfers))
    }

    pub fn clear_fault(&self) -> Result<()> {
        // SAFETY: the record is freed in the stream's order.
        unsafe { self.queue.stream.fill(self.fault.address, FAULT_BYTES, 0) }
    }

    /// Queues a copy of `data`, waiting only while the ring is full.
    ///
    /// # Safety
    /// The range at `to` must be allocated until the copy has run.
    pub unsafe fn upload(&self, to: Address, data: &[u8]) -> Result<()> {
        let (stream, mut ring) = (&self.queue.stream, lock(&self.uploads));
        for (to, chunk) in (to..).step_by(CHUNK_BYTES).zip(data.chunks(CHUNK_BYTES)) {
            let slot = ring.next;
            ring.next = (slot + 1) % UPLOAD_SLOTS;
            ring.copied[slot].wait()?;
            // SAFETY: the slot holds a chunk and its last copy has ended; the caller vouches for `to`.
            unsafe {
                let staged = ring.memory.start().add(slot * CHUNK_BYTES);
                staged.copy_from_nonoverlapping(chunk.as_ptr(), chunk.len());
                call!(cuMemcpyHtoDAsync_v2(to, staged.cast(), chunk.len(), stream.raw()))?;
            }
            ring.copied[slot].record(stream)?;
        }
        Ok(())
    }

    /// Queues a copy on the device, which holds up the queue far less than one over the bus would.
    /// Where memory is too short for that, it waits for the queue and reads the original.
    ///
    /// # Safety
    /// The range at `from` must be allocated during the call, and freed in the queue's order.
    pub unsafe fn download(
        self: &Arc<Transfers>,
        from: Address,
        bytes: usize,
    ) -> Result<Box<dyn Download>> {
        let (queue, stream) = (&self.queue, &self.queue.stream);
        // The steps that follow need some of the remaining memory too.
        let room = (queue.context().card.memory_bytes / 4 * 3).saturating_sub(queue.usage().live);
        let fits = bytes <= room.max(CHUNK_BYTES);
        match fits.then(|| queue.allocate(bytes + FAULT_BYTES)) {
            Some(Ok(copy)) => {
                // SAFETY: the copy is new and holds both parts; the caller vouches for `from`.
                unsafe {
                    stream.copy(from, copy.address, bytes)?;
                    stream.copy(self.fault.address, copy.address + bytes as u64, FAULT_BYTES)?;
                }
                let taken = Event::spinning(queue.context())?;
                taken.record(stream)?;
                Ok(Box::new(Snapshot { copy, bytes, taken, transfers: self.clone() }))
            }
            None | Some(Err(Error::OutOfMemory { .. })) => {
                stream.synchronize()?;
                // SAFETY: both ranges are allocated, and the idle queue does not change them.
                unsafe {
                    let fault = decode_fault(&self.read(self.fault.address, FAULT_BYTES)?);
                    Ok(Box::new((self.read(from, bytes)?, fault)))
                }
            }
            Some(Err(error)) => Err(error),
        }
    }

    /// Copies a range to the host now, without waiting for the queue.
    ///
    /// # Safety
    /// The range must be allocated during the call.
    unsafe fn read(&self, from: Address, bytes: usize) -> Result<Vec<u8>> {
        let (stream, mut data) = (&self.download_stream, Vec::<u8>::new());
        data.try_reserve_exact(bytes).map_err(|_| {
            Error::Failed(format!("the host has no memory for a download of {bytes} bytes"))
        })?;
        while data.len() < bytes {
            let (from, length) = (from + data.len() as u64, CHUNK_BYTES.min(bytes - data.len()));
            // A large download from another thread must not keep a small one waiting for the chunk.
            let chunk = self.download_chunk.try_lock();
            // SAFETY: either target has room for `length` bytes, all written once the stream is idle.
            unsafe {
                let end = data.as_mut_ptr().add(data.len());
                let to = chunk.as_ref().map_or(end, |chunk| chunk.start());
                call!(cuMemcpyDtoHAsync_v2(to.cast(), from, length, stream.raw()))?;
                stream.synchronize()?;
                if to != end {
                    end.copy_from_nonoverlapping(to, length);
                }
                data.set_len(data.len() + length);
            }
        }
        Ok(data)
    }
}

impl Drop for Transfers {
    fn drop(&mut self) {
        // Queued uploads still read the ring.
        self.queue
            .context()
            .release(|| lock(&self.uploads).copied.iter().try_for_each(Event::wait));
    }
}

/// A buffer's contents followed by the fault record, as they were at one point of the queue.
struct Snapshot {
    copy: Allocation,
    bytes: usize,
    taken: Event,
    transfers: Arc<Transfers>,
}

impl Download for Snapshot {
    fn is_ready(&self) -> bool {
        self.transfers.queue.context().bind().is_err() || self.taken.is_reached()
    }

    fn wait(self: Box<Self>) -> Result<(Vec<u8>, Option<IndexFault>)> {
        self.transfers.queue.context().bind()?;
        self.taken.wait()?;
        // SAFETY: we hold the copy, which has this size.
        let mut data = unsafe { self.transfers.read(self.copy.address, self.bytes + FAULT_BYTES)? };
        let fault = decode_fault(&data[self.bytes..]);
        data.truncate(self.bytes);
        Ok((data, fault))
    }
}

fn decode_fault(record: &[u8]) -> Option<IndexFault> {
    let (words, _) = record.as_chunks();
    let limit = u64::from_le_bytes(words[0]).checked_sub(1)?;
    Some(IndexFault { index: i64::from_le_bytes(words[1]), limit: limit as usize })
}
