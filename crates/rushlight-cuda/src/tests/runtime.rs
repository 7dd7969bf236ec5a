//! Memory, transfers and replay.

use std::cell::Cell;

use rushlight_ir::DType::{F32, I64};
use rushlight_ir::Error;
use rushlight_ir::backend::IndexFault;

use super::sample_kernels as sample;
use super::*;
use crate::graph::Graph;
use crate::program::STAGED_BUFFER_BYTES;
use crate::replay::KEPT_KEYS;

/// A program whose output is its input times its scalar.
fn scaling(device: &Device, count: usize) -> CudaProgram {
    let places = [Region::Input(0), Region::Scalars, Region::Output(0)].map(start_of);
    let plan = Plan {
        steps: vec![step(sample::scale(count, F32).at(&places))],
        inputs: vec![Input { bytes: 4 * count, is_variable: false, on_host: false }],
        outputs: vec![4 * count],
        scalars: 1,
        ..Plan::default()
    };
    device.program(plan).unwrap()
}

fn scale(device: &Device, program: &mut CudaProgram, input: &Buffer, factor: f32) -> Buffer {
    let outputs = [device.allocate(program.plan().outputs[0]).unwrap()];
    let scalars = [u128::from(factor.to_bits()).to_le_bytes()];
    let inputs = [input.clone()];
    program
        .run(&Bindings {
            peers: None,
            inputs: &inputs,
            outputs: &outputs,
            arenas: &[],
            host: None,
            scalars: &scalars,
        })
        .unwrap();
    outputs[0].clone()
}

fn first_value(device: &Device, buffer: &Buffer) -> f64 {
    decode(&download(device, buffer, 4), F32)[0]
}

#[test]
fn one_graph_serves_changing_scalars_and_small_buffers() {
    let Some(device) = gpu() else { return };
    let mut program = scaling(&device, 3);
    let run = |number: u8| {
        let input = upload(&device, &encode(&[number.into(); 3], F32));
        (scale(&device, &mut program, &input, f32::from(number) + 0.5), input)
    };
    let runs: Vec<_> = (0..100).map(run).collect();
    assert_eq!(program.replays.graphs(), 1);
    drop(program);
    for (number, (output, _)) in (0..).map(f64::from).zip(&runs) {
        assert_eq!(first_value(&device, output), number * (number + 0.5));
    }
}

#[test]
fn warming_up_makes_the_graph_of_the_first_run_and_writes_nothing() {
    let Some(device) = gpu() else { return };
    let mut program = scaling(&device, 3);
    let [inputs, outputs] = [2.0, 7.0].map(|value| [upload(&device, &encode(&[value; 3], F32))]);
    let scalars = [[0; SCALAR_SLOT_BYTES]];
    program
        .warm_up(&Bindings {
            peers: None,
            inputs: &inputs,
            outputs: &outputs,
            arenas: &[],
            host: None,
            scalars: &scalars,
        })
        .unwrap();
    assert_eq!((program.replays.graphs(), first_value(&device, &outputs[0])), (1, 7.0));
    assert_eq!(first_value(&device, &scale(&device, &mut program, &inputs[0], 1.5)), 3.0);
    assert_eq!(program.replays.graphs(), 1);
}

#[test]
fn large_buffers_that_move_get_a_bounded_number_of_graphs() {
    let Some(device) = gpu() else { return };
    let mut program = scaling(&device, STAGED_BUFFER_BYTES);
    let inputs: Vec<_> =
        (0..20).map(|_| device.allocate(4 * STAGED_BUFFER_BYTES).unwrap()).collect();
    for (number, input) in (0..).map(f64::from).zip(&inputs) {
        device.upload(input, 0, &encode(&[number], F32)).unwrap();
        for factor in [1.0, 2.0, 3.0, 4.0] {
            let output = scale(&device, &mut program, input, factor);
            assert_eq!(first_value(&device, &output), number * f64::from(factor));
        }
    }
    assert!((1..=KEPT_KEYS.get()).contains(&program.replays.graphs()));
}

#[test]
fn copies_and_fills_touch_only_their_ranges() {
    let Some(device) = gpu() else { return };
    let mut case = Case::default();
    let from = case.variable(&[1.0, 2.0, 3.0, 4.0, 5.0], F32);
    let to = Place { offset: 12, ..from };
    case.actions =
        vec![Action::Copy { from, to, bytes: 4 }, Action::Fill { to: from, bytes: 8, byte: 0 }];
    assert_eq!(case.run(&device).values(from), [0.0, 0.0, 3.0, 1.0, 5.0]);
}

#[test]
fn a_download_sees_its_moment_from_any_thread() {
    let Some(device) = gpu() else { return };
    for bytes in [0, 1, (40 << 20) + 3] {
        let mut data = Vec::from_iter(0..251).repeat(bytes / 251 + 1);
        data.truncate(bytes);
        let buffer = upload(&device, &data);
        let pending = device.download(&buffer, bytes).unwrap();
        drop(device.download(&buffer, bytes).unwrap());
        device.upload(&buffer, 0, &vec![9; bytes]).unwrap();
        drop(buffer);
        let (read, fault) = std::thread::spawn(|| pending.wait()).join().unwrap().unwrap();
        assert!(read == data && fault.is_none(), "{bytes} bytes");
    }
}

#[test]
fn an_index_fault_is_reported_until_it_is_cleared() {
    let Some(device) = gpu() else { return };
    let (mut case, probe) = (Case::default(), upload(&device, &[0]));
    let places =
        [case.variable(&[1.0, -5.0], I64), case.variable(&[6.0, 7.0], F32), case.result(2, F32)];
    case.actions.push(sample::look_up(2, 2).at(&places));
    let earlier = device.download(&probe, 1).unwrap();
    assert_eq!(case.run(&device).values(places[2]), [7.0, 6.0]);
    let fault = || device.download(&probe, 0).unwrap().wait().unwrap().1;
    assert_eq!(earlier.wait().unwrap().1, None);
    assert_eq!(fault(), Some(IndexFault { index: -5, limit: 2 }));
    device.clear_fault().unwrap();
    assert_eq!(fault(), None);
}

#[test]
fn running_out_of_memory_leaves_the_device_usable() {
    let Some(device) = gpu() else { return };
    let (older, mut program) = (upload(&device, &encode(&[3.0], F32)), scaling(&device, 1));
    let live = device.memory().live;
    for bytes in [device.info().memory_bytes.unwrap(), usize::MAX] {
        let error = device.allocate(bytes).err();
        assert!(
            matches!(error, Some(Error::OutOfMemory { requested, .. }) if requested == bytes),
            "{error:?}"
        );
    }
    assert_eq!(first_value(&device, &scale(&device, &mut program, &older, 2.0)), 6.0);
    assert_eq!(device.memory().live, live);
}

#[test]
fn a_gpu_that_is_not_there_is_unavailable() {
    let Err(Error::Unavailable(message)) = crate::open(1000) else { panic!("cuda:1000 opened") };
    assert!(message.contains("cuda:1000") || message.contains("use the CPU"), "{message}");
}

#[test]
fn under_a_limit_a_large_buffer_goes_back_to_the_driver() {
    let Some(device) = gpu() else { return };
    device.limit_buffers(1 << 30);
    let live = device.memory().live;
    let large = upload(&device, &vec![7; 200 << 20]);
    assert_eq!(device.download(&large, 4).unwrap().wait().unwrap().0, [7; 4]);
    drop(large);
    let _small = device.allocate(1 << 10).unwrap();
    assert_eq!(device.memory().live, live + (1 << 10));
    assert!(device.queue().unwrap().idle_bytes() <= 64 << 20);
}

#[test]
fn a_capture_that_was_spoiled_is_tried_again_but_not_for_ever() {
    let Some(device) = gpu() else { return };
    let capture_spoiled = |times: usize| {
        let attempts = Cell::new(0);
        let graph = Graph::capture(device.shared.context, |stream| {
            attempts.set(attempts.get() + 1);
            if attempts.get() <= times {
                stream.synchronize().expect_err("a stream cannot be waited for while it captures");
            }
            Ok(())
        });
        (graph.is_ok(), attempts.get())
    };
    assert_eq!([0, 2, usize::MAX].map(capture_spoiled), [(true, 1), (true, 3), (false, 4)]);
}
