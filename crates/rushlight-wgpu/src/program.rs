//! A plan that is ready to run: its dispatches, their arguments and their bind groups.

use std::iter::zip;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;

use rushlight_ir::backend::{Bindings, Buffer, Program};
use rushlight_ir::library::Collective;
use rushlight_ir::plan::{BUFFER_ALIGNMENT, Place, Region, SCALAR_SLOT_BYTES};
use rushlight_ir::streams::{HostMarker, Span};
use rushlight_ir::{Error, Plan, Result};

use crate::memory::{Allocation, Memory};
use crate::pipelines::Pipeline;
use crate::shaders::{Arg, Binding, Dispatch, QUAD_BYTES};
use crate::shared::Shared;
use crate::timestamps::{Clock, MOST_PASSES, Timestamps};
use crate::transfer;

/// The GPU starts on this many dispatches while the next are encoded.
const MOST_IN_SUBMISSION: usize = MOST_PASSES;

pub(crate) struct WgpuProgram {
    plan: Plan,
    submissions: Vec<Submission>,
    /// Each with the number of submissions before it, and its input and output.
    collectives: Vec<(usize, (Collective, [Place; 2]))>,
    /// The scalar slots, if a shader reads them from memory and not from its arguments.
    scalars: Option<Allocation>,
    /// The name of each dispatch of each step.
    names: Vec<Vec<String>>,
    timestamps: Option<Arc<Timestamps>>,
    memory: Arc<Memory>,
    fault: wgpu::Buffer,
}

#[derive(Default)]
struct Submission {
    launches: Vec<Launch>,
    work: u64,
    /// The arguments of all the launches.
    args: Vec<u8>,
    /// Where a word of the scalar slots goes in `args`, and where it comes from.
    scalar_words: Vec<(usize, usize)>,
    uniform: Option<wgpu::Buffer>,
}

struct Launch {
    pipeline: Pipeline,
    groups: [u32; 3],
    args: Range<usize>,
    bindings: Vec<Binding>,
    checks_indices: bool,
    /// The latest bind group, with the allocation behind each binding.
    bound: Option<(wgpu::BindGroup, Vec<u64>)>,
}

impl WgpuProgram {
    /// `steps` holds the dispatches of each step of `plan`.
    pub fn new(plan: Plan, steps: &[Vec<Dispatch>], device: &Shared) -> Result<WgpuProgram> {
        let memory = device.memory.clone();
        let dispatches: Vec<&Dispatch> = steps.iter().flatten().collect();
        let mut submissions: Vec<Submission> = Vec::new();
        let mut pipelines = device.pipelines.get(&memory.queue, &dispatches)?.into_iter();
        let mut collectives = Vec::new();
        for (step, own) in zip(&plan.steps, steps) {
            if let Some(collective) = step.action.collective() {
                collectives.push((submissions.len(), collective));
            }
            for (dispatch, pipeline) in zip(own, &mut pipelines) {
                let is_open =
                    collectives.last().is_none_or(|&(before, _)| before < submissions.len());
                let has_room = submissions.last().is_some_and(|last| {
                    last.launches.len() < MOST_IN_SUBMISSION
                        && last.work.saturating_add(dispatch.work)
                            <= device.capabilities.submission_work
                });
                if !(is_open && has_room) {
                    submissions.push(Submission::default());
                }
                submissions.last_mut().expect("there is one now").push(dispatch, pipeline);
            }
        }
        for submission in &mut submissions {
            let usage = wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST;
            let bytes = submission.args.len();
            submission.uniform = Some(memory.buffer(bytes, usage, bytes)?);
        }
        let mut bindings = dispatches.iter().flat_map(|dispatch| &dispatch.bindings);
        let binds_scalars = bindings.any(|binding| binding.region == Region::Scalars);
        let scalars = if binds_scalars {
            Some(memory.allocate(plan.scalars * SCALAR_SLOT_BYTES)?)
        } else {
            None
        };
        let names = |step: &Vec<Dispatch>| step.iter().map(|launch| launch.name.clone()).collect();
        Ok(WgpuProgram {
            plan,
            submissions,
            collectives,
            scalars,
            names: steps.iter().map(names).collect(),
            timestamps: device.timestamps.clone(),
            memory,
            fault: device.fault.clone(),
        })
    }
}

impl Submission {
    fn push(&mut self, dispatch: &Dispatch, pipeline: Pipeline) {
        let start = self.args.len();
        for &arg in &dispatch.args {
            let word = match arg {
                Arg::Size(size) => size as u32,
                Arg::Bits(bits) => bits,
                Arg::Scalar(offset) => {
                    self.scalar_words.push((self.args.len(), offset));
                    0
                }
            };
            self.args.extend(word.to_le_bytes());
        }
        self.launches.push(Launch {
            pipeline,
            groups: dispatch.groups,
            args: start..self.args.len().next_multiple_of(QUAD_BYTES),
            bindings: dispatch.bindings.clone(),
            checks_indices: dispatch.checks_indices,
            bound: None,
        });
        self.args.resize(self.args.len().next_multiple_of(BUFFER_ALIGNMENT), 0);
        self.work = self.work.saturating_add(dispatch.work);
    }

    /// With a `clock`, gives each launch a pass of its own, and returns their spans.
    fn submit(
        &mut self,
        scalars: &[u8],
        memory: &Memory,
        clock: Option<&Clock>,
    ) -> Result<Vec<Span>> {
        let queue = &memory.queue;
        for &(to, from) in &self.scalar_words {
            self.args[to..to + 4].copy_from_slice(&scalars[from..from + 4]);
        }
        let encode = |encoder: &mut wgpu::CommandEncoder| {
            queue.queue.write_buffer(self.uniform.as_ref().expect("it was made"), 0, &self.args);
            let passes = self.launches.chunks(if clock.is_some() { 1 } else { usize::MAX });
            for (number, launches) in passes.enumerate() {
                let descriptor = clock.map(|clock| clock.pass(number)).unwrap_or_default();
                let mut pass = encoder.begin_compute_pass(&descriptor);
                for Launch { pipeline, groups: [x, y, z], bound, .. } in launches {
                    pass.set_pipeline(&pipeline.compute);
                    pass.set_bind_group(0, bound.as_ref().map(|(group, _)| group), &[]);
                    pass.dispatch_workgroups(*x, *y, *z);
                }
            }
        };
        match clock {
            Some(clock) => clock.submit(self.launches.len(), encode),
            None => queue.guard(|| {
                let mut encoder = queue.device.create_command_encoder(&Default::default());
                encode(&mut encoder);
                queue.queue.submit([encoder.finish()]);
                Vec::new()
            }),
        }
    }
}

impl Launch {
    /// Makes a new bind group if a buffer differs from the last run's.
    fn bind<'a>(
        &mut self,
        allocation: impl Fn(Region) -> &'a Allocation,
        [uniform, fault]: [&wgpu::Buffer; 2],
        memory: &Memory,
    ) -> Result<()> {
        let ids = self.bindings.iter().map(|binding| allocation(binding.region).id);
        if self.bound.as_ref().is_some_and(|(_, bound)| ids.clone().eq(bound.iter().copied())) {
            return Ok(());
        }
        let range = |buffer, offset: usize, bytes: usize| wgpu::BufferBinding {
            buffer,
            offset: offset as u64,
            size: NonZeroU64::new(bytes as u64),
        };
        let storage = self.bindings.iter().map(|&Binding { region, page, offset, bytes }| {
            range(&allocation(region).pages[page], offset, bytes)
        });
        let ranges = [range(uniform, self.args.start, self.args.len())].into_iter().chain(storage);
        let ranges = ranges.chain(self.checks_indices.then(|| fault.as_entire_buffer_binding()));
        let entry = |(binding, range)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(range),
        };
        let entries: Vec<_> = zip(0.., ranges).map(entry).collect();
        let descriptor = wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.pipeline.layout,
            entries: &entries,
        };
        let group = memory.queue.guard(|| memory.queue.device.create_bind_group(&descriptor))?;
        self.bound = Some((group, ids.collect()));
        Ok(())
    }
}

impl Program for WgpuProgram {
    fn plan(&self) -> &Plan {
        &self.plan
    }

    fn run(&mut self, bindings: &Bindings<'_>) -> Result<()> {
        self.queue(bindings, None).map(drop)
    }

    fn run_timed(&mut self, bindings: &Bindings<'_>) -> Result<Vec<Span>> {
        let clock = self.timestamps.as_ref().map(|timestamps| timestamps.clock()).transpose()?;
        let dispatches = self.queue(bindings, clock.as_deref())?;
        let mut rest = &dispatches[..];
        let span = |names: &Vec<String>| {
            if names.is_empty() {
                // A collective, which the device's clock does not see.
                return Some([HostMarker::now(), HostMarker::now()]);
            }
            let own = rest.split_off(..names.len())?;
            Some([own.first()?[0].clone(), own.last()?[1].clone()])
        };
        Ok(self.names.iter().map(span).collect::<Option<_>>().unwrap_or_default())
    }

    fn detail(&self, step: usize) -> Option<String> {
        let names = self.names[step].chunk_by(|a, b| a == b);
        Some(Vec::from_iter(names.map(|same| format!("{} x {}", same.len(), same[0]))).join(", "))
    }
}

impl WgpuProgram {
    /// With a `clock`, returns the span of each dispatch.
    fn queue(&mut self, bindings: &Bindings<'_>, clock: Option<&Clock>) -> Result<Vec<Span>> {
        let (plan, memory) = (&self.plan, &self.memory);
        let Bindings { inputs, outputs, arenas, scalars, .. } = *bindings;
        let wanted = [plan.inputs.len(), plan.outputs.len(), plan.arenas.len(), plan.scalars];
        if [inputs.len(), outputs.len(), arenas.len(), scalars.len()] != wanted {
            return Err(Error::Failed("a run was not given the buffers of its plan".into()));
        }
        let inputs = find_all(memory, inputs, plan.inputs.iter().map(|input| input.bytes))?;
        let outputs = find_all(memory, outputs, plan.outputs.iter().copied())?;
        let arenas = find_all(memory, arenas, plan.arenas.iter().copied())?;
        let allocation = |region| match region {
            Region::Input(index) => inputs[index],
            Region::Output(index) => outputs[index],
            Region::Arena(index) => arenas[index],
            Region::Host => unreachable!("nothing is offloaded from this device"),
            Region::Guesses => unreachable!("the device takes no 8-bit factors"),
            Region::Scalars => self.scalars.as_ref().expect("they are bound"),
        };
        for Submission { launches, uniform, .. } in &mut self.submissions {
            let own = [uniform.as_ref().expect("it was made"), &self.fault];
            launches.iter_mut().try_for_each(|launch| launch.bind(allocation, own, memory))?;
        }
        if let Some(slots) = &self.scalars {
            transfer::upload(memory, slots, 0, scalars.as_flattened())?;
        }
        let (mut spans, mut collectives) = (Vec::new(), self.collectives.iter().peekable());
        for number in 0..=self.submissions.len() {
            while let Some((_, (op, [from, to]))) = collectives.next_if(|it| it.0 == number) {
                let input =
                    transfer::read(memory, allocation(from.region), from.offset, op.sizes()[0])?;
                let output = bindings.peers()?.exchange(*op, input)?;
                transfer::upload(memory, allocation(to.region), to.offset, &output)?;
            }
            if let Some(submission) = self.submissions.get_mut(number) {
                spans.extend(submission.submit(scalars.as_flattened(), memory, clock)?);
            }
        }
        memory.queue.keep_bounded();
        memory.queue.check().map(|()| spans)
    }
}

fn find_all<'a>(
    memory: &Arc<Memory>,
    buffers: &'a [Buffer],
    sizes: impl Iterator<Item = usize>,
) -> Result<Vec<&'a Allocation>> {
    zip(buffers, sizes).map(|(buffer, bytes)| memory.find(buffer, bytes)).collect()
}
