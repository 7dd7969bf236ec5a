//! Rushlight's CPU back end: it runs plans on the host's cores.
//!
//! This crate is internal. Its API changes without notice; depend on `rushlight` instead.
//!
//! Fused kernels are interpreted a tile at a time, in the widest vector instructions that the
//! processor has. Matmuls and attention run on the micro-kernels of the `gemm` crates. Work is
//! shared among threads only in ways that keep the order of every sum, so no result depends on
//! their number.
//!
//! Most `unsafe` blocks rest on *the plan's promise*, which the module `launch` states.

mod attention;
mod buffers;
mod cast;
mod convolution;
mod crew;
mod delta;
mod device;
mod host;
mod isa;
mod kernel;
mod launch;
mod lock;
mod math;
mod matmul;
mod memory;
mod moves;
mod program;
mod reduce;
mod simd;
mod sort;
#[cfg(test)]
mod tests;
mod workers;

use rushlight_ir::{Backend, Result, Target};

pub use host::info;

/// Opens the CPU, with a thread for each core or as many as `RUSHLIGHT_THREADS` says.
pub fn open() -> Result<Box<dyn Backend>> {
    Ok(Box::new(device::Cpu::new(isa::Isa::best(), host::threads()?)?))
}

/// Opens the CPU to run the plans that `target` would get, which lets tests check those.
pub fn open_planned_as(target: &'static (dyn Target + Sync)) -> Result<Box<dyn Backend>> {
    let mut cpu = device::Cpu::new(isa::Isa::best(), host::threads()?)?;
    cpu.planned_as = Some(target);
    Ok(Box::new(cpu))
}
