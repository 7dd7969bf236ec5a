//! Fused kernels, interpreted one tile at a time so that intermediate values stay in the L1 cache.

mod code;
mod execution;
mod grid;
mod lanes;
mod lower;
mod machine;
mod patch;
mod registers;
mod total;
mod transfer;
mod walk;

use std::collections::HashMap;
use std::sync::Arc;

use rushlight_ir::Result;
use rushlight_ir::kernel::Kernel;
use rushlight_ir::plan::Place;

use crate::launch::{Launch, Run};
use crate::memory::{Address, Block};
use crate::workers::Workers;
use code::Code;
use execution::Execution;
pub use patch::Patch;

/// The kernels of a plan. Equal ones share their code.
#[derive(Default)]
pub struct Kernels(HashMap<Arc<Kernel>, Arc<Code>>);

impl Kernels {
    pub fn prepare(
        &mut self,
        kernel: Arc<Kernel>,
        places: Vec<Place>,
        workers: &Workers,
    ) -> Result<Launch> {
        let Some(patch) = Patch::of(&kernel, &places) else {
            let code = self.lower(kernel, workers)?;
            return Ok(Launch::new(move |run| {
                let operands = addresses(run, &places);
                // SAFETY: these are the places that the plan gives this kernel.
                unsafe { Execution::new(&code, run.workers, &operands) }.run()
            }));
        };
        let flags = Block::new(patch.flags.rows)?;
        let flag_code = self.lower(Arc::new(patch.flags), workers)?;
        let code = self.lower(Arc::new(patch.update), workers)?;
        Ok(Launch::new(move |run| {
            let mut operands = addresses(run, &places);
            operands.push(flags.touch());
            // SAFETY: it loads only what the plan's kernel does, and the block has a byte for each
            // row.
            unsafe { Execution::new(&flag_code, run.workers, &operands) }.run();
            // SAFETY: only the kernel that has just ended writes the block.
            let flags = unsafe { flags.touch().slice(flags.bytes()) };
            // SAFETY: this is the plan's kernel on its own places, with the same elements in more
            // rows.
            unsafe { Execution::new(&code, run.workers, &operands) }.run_rows(flags);
            None
        }))
    }

    fn lower(&mut self, kernel: Arc<Kernel>, workers: &Workers) -> Result<Arc<Code>> {
        let code = self.0.entry(kernel).or_insert_with_key(|kernel| lower::lower(kernel));
        workers.reserve(code.job(), machine::scratch_floats(code))?;
        Ok(Arc::clone(code))
    }
}

fn addresses(run: &Run<'_>, places: &[Place]) -> Vec<Address> {
    places.iter().map(|&place| run.address(place)).collect()
}
