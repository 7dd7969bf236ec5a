//! Timestamps, written only at the boundaries of passes, since browsers and Apple's GPUs allow no
//! others, and read back through a ring of buffers.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use rushlight_ir::streams::{Marker, Span};
use rushlight_ir::{Error, Result};
use wgpu::BufferUsages;

use crate::markers::{Point, Ticks};
use crate::memory::Memory;
use crate::queue::{Ticket, lock};

/// The most timed passes in a submission.
pub(crate) const MOST_PASSES: usize = 128;
const TIMESTAMP_BYTES: usize = wgpu::QUERY_SIZE as usize;
const SLOT_BYTES: usize = 2 * MOST_PASSES * TIMESTAMP_BYTES;

/// Some drivers write no timestamps for a pass without a dispatch.
const IDLE_SHADER: &str = "@compute @workgroup_size(1) fn main() {}";

/// A device's timestamps. They take nothing until they are first used.
pub(crate) struct Timestamps {
    memory: Arc<Memory>,
    clock: Mutex<Option<Arc<Clock>>>,
}

impl Timestamps {
    pub fn of(memory: &Arc<Memory>) -> Option<Arc<Timestamps>> {
        let has_them = memory.queue.device.features().contains(wgpu::Features::TIMESTAMP_QUERY);
        has_them.then(|| Arc::new(Timestamps { memory: memory.clone(), clock: Mutex::default() }))
    }

    pub fn clock(&self) -> Result<Arc<Clock>> {
        match &mut *lock(&self.clock) {
            Some(clock) => Ok(clock.clone()),
            empty => Ok(empty.insert(Arc::new(Clock::new(&self.memory)?)).clone()),
        }
    }
}

/// Each submission copies its timestamps out before the next writes any, so one set serves all.
pub(crate) struct Clock {
    memory: Arc<Memory>,
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    idle: wgpu::ComputePipeline,
    /// The read-back buffers that are free. Timers and the profiler bound how many are busy.
    ring: Arc<Mutex<VecDeque<wgpu::Buffer>>>,
}

impl Clock {
    fn new(memory: &Arc<Memory>) -> Result<Clock> {
        let (device, label) = (&memory.queue.device, Some("timestamps"));
        let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
        let resolved = memory.buffer(SLOT_BYTES, usage, SLOT_BYTES)?;
        memory.queue.guard(|| {
            let (ty, count) = (wgpu::QueryType::Timestamp, 2 * MOST_PASSES as u32);
            let queries = device.create_query_set(&wgpu::QuerySetDescriptor { label, ty, count });
            let source = wgpu::ShaderSource::Wgsl(IDLE_SHADER.into());
            let idle = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: None,
                module: &device
                    .create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
                entry_point: None,
                compilation_options: Default::default(),
                cache: None,
            });
            Clock { memory: memory.clone(), queries, resolved, idle, ring: Arc::default() }
        })
    }

    /// The descriptor of a submission's pass with this number.
    pub fn pass(&self, number: usize) -> wgpu::ComputePassDescriptor<'_> {
        let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
            query_set: &self.queries,
            beginning_of_pass_write_index: Some(2 * number as u32),
            end_of_pass_write_index: Some(2 * number as u32 + 1),
        });
        wgpu::ComputePassDescriptor { label: None, timestamp_writes }
    }

    /// Submits the timed `passes` that `encode` writes, and returns the span of each.
    pub fn submit(
        &self,
        passes: usize,
        encode: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<Vec<Span>> {
        let (queue, bytes) = (&self.memory.queue, 2 * passes * TIMESTAMP_BYTES);
        let free = lock(&self.ring).pop_front();
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        let slot = match free {
            Some(slot) => Ok(slot),
            None => self.memory.buffer(SLOT_BYTES, usage, SLOT_BYTES),
        };
        // Part of a run may have been submitted, so this must not pass for a harmless lack of memory.
        let slot =
            slot.map_err(|error| Error::Failed(format!("no buffer for timestamps: {error}")))?;
        queue.guard(|| {
            let mut encoder = queue.device.create_command_encoder(&Default::default());
            encode(&mut encoder);
            encoder.resolve_query_set(&self.queries, 0..2 * passes as u32, &self.resolved, 0);
            encoder.copy_buffer_to_buffer(&self.resolved, 0, &slot, 0, bytes as u64);
            queue.queue.submit([encoder.finish()]);
        })?;

        let (ticket, ticks) = (Ticket::new(queue), Ticks::default());
        let point = |position| -> Arc<dyn Marker> {
            let time = Some((ticks.clone(), position));
            Arc::new(Point { memory: self.memory.clone(), ticket: ticket.number, time })
        };
        let spans = (0..passes).map(|pass| [2 * pass, 2 * pass + 1].map(point)).collect();
        let (ring, mapped) = (self.ring.clone(), slot.clone());
        // A buffer that fails to map is dropped, and a new one takes its place when it is needed.
        let on_mapped = move |result: std::result::Result<(), wgpu::BufferAsyncError>| {
            if result.is_ok()
                && let Some(read) = read_ticks(&mapped, bytes)
            {
                ticks.get_or_init(|| read);
                mapped.unmap();
                lock(&ring).push_back(mapped);
            }
            drop(ticket);
        };
        queue.guard(|| slot.map_async(wgpu::MapMode::Read, .., on_mapped))?;
        Ok(spans)
    }

    /// A timed marker behind all that has been submitted, by us or by an application.
    pub fn mark(&self) -> Result<Arc<dyn Marker>> {
        let spans = self.submit(1, |encoder| {
            let mut pass = encoder.begin_compute_pass(&self.pass(0));
            pass.set_pipeline(&self.idle);
            pass.dispatch_workgroups(1, 1, 1);
        })?;
        Ok(spans[0][1].clone())
    }
}

fn read_ticks(buffer: &wgpu::Buffer, bytes: usize) -> Option<Vec<u64>> {
    let mapped = buffer.get_mapped_range(..).ok()?;
    Some(mapped[..bytes].as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
}
