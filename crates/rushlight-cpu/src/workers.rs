//! The threads of a device, each with scratch memory that it keeps.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use rushlight_ir::{Error, Result};

use crate::crew::Crew;
use crate::isa::Isa;
use crate::lock::lock;
use crate::memory::Block;

/// The least work that is worth handing to a thread. Unit tests share even small steps.
const CYCLES_PER_THREAD: usize = if cfg!(test) { 1 } else { 20_000 };

/// The floats in a cache line.
pub const LINE: usize = 16;

/// How much there is to do in a step.
#[derive(Clone, Copy)]
pub struct Job {
    /// The number of independent parts.
    pub tasks: usize,
    /// Roughly how long one core would take for all of them.
    pub cycles: usize,
}

pub struct Workers {
    pub isa: Isa,
    /// The threads beside the caller's, if there are any.
    crew: Option<Crew>,
    scratch: Vec<Mutex<Block>>,
}

impl Workers {
    pub fn new(isa: Isa, threads: usize) -> Result<Workers> {
        let refused = |error| {
            Error::Unavailable(format!(
                "cannot start {threads} threads ({error}); set RUSHLIGHT_THREADS to a smaller number"
            ))
        };
        let crew = if threads > 1 { Some(Crew::new(threads - 1).map_err(refused)?) } else { None };
        let scratch = (0..threads).map(|_| Block::new(0).map(Mutex::new)).collect::<Result<_>>()?;
        Ok(Workers { isa, crew, scratch })
    }

    /// How many threads share work of this length, if it has enough tasks.
    pub fn threads_for(&self, cycles: usize) -> usize {
        (cycles / CYCLES_PER_THREAD).clamp(1, self.scratch.len())
    }

    fn threads_of(&self, job: Job) -> usize {
        self.threads_for(job.cycles).min(job.tasks)
    }

    /// Makes sure that the tasks of `job` will get at least `floats` of scratch.
    pub fn reserve(&self, job: Job, floats: usize) -> Result<()> {
        let bytes = floats.saturating_mul(size_of::<f32>());
        for scratch in &self.scratch[..self.threads_of(job)] {
            let mut scratch = lock(scratch);
            if scratch.bytes() < bytes {
                *scratch = Block::new(bytes)?;
            }
        }
        Ok(())
    }

    /// Calls `task` with each task's number and some scratch, and waits for all of them.
    pub fn run(&self, job: Job, task: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        let threads = self.threads_of(job);
        // Neighbouring tasks use neighbouring memory, so a thread takes several where there are many.
        let batch = (job.tasks / (threads * 16)).max(1);
        let next = AtomicUsize::new(0);
        let work = &|thread: usize| {
            let mut scratch = lock(&self.scratch[thread]);
            let scratch = scratch.as_floats();
            let claims = std::iter::repeat_with(|| next.fetch_add(batch, Ordering::Relaxed));
            for first in claims.take_while(|&first| first < job.tasks) {
                (first..job.tasks.min(first + batch)).for_each(|number| task(number, scratch));
            }
        };
        match &self.crew {
            Some(crew) if threads > 1 => crew.share(threads - 1, work),
            _ => work(0),
        }
    }
}

/// Splits `scratch` into parts of these lengths, each on a cache line of its own, and the rest.
pub fn carve<const N: usize>(
    mut scratch: &mut [f32],
    lengths: [usize; N],
) -> ([&mut [f32]; N], &mut [f32]) {
    let parts = lengths.map(|length| {
        let part = scratch.split_off_mut(..length.next_multiple_of(LINE));
        &mut part.expect("scratch is reserved when a step is prepared")[..length]
    });
    (parts, scratch)
}

/// The scratch that [`carve`] takes.
pub fn carved<const N: usize>(lengths: [usize; N]) -> usize {
    lengths.iter().map(|length| length.next_multiple_of(LINE)).sum()
}
