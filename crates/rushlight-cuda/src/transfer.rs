//! Copies between the host and a device that keep neither waiting for the other.

use std::sync::{Arc, Mutex};

use rushlight_ir::backend::{Download, IndexFault};
use rushlight_ir::streams::Marker;
use rushlight_ir::{Error, Result};

use crate::driver::{Address, Event, Pinned, Stream};
use crate::memory::{Allocation, Queue, await_others, in_order};
use crate::ordering::{Access, Point};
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
    /// Runs count as its readers, since they may change it side by side.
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
        let stream = self.queue.stream();
        // SAFETY: the record is freed after this use.
        let clear = || unsafe { stream.fill(self.fault.address, FAULT_BYTES, 0) };
        in_order(&stream, &[(&self.fault, Access::Write)], clear).map(drop)
    }

    /// Queues a copy of `data`, waiting only while the ring is full.
    ///
    /// # Safety
    /// The range at `to` must be allocated until the copy has run.
    pub unsafe fn upload(&self, to: Address, data: &[u8], stream: &Stream) -> Result<()> {
        let mut ring = lock(&self.uploads);
        for (to, chunk) in (to..).step_by(CHUNK_BYTES).zip(data.chunks(CHUNK_BYTES)) {
            let slot = ring.next;
            ring.next = (slot + 1) % UPLOAD_SLOTS;
            ring.copied[slot].wait()?;
            // SAFETY: the slot holds a chunk and its last copy has ended; the caller vouches for `to`.
            unsafe {
                let staged = ring.memory.start().add(slot * CHUNK_BYTES);
                staged.copy_from_nonoverlapping(chunk.as_ptr(), chunk.len());
                let from = staged.expose_provenance() as Address;
                stream.copy(from, to, chunk.len())?;
            }
            ring.copied[slot].record(stream)?;
        }
        Ok(())
    }

    /// Queues a copy on the device, which holds up the queue far less than one over the bus would.
    /// Where memory is too short for that, it waits for the queue and reads the original.
    ///
    /// # Safety
    /// `from` must hold `bytes`.
    pub unsafe fn download(
        self: &Arc<Transfers>,
        from: &Allocation,
        bytes: usize,
    ) -> Result<Box<dyn Download>> {
        let (queue, stream) = (&self.queue, &self.queue.stream());
        if bytes == 0 {
            queue.join_streams()?;
        }
        await_others(stream, &[(from, Access::Read), (&self.fault, Access::Write)])?;
        let fits = bytes <= queue.spare_bytes().max(CHUNK_BYTES);
        if fits {
            match queue.allocate(bytes + FAULT_BYTES) {
                Ok(copy) => {
                    let uses =
                        [(from, Access::Read), (&self.fault, Access::Read), (&copy, Access::Write)];
                    // SAFETY: the copy is new and holds both parts; the caller vouches for `from`.
                    let taken = in_order(stream, &uses, || unsafe {
                        stream.copy(from.address, copy.address, bytes)?;
                        stream.copy(self.fault.address, copy.address + bytes as u64, FAULT_BYTES)
                    })?;
                    return Ok(Box::new(Snapshot { copy, bytes, taken, transfers: self.clone() }));
                }
                Err(Error::OutOfMemory { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        stream.synchronize()?;
        // SAFETY: both ranges are allocated, and the idle queue does not change them.
        unsafe {
            let fault = decode_fault(&self.read(self.fault.address, FAULT_BYTES)?);
            Ok(Box::new((self.read(from.address, bytes)?, fault)))
        }
    }

    /// Copies a range to the host now, without waiting for the queue.
    ///
    /// # Safety
    /// The range must be allocated during the call.
    pub unsafe fn read(&self, from: Address, bytes: usize) -> Result<Vec<u8>> {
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
                stream.copy(from, to.expose_provenance() as Address, length)?;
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
    taken: Arc<Point>,
    transfers: Arc<Transfers>,
}

impl Download for Snapshot {
    fn is_ready(&self) -> bool {
        self.taken.is_reached()
    }

    fn wait(self: Box<Self>) -> Result<(Vec<u8>, Option<IndexFault>)> {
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
