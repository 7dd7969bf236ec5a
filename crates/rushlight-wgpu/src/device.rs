//! An opened device.

use std::sync::{Arc, Mutex};

use rushlight_ir::backend::{
    ASSUMED_MEMORY_BYTES, Buffer, DeviceInfo, Download, Limits, MemoryUse, Program,
};
use rushlight_ir::library::AttentionProblem;
use rushlight_ir::plan::{Action, Step};
use rushlight_ir::streams::Marker;
use rushlight_ir::{Backend, DType, Error, Graph, Plan, Result, Target};

use crate::capabilities::{Capabilities, Matrices};
use crate::markers::Point;
use crate::memory::{Memory, STORAGE};
use crate::pipelines::Pipelines;
use crate::program::WgpuProgram;
use crate::queue::{Queue, lock};
use crate::shaders::{self, Dispatch};
use crate::shared::Shared;
use crate::timestamps::Timestamps;
use crate::transfer::{self, FAULT_BYTES, Readback};
use crate::trials;

/// The operands of a selection, which fusion cannot go below.
const FEWEST_OPERANDS: usize = 3;
/// No API tells what the desktop and other programs hold, so one part in so many is left to them.
const OTHERS_SHARE: usize = 10;
/// The driver's own memory, with the pipelines, and the blocks of wgpu's allocator that are not full.
const OVERHEAD_BYTES: usize = 400_000_000;

/// What to request of `adapter`: its real limits, and the optional features that kernels use.
pub fn device_descriptor(adapter: &wgpu::Adapter) -> wgpu::DeviceDescriptor<'static> {
    let mut wanted = wgpu::Features::SUBGROUP | wgpu::Features::TIMESTAMP_QUERY;
    let mut experimental_features = wgpu::ExperimentalFeatures::disabled();
    if Matrices::of(adapter).is_some() {
        wanted |= Matrices::FEATURES;
        // SAFETY: the shaders use only a shape and types that the adapter lists, and only in
        // their workgroup's memory.
        experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
    }
    wgpu::DeviceDescriptor {
        label: Some("rushlight"),
        required_features: adapter.features() & wanted,
        required_limits: adapter.limits(),
        experimental_features,
        ..Default::default()
    }
}

/// A back end on `device`, within the limits and features that it was opened with.
///
/// It sets none of the device's callbacks, so an application may go on using the device. It is
/// held to the memory that `info` names, since some drivers promise any amount. Only the `adapter`
/// knows which cooperative matrices there are.
pub fn open(
    info: DeviceInfo,
    device: wgpu::Device,
    queue: wgpu::Queue,
    adapter: Option<&wgpu::Adapter>,
) -> Result<Box<dyn Backend>> {
    let (capabilities, pipelines) = (Capabilities::of(&device, info.kind)?, Pipelines::of(&device));
    // A software adapter gains nothing by them, and takes minutes to compile their shaders.
    let may_use_matrices =
        device.features().contains(Matrices::FEATURES) && !capabilities.is_software;
    let claimed = if may_use_matrices { adapter.and_then(Matrices::of) } else { None };
    let memory = Memory::new(Queue::new(device, queue), capabilities.page_bytes, info.memory_bytes);
    if memory.queue.device.adapter_info().backend == wgpu::Backend::Gl {
        check_compute_shaders(&memory.queue, &capabilities, &pipelines)?;
    }
    let fault = memory.buffer(FAULT_BYTES, STORAGE, FAULT_BYTES)?;
    let timestamps = Timestamps::of(&memory);
    let shared = Shared { capabilities, memory, pipelines, timestamps, fault };
    Ok(Box::new(Device { info, shared, claimed, for_f16: Mutex::default() }))
}

/// An OpenGL context can report the limits of compute shaders in a version that has none.
fn check_compute_shaders(
    queue: &Queue,
    device: &Capabilities,
    pipelines: &Pipelines,
) -> Result<()> {
    let sample = shaders::sample(device)?;
    pipelines.get(queue, &[&sample]).map(drop).map_err(|error| {
        let cause = error.to_string();
        Error::Unavailable(format!(
            "wgpu cannot run compute shaders on this OpenGL driver; try Vulkan ({})",
            cause.trim_end().lines().last().unwrap_or_default().trim()
        ))
    })
}

struct Device {
    info: DeviceInfo,
    shared: Shared,
    /// The matrices that the adapter lists.
    claimed: Option<Matrices>,
    /// The capabilities after the trials, which wait for the first graph with f16.
    for_f16: Mutex<Option<Capabilities>>,
}

impl Device {
    fn capabilities_for(&self, graph: &Graph) -> Result<Capabilities> {
        if graph.nodes.iter().all(|node| node.dtype != DType::F16) {
            return Ok(self.shared.capabilities);
        }
        let mut known = lock(&self.for_f16);
        match *known {
            Some(capabilities) => Ok(capabilities),
            None => Ok(*known.insert(trials::for_f16(&self.shared, self.claimed)?)),
        }
    }

    /// Those of each step.
    fn dispatches(plan: &Plan, capabilities: &Capabilities) -> Result<Vec<Vec<Dispatch>>> {
        let of_step = |step: &Step| {
            shaders::dispatches(step, capabilities).map_err(|error| {
                Error::Unsupported(format!("{error}, in the work of {}", step.source))
            })
        };
        plan.steps.iter().map(of_step).collect()
    }
}

struct Planner<'a> {
    device: &'a Capabilities,
    limits: Limits,
    memory_bytes: usize,
}

impl Target for Planner<'_> {
    fn limits(&self) -> Limits {
        self.limits
    }

    fn decline_attention(&self, problem: &AttentionProblem) -> Option<String> {
        shaders::decline_attention(problem)
    }

    fn workspace_bytes(&self, action: &Action) -> Result<usize> {
        Ok(shaders::workspace_bytes(action, self.device))
    }

    fn memory_bytes(&self) -> Option<usize> {
        Some(self.memory_bytes)
    }

    fn page_bytes(&self) -> Option<usize> {
        Some(self.device.page_bytes)
    }
}

impl Backend for Device {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn memory(&self) -> MemoryUse {
        self.shared.memory.usage()
    }

    fn room_bytes(&self) -> Option<usize> {
        let all = self.info.memory_bytes?;
        Some((all - all / OTHERS_SHARE).saturating_sub(self.memory().live))
    }

    fn overhead_bytes(&self) -> usize {
        OVERHEAD_BYTES
    }

    fn is_usable(&self) -> bool {
        self.shared.memory.queue.check().is_ok()
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Ok(Arc::new(self.shared.memory.allocate(bytes)?))
    }

    fn upload(&self, buffer: &Buffer, offset: usize, data: &[u8]) -> Result<()> {
        let memory = &self.shared.memory;
        transfer::upload(memory, memory.find(buffer, offset + data.len())?, offset, data)
    }

    fn download(&self, buffer: &Buffer, bytes: usize) -> Result<Box<dyn Download>> {
        let Shared { memory, fault, .. } = &self.shared;
        let mut sources = transfer::by_pages(memory, memory.find(buffer, bytes)?, 0..bytes);
        sources.push((fault, 0..FAULT_BYTES));
        let readback = Box::new(Readback::start(memory, &sources)?);
        if memory.queue.device.adapter_info().backend == wgpu::Backend::Gl {
            // Polling takes OpenGL's one context, and wgpu panics if another thread holds it for long.
            return Ok(Box::new(readback.wait()?));
        }
        Ok(readback)
    }

    fn clear_fault(&self) -> Result<()> {
        let queue = &self.shared.memory.queue;
        queue.guard(|| queue.queue.write_buffer(&self.shared.fault, 0, &[0; FAULT_BYTES]))
    }

    /// An operand takes a binding for each page that one workgroup reaches. Where that makes too
    /// many, the graph is planned again with smaller kernels.
    fn plan(&self, graph: &Graph) -> Result<Plan> {
        let capabilities = self.capabilities_for(graph)?;
        let mut target = Planner {
            device: &capabilities,
            limits: self.shared.capabilities.limits(),
            memory_bytes: self.info.memory_bytes.unwrap_or(ASSUMED_MEMORY_BYTES),
        };
        loop {
            let plan = rushlight_ir::compile(graph, &target)?;
            plan.arenas.iter().try_for_each(|&bytes| self.shared.memory.check_capacity(bytes))?;
            match Device::dispatches(&plan, &capabilities) {
                Err(_) if target.limits.kernel_operands > FEWEST_OPERANDS => {
                    target.limits.kernel_operands /= 2;
                }
                found => return found.map(|_| plan),
            }
        }
    }

    fn prepare(&self, graph: &Graph, plan: Plan) -> Result<Box<dyn Program>> {
        let steps = Device::dispatches(&plan, &self.capabilities_for(graph)?)?;
        Ok(Box::new(WgpuProgram::new(plan, &steps, &self.shared)?))
    }

    fn mark(&self, timed: bool) -> Result<Arc<dyn Marker>> {
        match &self.shared.timestamps {
            Some(timestamps) if timed => timestamps.clock()?.mark(),
            _ => Point::untimed(&self.shared.memory),
        }
    }

    fn has_timestamps(&self) -> bool {
        self.shared.timestamps.is_some()
    }
}
