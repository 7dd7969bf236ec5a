//! What the engine notes while a profiler runs. Markers become times only at the end.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use rushlight_ir::backend::Buffer;
use rushlight_ir::streams::{Marker, Span, host_nanos};
use rushlight_ir::{self as ir, Backend};
use rustc_hash::FxHashMap;

use super::labels::{Label, label_steps};
use super::memory::Peak;
use super::{Counts, Lifetime, Profile, Run, Slice};
use crate::engine::Lane;
use crate::{DeviceInfo, Parameter};

/// A few hundred steps of a large model, and a trace that Perfetto still opens at once.
const MOST_EVENTS: usize = 200_000;

/// Stands for the streams of communicators, which are the urgent ones.
const RANKS: u64 = u64::MAX;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HostWork {
    /// A step's closure.
    Record,
    /// Finding a plan and launching it, with any compiling.
    Submit,
    Compile,
    /// Handing a copy to the device.
    Copy,
}

#[derive(PartialEq)]
enum LaneKey {
    Thread(ThreadId),
    Stream(u64),
}

struct Submission {
    lane: usize,
    host_time: Option<u64>,
    launches: Vec<(Arc<Label>, Span)>,
}

/// A graph's key, and the parameter behind each of its inputs.
type LabelsKey = (u64, Vec<Option<usize>>);

pub(crate) struct Recorder {
    host_epoch: Option<u64>,
    epoch: Arc<dyn Marker>,
    parameters: Vec<(String, Parameter)>,
    labels: FxHashMap<LabelsKey, Vec<Arc<Label>>>,
    lanes: Vec<(LaneKey, String)>,
    host: Vec<Slice<HostWork>>,
    submissions: Vec<Submission>,
    launches: usize,
    counts: Counts,
    peak: Option<Peak>,
}

impl Recorder {
    pub(super) fn new(backend: &dyn Backend) -> ir::Result<Recorder> {
        Ok(Recorder {
            host_epoch: host_nanos(),
            epoch: backend.mark(true)?,
            parameters: Vec::new(),
            labels: FxHashMap::default(),
            lanes: vec![(LaneKey::Thread(thread::current().id()), "host".into())],
            host: Vec::new(),
            submissions: Vec::new(),
            launches: 0,
            counts: Counts::default(),
            peak: None,
        })
    }

    pub(super) fn add_parameters(&mut self, parameters: Vec<(String, Parameter)>) {
        self.parameters.extend(parameters);
    }

    pub fn is_full(&self) -> bool {
        self.launches + self.host.len() >= MOST_EVENTS
    }

    pub fn host(&mut self, what: HostWork, began: Option<u64>) {
        self.counts.steps += usize::from(what == HostWork::Record);
        self.counts.misses += usize::from(what == HostWork::Compile);
        let [Some(start), Some(end)] = [began, host_nanos()].map(|time| self.since_start(time))
        else {
            return;
        };
        let thread = thread::current();
        let name = || format!("host: {}", thread.name().unwrap_or("another thread"));
        let lane = self.lane(LaneKey::Thread(thread.id()), name);
        self.host.push(Slice { what, lane, start, end });
    }

    pub fn copy(
        &mut self,
        lane: Option<&Lane>,
        submitted: Option<u64>,
        name: &str,
        bytes: usize,
        span: Span,
    ) {
        self.host(HostWork::Copy, submitted);
        self.submit(lane, submitted, vec![(Arc::new(Label::of_copy(name, bytes)), span)]);
    }

    pub fn run(
        &mut self,
        lane: Option<&Lane>,
        submitted: Option<u64>,
        run: &Run,
        spans: Vec<Span>,
    ) {
        self.counts.runs += 1;
        let owners = self.owners_of(run.inputs);
        let paths: Vec<Option<&str>> =
            owners.iter().map(|owner| owner.map(|owner| &*self.parameters[owner].0)).collect();
        let labels =
            self.labels.entry((run.key, owners)).or_insert_with(|| label_steps(run, &paths));
        if self.peak.as_ref().is_none_or(|peak| peak.bytes < Peak::bytes_of(run)) {
            self.peak = Some(Peak::of(run, labels, &paths));
        }
        let steps = run.program.plan().steps.iter().zip(spans);
        let (mut own, mut collectives) = (Vec::new(), Vec::new());
        for ((step, span), label) in steps.filter(|it| !it.0.action.is_poison()).zip(&*labels) {
            let launches =
                if step.action.collective().is_some() { &mut collectives } else { &mut own };
            launches.push((label.clone(), span));
        }
        self.submit(lane, submitted, own);
        if !collectives.is_empty() {
            self.submit_as((RANKS, "ranks"), submitted, collectives);
        }
    }

    /// For each buffer, the parameter that it holds, or holds a narrow copy of.
    fn owners_of(&self, inputs: &[Buffer]) -> Vec<Option<usize>> {
        let address = |buffer: &Buffer| Arc::as_ptr(buffer).addr();
        let mut owners = FxHashMap::default();
        for (owner, (_, parameter)) in self.parameters.iter().enumerate() {
            owners.extend(parameter.buffers().iter().map(|buffer| (address(buffer), owner)));
        }
        inputs.iter().map(|input| owners.get(&address(input)).copied()).collect()
    }

    fn submit(
        &mut self,
        lane: Option<&Lane>,
        host_time: Option<u64>,
        launches: Vec<(Arc<Label>, Span)>,
    ) {
        let stream = match lane {
            Some(lane) if lane.is_urgent => (RANKS, &*lane.name),
            Some(lane) => (lane.id, &*lane.name),
            None => (0, "main"),
        };
        self.submit_as(stream, host_time, launches);
    }

    fn submit_as(
        &mut self,
        (id, name): (u64, &str),
        host_time: Option<u64>,
        launches: Vec<(Arc<Label>, Span)>,
    ) {
        let lane = self.lane(LaneKey::Stream(id), || format!("stream: {name}"));
        self.launches += launches.len();
        self.submissions.push(Submission { lane, host_time, launches });
    }

    fn lane(&mut self, key: LaneKey, name: impl FnOnce() -> String) -> usize {
        self.lanes.iter().position(|(known, _)| *known == key).unwrap_or_else(|| {
            self.lanes.push((key, name()));
            self.lanes.len() - 1
        })
    }

    fn since_start(&self, host_time: Option<u64>) -> Option<i64> {
        Some(host_time? as i64 - self.host_epoch? as i64)
    }

    pub(super) fn finish(self, device: &DeviceInfo, lifetime: Lifetime) -> ir::Result<Profile> {
        let mut counts = Counts { is_cut_short: self.is_full(), ..self.counts };
        let mut launches = Vec::with_capacity(self.launches);
        // Nothing starts before it is submitted, and on an idle stream it starts at once. So the
        // least shift that keeps every launch after its submission aligns the two clocks.
        let mut shift = 0;
        self.epoch.wait()?;
        for Submission { lane, host_time, launches: spans } in &self.submissions {
            let submitted = self.since_start(*host_time).unwrap_or(0);
            for (label, [start, end]) in spans {
                end.wait()?;
                start.wait()?;
                match (start.nanos_since(&*self.epoch)?, end.nanos_since(&*self.epoch)?) {
                    (Some(start), Some(end)) if start <= end => {
                        shift = shift.max(submitted - start);
                        launches.push(Slice { what: label.clone(), lane: *lane, start, end });
                    }
                    _ => counts.untimed += 1,
                }
            }
        }
        for launch in &mut launches {
            launch.start += shift;
            launch.end += shift;
        }
        Ok(Profile {
            device: format!("{} ({})", device.id(), device.name()),
            lanes: self.lanes.into_iter().map(|(_, name)| name).collect(),
            host: self.host,
            launches,
            counts,
            lifetime,
            peak: self.peak,
        })
    }
}
