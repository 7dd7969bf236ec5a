//! Aligned blocks of memory, which are refused when the machine could not fill them.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::slice;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rushlight_ir::plan::BUFFER_ALIGNMENT;
use rushlight_ir::{Error, Result};

use crate::host;

pub const CACHE_LINE: usize = 64;

/// What is left for the rest of the process.
const HEADROOM: usize = 64 << 20;

/// Asking the system is slow, so it is asked once for this many bytes of small blocks.
const CHECK_INTERVAL: usize = 16 << 20;

/// The bytes in this process's blocks that nothing has written yet. The system commits pages when
/// they are first written, so it still counts these as free.
static UNTOUCHED: AtomicUsize = AtomicUsize::new(0);

/// The bytes allocated since the system was last asked.
static UNCHECKED: AtomicUsize = AtomicUsize::new(0);

/// A pointer that the threads of a step share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address(pub *mut u8);

// SAFETY: an address is only a number until an unsafe call, whose caller rules out races.
unsafe impl Send for Address {}
// SAFETY: a shared address gives no more access than a copy of it.
unsafe impl Sync for Address {}

impl Address {
    #[inline(always)]
    pub fn plus(self, bytes: usize) -> Address {
        Address(self.0.wrapping_add(bytes))
    }

    /// Asks the processor to bring these bytes into its cache. They need not exist.
    #[inline(always)]
    pub fn prefetch(self, bytes: usize) {
        for offset in (0..bytes).step_by(CACHE_LINE) {
            let _line = self.plus(offset).0;
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a prefetch accesses nothing, and every x86-64 processor has it.
            unsafe {
                use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
                _mm_prefetch::<_MM_HINT_T1>(_line.cast());
            }
        }
    }

    /// # Safety
    /// `len` aligned elements lie here, and nothing writes them during `'a`.
    #[inline(always)]
    pub unsafe fn slice<'a, T>(self, len: usize) -> &'a [T] {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts(self.0.cast(), len) }
    }

    /// # Safety
    /// `len` aligned elements lie here, and nothing else reads or writes them during `'a`.
    #[inline(always)]
    pub unsafe fn slice_mut<'a, T>(self, len: usize) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.0.cast(), len) }
    }
}

/// Initialized memory at a multiple of [`BUFFER_ALIGNMENT`].
pub struct Block {
    allocation: Address,
    layout: Layout,
    touched: AtomicBool,
}

impl Block {
    pub fn new(bytes: usize) -> Result<Block> {
        check_room(bytes)?;
        let refused = || Error::OutOfMemory { requested: bytes, free: None };
        // With a larger alignment, the allocator would write the zeros itself instead of mapping them.
        let layout = Layout::array::<u8>(bytes.saturating_add(BUFFER_ALIGNMENT));
        let layout = layout.map_err(|_| refused())?;
        // SAFETY: the layout is not empty.
        let allocation = Address(unsafe { alloc_zeroed(layout) });
        if allocation.0.is_null() {
            return Err(refused());
        }
        #[cfg(target_os = "linux")]
        ask_for_huge_pages(allocation, bytes);
        UNTOUCHED.fetch_add(bytes, Relaxed);
        Ok(Block { allocation, layout, touched: AtomicBool::new(false) })
    }

    pub fn bytes(&self) -> usize {
        self.layout.size() - BUFFER_ALIGNMENT
    }

    /// The block's address, for work that is about to use it.
    pub fn touch(&self) -> Address {
        if !self.touched.swap(true, Relaxed) {
            UNTOUCHED.fetch_sub(self.bytes(), Relaxed);
        }
        // The negated address, modulo the alignment, is the distance to the next multiple.
        self.allocation.plus(self.allocation.0.addr().wrapping_neg() % BUFFER_ALIGNMENT)
    }

    pub fn as_floats(&mut self) -> &mut [f32] {
        // SAFETY: the block is aligned, initialized and borrowed exclusively.
        unsafe { self.touch().slice_mut(self.bytes() / size_of::<f32>()) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.touch();
        // SAFETY: `new` allocated this with the same layout.
        unsafe { dealloc(self.allocation.0, self.layout) };
    }
}

/// Fails unless the machine can fill `bytes` more, on top of every block so far.
pub fn check_room(bytes: usize) -> Result<()> {
    if bytes < CHECK_INTERVAL && UNCHECKED.fetch_add(bytes, Relaxed) + bytes < CHECK_INTERVAL {
        return Ok(());
    }
    if let Some(memory) = host::memory() {
        let free = memory.available.saturating_sub(UNTOUCHED.load(Relaxed) + HEADROOM);
        if bytes > free {
            return Err(Error::OutOfMemory { requested: bytes, free: Some(free) });
        }
    }
    UNCHECKED.store(0, Relaxed);
    Ok(())
}

/// Huge pages make the first touch faster, and spare a matmul a TLB miss on every row.
#[cfg(target_os = "linux")]
fn ask_for_huge_pages(start: Address, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    // Only the whole huge pages inside the allocation are advised.
    let skipped = start.0.addr().wrapping_neg() % HUGE_PAGE;
    let length = bytes.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if length > 0 {
        // SAFETY: the range lies in the allocation, and this advice changes no contents.
        unsafe { libc::madvise(start.plus(skipped).0.cast(), length, libc::MADV_HUGEPAGE) };
    }
}
