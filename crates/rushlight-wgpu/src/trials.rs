//! What speeds f16 up is used only once it has given known results on this very device.
//!
//! WGSL leaves the rounding of f16 to the driver, and cooperative matrices are experimental in wgpu.

use std::sync::Arc;

use rushlight_ir::backend::{Bindings, Buffer, Program};
use rushlight_ir::graph::Source;
use rushlight_ir::plan::{Action, Matmul, Matrix, Place, Region, Step};
use rushlight_ir::{DType, Error, Plan, Result};

use crate::capabilities::{Capabilities, Matrices};
use crate::program::WgpuProgram;
use crate::shaders::{self, Dispatch};
use crate::shared::Shared;
use crate::transfer;

/// The side of the trial's matrices, which fill more than one tile.
const SIDE: usize = 72;
/// The bits of -2, -1, 0, 1 and 2 in f16.
const HALVES: [u16; 5] = [0xc000, 0xbc00, 0, 0x3c00, 0x4000];

/// The device's capabilities, with each of these that passes its trial.
pub(crate) fn for_f16(device: &Shared, claimed: Option<Matrices>) -> Result<Capabilities> {
    let plain = device.capabilities;
    // A browser cannot wait for a result, and OpenGL has one context for all threads.
    let api = device.memory.queue.device.adapter_info().backend;
    if matches!(api, wgpu::Backend::BrowserWebGpu | wgpu::Backend::Gl) {
        return Ok(plain);
    }
    let converts_f16 = passes("its own conversions of f16", converts_exactly(device, &plain))?;
    let with_matrices = Capabilities { converts_f16, matrices: claimed, ..plain };
    let multiplies = claimed.is_some()
        && passes("cooperative matrices", multiplies_exactly(device, &with_matrices))?;
    Ok(if multiplies { with_matrices } else { Capabilities { matrices: None, ..with_matrices } })
}

/// A shader that does not compile fails its trial.
fn passes(what: &str, outcome: Result<bool>) -> Result<bool> {
    match &outcome {
        Ok(true) => log::debug!("the device uses {what}"),
        Ok(false) => log::info!("the device does without {what}, whose results are not exact"),
        Err(Error::Unsupported(cause)) => {
            log::info!("the device does without {what}: {cause}");
            return Ok(false);
        }
        Err(_) => {}
    }
    outcome
}

fn converts_exactly(device: &Shared, capabilities: &Capabilities) -> Result<bool> {
    let dispatches = shaders::conversion_trial(place(0), capabilities)?;
    let stand_in = Action::Fill { to: place(0), bytes: 4, byte: 0 };
    Ok(run(device, step(stand_in), dispatches, &[0; 4])? == [0; 4])
}

/// Squares a matrix of small integers, with both factors read by rows and then both by columns.
fn multiplies_exactly(device: &Shared, capabilities: &Capabilities) -> Result<bool> {
    let pick = |row: usize, col: usize| (row * row + 3 * col + row * col / 7) % HALVES.len();
    let cells = || (0..SIDE).flat_map(|row| (0..SIDE).map(move |col| (row, col)));
    let mut memory = Vec::from_iter(cells().flat_map(|(r, c)| HALVES[pick(r, c)].to_le_bytes()));
    let result = memory.len();
    memory.resize(3 * result, 0);
    for transposed in [false, true] {
        let factor = Matrix { place: place(0), transposed, pitch: SIDE, batch_stride: 0 };
        let step = step(Action::Matmul(Matmul {
            batch: 1,
            m: SIDE,
            n: SIDE,
            k: SIDE,
            input_dtype: DType::F16,
            output_dtype: DType::F32,
            a: factor,
            b: factor,
            bias: None,
            addend: None,
            output: Matrix { place: place(result), transposed: false, ..factor },
            fp8: None,
            scales: None,
        }));
        let value = |r, c| (if transposed { pick(c, r) } else { pick(r, c) }) as f32 - 2.0;
        let sum = |(r, c)| (0..SIDE).map(|term| value(r, term) * value(term, c)).sum::<f32>();
        let dispatches = shaders::dispatches(&step, capabilities)?;
        let found = run(device, step, dispatches, &memory)?;
        let found = found[result..].as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes));
        if !found.eq(cells().map(sum)) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn place(offset: usize) -> Place {
    Place { region: Region::Arena(0), offset }
}

fn step(action: Action) -> Step {
    Step { action, workspace: None, source: Source::caller() }
}

/// What `memory` holds once `dispatches` have run on it.
fn run(device: &Shared, step: Step, dispatches: Vec<Dispatch>, memory: &[u8]) -> Result<Vec<u8>> {
    let plan = Plan { steps: vec![step], arenas: vec![memory.len()], ..Plan::default() };
    let arena = Arc::new(device.memory.allocate(memory.len())?);
    transfer::upload(&device.memory, &arena, 0, memory)?;
    let arenas: [Buffer; 1] = [arena.clone()];
    let bindings = Bindings {
        inputs: &[],
        outputs: &[],
        arenas: &arenas,
        scalars: &[],
        host: None,
        peers: None,
    };
    WgpuProgram::new(plan, &[dispatches], device)?.run(&bindings)?;
    transfer::read(&device.memory, &arena, 0, memory.len())
}
