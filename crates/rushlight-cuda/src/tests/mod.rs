//! Plans built by hand, run on a GPU or only compiled. A test that lacks either says that it skipped.

mod attention;
mod decoding;
mod kernels;
mod matmul;
mod providers;
mod runtime;
mod sample_kernels;
mod streams;

use half::{bf16, f16};
use rushlight_ir::backend::{Bindings, Buffer, Program};
use rushlight_ir::graph::{Input, Source};
use rushlight_ir::plan::{Action, Place, Region, SCALAR_SLOT_BYTES, Step, Workspace};
use rushlight_ir::{Backend, DType, Plan, Result, Target, random};

use crate::device::Device;
use crate::program::CudaProgram;

/// What was found, unless it is missing and RUSHLIGHT_TEST_REQUIRE does not name it.
fn or_skip<T>(need: &str, found: Result<T>) -> Option<T> {
    let required = std::env::var("RUSHLIGHT_TEST_REQUIRE").unwrap_or_default();
    if let Err(error) = &found {
        assert!(required.split(',').all(|name| name.trim() != need), "{need} is required: {error}");
        eprintln!("skipped for lack of {need}: {error}");
    }
    found.ok()
}

/// Shows a failed test's warnings, such as why a graph was not captured.
struct Warnings;

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        eprintln!("{}", record.args());
    }

    fn flush(&self) {}
}

fn gpu() -> Option<Device> {
    if log::set_logger(&Warnings).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
    or_skip("cuda", Device::open(0))
}

fn encode(values: &[f64], dtype: DType) -> Vec<u8> {
    let element = |&value: &f64| match dtype {
        DType::F32 => (value as f32).to_le_bytes().to_vec(),
        DType::BF16 => bf16::from_f64(value).to_le_bytes().to_vec(),
        DType::F16 => f16::from_f64(value).to_le_bytes().to_vec(),
        _ => (value as i64).to_le_bytes()[..dtype.size()].to_vec(),
    };
    values.iter().flat_map(element).collect()
}

fn decode(bytes: &[u8], dtype: DType) -> Vec<f64> {
    let element = |bytes: &[u8]| match dtype {
        DType::F32 => f32::from_le_bytes(bytes.try_into().unwrap()).into(),
        DType::BF16 => bf16::from_le_bytes(bytes.try_into().unwrap()).into(),
        DType::F16 => f16::from_le_bytes(bytes.try_into().unwrap()).into(),
        _ => panic!("only floats are decoded"),
    };
    bytes.chunks(dtype.size()).map(element).collect()
}

/// Values in `[-1, 1)` that `dtype` holds exactly.
fn noise(seed: u64, count: usize, dtype: DType) -> Vec<f64> {
    let key = random::key(seed, 0, 0);
    let value = |index| f64::from(random::uniform(key, index)) * 2.0 - 1.0;
    decode(&encode(&Vec::from_iter((0..count as u64).map(value)), dtype), dtype)
}

/// The error that a few roundings to `dtype` explain, as a share of the largest value.
fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 1e-2,
        DType::F16 => 2e-3,
        _ => 1e-5,
    }
}

#[track_caller]
fn assert_close(what: &str, actual: &[f64], expected: &[f64], tolerance: f64) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    let bound = tolerance * expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    let is_close = |index: usize| (actual[index] - expected[index]).abs() <= bound;
    let wrong: Vec<_> = (0..actual.len()).filter(|&index| !is_close(index)).collect();
    let first: Vec<_> = wrong.iter().take(4).map(|&at| (at, actual[at], expected[at])).collect();
    assert!(
        wrong.is_empty(),
        "{what}: {} of {} are off by over {bound:e}; (index, actual, expected): {first:?}",
        wrong.len(),
        actual.len()
    );
}

fn start_of(region: Region) -> Place {
    Place { region, offset: 0 }
}

fn step(action: Action) -> Step {
    Step { action, workspace: None, source: Source::caller() }
}

fn upload(device: &Device, data: &[u8]) -> Buffer {
    let buffer = device.allocate(data.len()).unwrap();
    device.upload(&buffer, 0, data).unwrap();
    buffer
}

fn download(device: &Device, buffer: &Buffer, bytes: usize) -> Vec<u8> {
    device.download(buffer, bytes).unwrap().wait().unwrap().0
}

/// A plan in the making, all of whose data lies in variables.
#[derive(Default)]
struct Case {
    actions: Vec<Action>,
    variables: Vec<(Vec<u8>, DType)>,
    scalars: Vec<[u8; SCALAR_SLOT_BYTES]>,
}

impl Case {
    fn variable(&mut self, values: &[f64], dtype: DType) -> Place {
        self.variables.push((encode(values, dtype), dtype));
        start_of(Region::Input(self.variables.len() - 1))
    }

    fn result(&mut self, count: usize, dtype: DType) -> Place {
        self.variable(&vec![f64::NAN; count], dtype)
    }

    fn scalar(&mut self, value: f64, dtype: DType) -> Place {
        let mut slot = [0; SCALAR_SLOT_BYTES];
        slot[..dtype.size()].copy_from_slice(&encode(&[value], dtype));
        self.scalars.push(slot);
        Place { region: Region::Scalars, offset: (self.scalars.len() - 1) * SCALAR_SLOT_BYTES }
    }

    /// The steps share one workspace.
    fn plan(&self, device: &Device) -> Plan {
        let mut scratch = 0;
        let with_workspace = |action: &Action| {
            let (place, bytes) =
                (start_of(Region::Arena(0)), device.workspace_bytes(action).unwrap());
            scratch = bytes.max(scratch);
            let workspace = (bytes > 0).then_some(Workspace { place, bytes });
            Step { workspace, ..step(action.clone()) }
        };
        let steps = self.actions.iter().map(with_workspace).collect();
        let input = |(data, _): &(Vec<u8>, _)| Input {
            bytes: data.len(),
            is_variable: true,
            on_host: false,
        };
        let (inputs, scalars) = (self.variables.iter().map(input).collect(), self.scalars.len());
        Plan { steps, inputs, arenas: vec![scratch], scalars, ..Plan::default() }
    }

    fn run(&self, device: &Device) -> Outcome {
        self.run_program(device, device.program(self.plan(device)).unwrap())
    }

    /// Runs the plan launch by launch and then twice as a graph, which must all give the same bits.
    fn run_program(&self, device: &Device, mut program: CudaProgram) -> Outcome {
        let inputs: Vec<_> = self.variables.iter().map(|(data, _)| upload(device, data)).collect();
        let arenas = [upload(device, &vec![0xff; program.plan().arenas[0]])];
        let bindings = Bindings {
            peers: None,
            inputs: &inputs,
            outputs: &[],
            arenas: &arenas,
            host: None,
            scalars: &self.scalars,
        };
        let [first, captured, replayed] = [(); 3].map(|()| {
            let variables = || inputs.iter().zip(&self.variables);
            variables().for_each(|(buffer, (data, _))| device.upload(buffer, 0, data).unwrap());
            program.run(&bindings).unwrap();
            let read = variables()
                .map(|(buffer, (data, dtype))| (download(device, buffer, data.len()), *dtype));
            read.collect::<Vec<_>>()
        });
        assert_eq!(program.replays.graphs(), 1, "not captured: {:?}", self.actions);
        assert!(first == captured && first == replayed, "runs differ: {:?}", self.actions);
        Outcome(first)
    }
}

/// The variables of a [`Case`] after its run.
struct Outcome(Vec<(Vec<u8>, DType)>);

impl Outcome {
    /// The whole variable in which `place` lies.
    fn values(&self, place: Place) -> Vec<f64> {
        let Region::Input(index) = place.region else { panic!("{place:?} is not in a variable") };
        decode(&self.0[index].0, self.0[index].1)
    }
}
