//! The engine's buffers: the limit on them, the scratch memory of plans, and what lies on the host.

use std::any::Any;
use std::sync::{Arc, Weak};

use rushlight_ir::backend::Buffer;
use rushlight_ir::{self as ir, Graph, smallest_offloaded};
use rustc_hash::FxHashMap;

use super::Engine;
use crate::Result;

/// What all plans of one stream share, since they run one after another. Each comes with its size.
#[derive(Default)]
pub(crate) struct Scratch {
    arena: Option<(Buffer, usize)>,
    host: Option<(Buffer, usize)>,
}

impl Scratch {
    pub fn device_bytes(&self) -> usize {
        self.arena.as_ref().map_or(0, |&(_, bytes)| bytes)
    }
}

/// The variables' buffers in host memory, by their addresses, which a weak reference keeps unique.
#[derive(Default)]
pub(crate) struct Hosted(FxHashMap<usize, (Weak<dyn Any + Send + Sync>, usize)>);

impl Hosted {
    pub fn bytes(&self) -> usize {
        let alive = self.0.values().filter(|(buffer, _)| buffer.strong_count() > 0);
        alive.fold(0, |sum, (_, bytes)| sum.saturating_add(*bytes))
    }

    fn insert(&mut self, buffer: &Buffer, bytes: usize) {
        self.0.retain(|_, (buffer, _)| buffer.strong_count() > 0);
        self.0.insert(Arc::as_ptr(buffer).addr(), (Arc::downgrade(buffer), bytes));
    }

    /// Tells `graph` which of its inputs these are.
    pub(super) fn mark(&self, graph: &mut Graph, inputs: &[Buffer]) {
        if !self.0.is_empty() {
            for (input, buffer) in graph.inputs.iter_mut().zip(inputs) {
                input.on_host = self.0.contains_key(&Arc::as_ptr(buffer).addr());
            }
        }
    }
}

impl Engine {
    pub fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        let mut result = self.allocate_within_limit(bytes);
        if matches!(result, Err(ir::Error::OutOfMemory { .. })) && self.scratch.arena.is_some() {
            // An earlier plan may have needed more scratch memory than the next one will.
            self.scratch.arena = None;
            result = self.allocate_within_limit(bytes);
        }
        result.map_err(|error| self.error(error))
    }

    /// Memory for a variable, which is the host's if it `prefers_host` and that is worth it.
    pub fn allocate_variable(&mut self, bytes: usize, prefers_host: bool) -> Result<Buffer> {
        let sized_for = self.economy.memory_bytes.or(self.backend.info().memory_bytes);
        let is_large = bytes > smallest_offloaded(sized_for.unwrap_or(0));
        if !(prefers_host && is_large && self.backend.offloads()) {
            return self.allocate(bytes);
        }
        let buffer = self.backend.allocate_on_host(bytes).map_err(|error| self.error(error))?;
        self.hosted.insert(&buffer, bytes);
        Ok(buffer)
    }

    /// What further buffers may take under the limit, if there is one.
    pub fn room_under_limit(&self) -> Option<usize> {
        self.buffer_limit.map(|limit| limit.saturating_sub(self.backend.memory().live))
    }

    fn allocate_within_limit(&self, bytes: usize) -> ir::Result<Buffer> {
        match self.room_under_limit() {
            Some(free) if bytes > free => {
                Err(ir::Error::OutOfMemory { requested: bytes, free: Some(free) })
            }
            _ => self.backend.allocate(bytes),
        }
    }

    /// The arenas and the host memory of the selected plan.
    pub(super) fn scratch_for_plan(&mut self) -> Result<(Vec<Buffer>, Option<Buffer>)> {
        let plan = self.plans.selected().plan();
        let (arena, host) = (plan.arenas.first().copied().unwrap_or(0), plan.host_bytes);
        // Launches are prepared for an address, so plans that came together get their memory at once.
        let (most_arena, most_host) = self.plans.scratch_of_companions();
        let mut scratch = std::mem::take(&mut self.scratch);
        let grown =
            grow(&mut scratch.arena, arena, most_arena, |it| self.allocate_within_limit(it))
                .and_then(|arena| {
                    let allocate = |bytes| self.backend.allocate_on_host(bytes);
                    Ok((Vec::from_iter(arena), grow(&mut scratch.host, host, most_host, allocate)?))
                });
        self.scratch = scratch;
        grown.map_err(|error| self.error(error))
    }
}

/// A buffer of at least `needed` bytes, unless those are none. A new one has the `wanted` if it can.
fn grow(
    kept: &mut Option<(Buffer, usize)>,
    needed: usize,
    wanted: usize,
    allocate: impl Fn(usize) -> ir::Result<Buffer>,
) -> ir::Result<Option<Buffer>> {
    if needed == 0 {
        return Ok(None);
    }
    if kept.as_ref().is_none_or(|&(_, size)| size < needed) {
        // The old one goes first, so that the two never need to fit side by side.
        *kept = None;
        let sized = |bytes| allocate(bytes).map(|buffer| (buffer, bytes));
        *kept = Some(match sized(needed.max(wanted)) {
            Err(_) if wanted > needed => sized(needed)?,
            result => result?,
        });
    }
    Ok(kept.as_ref().map(|(buffer, _)| buffer.clone()))
}
