//! A prepared step, and the memory and threads that it runs with.
//!
//! The unsafe code of all steps rests on *the plan's promise*: whatever a step addresses lies
//! inside its region and is aligned to its element type, and what a step writes overlaps nothing
//! else that it uses, except as [`rushlight_ir::plan`] and [`rushlight_ir::kernel`] allow. Steps
//! run one at a time, so nothing writes what a step only reads.

use rushlight_ir::backend::IndexFault;
use rushlight_ir::plan::{Place, Region};

use crate::memory::Address;
use crate::workers::{Job, Workers};

/// A prepared step.
pub struct Launch {
    body: Box<Body>,
}

type Body = dyn Fn(&Run<'_>) -> Option<IndexFault> + Send + Sync;

impl Launch {
    pub fn new(body: impl Fn(&Run<'_>) -> Option<IndexFault> + Send + Sync + 'static) -> Launch {
        Launch { body: Box::new(body) }
    }

    /// A step that checks no indices and only runs the tasks of `job`.
    pub fn of_tasks(
        job: Job,
        task: impl Fn(&Run<'_>, usize, &mut [f32]) + Send + Sync + 'static,
    ) -> Launch {
        Launch::new(move |run| {
            run.workers.run(job, &|number, scratch| task(run, number, scratch));
            None
        })
    }

    /// Runs the step, and returns the first index that was out of range.
    pub fn run(&self, run: &Run<'_>) -> Option<IndexFault> {
        (self.body)(run)
    }
}

/// The threads and the memory of one run, which nothing else uses while it lasts.
pub struct Run<'a> {
    pub workers: &'a Workers,
    pub inputs: Vec<Address>,
    pub outputs: Vec<Address>,
    pub arenas: Vec<Address>,
    pub host: Option<Address>,
    pub scalars: Address,
}

impl Run<'_> {
    pub fn address(&self, place: Place) -> Address {
        let region = match place.region {
            Region::Input(index) => self.inputs[index],
            Region::Output(index) => self.outputs[index],
            Region::Arena(index) => self.arenas[index],
            Region::Guesses => unreachable!("the CPU takes no 8-bit factors"),
            Region::Host => self.host.expect("the plan's host memory is bound"),
            Region::Scalars => self.scalars,
        };
        region.plus(place.offset)
    }
}
