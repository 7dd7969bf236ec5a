//! What goes wrong outside the calling code is an error, and leaves no wrong value readable.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rushlight::DType::{BF16, F32};
use rushlight::prelude::*;
use rushlight::testing::{Stage, oracle, unreliable};
use rushlight::{ErrorKind, Result};

use crate::support::*;

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let Err(error) = result else { panic!("this should have failed with {kind:?}") };
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[test]
fn an_index_out_of_range_fails_the_next_read() {
    type Lookup = fn(Tensor, Tensor) -> Tensor;
    let lookups: [Lookup; 4] = [
        |table, ids| ids.embedding(&table),
        |table, ids| table.gather(1, &ids.unsqueeze(1)),
        |table, ids| table.cross_entropy(&ids),
        |table, ids| {
            let logits = Parameter::new(&table).unwrap();
            let [gradient] = gradients_of(&logits.tensor().cross_entropy(&ids), [&logits]);
            gradient
        },
    ];
    on_every_device(|device| {
        let table = floats(&[1., 2., 3., 4.], [2, 2], device);
        for lookup in lookups {
            let look_up = |index| lookup(table.clone(), integers(&[1, index], [2], device));
            for index in [2, -1, 1 << 32, i64::MIN] {
                let result = look_up(index);
                let words = format!("{index} is out of range: it must be in 0..2");
                assert_fails(result.to_bytes(), ErrorKind::IndexOutOfRange, &words);
                assert_fails(result.to_bytes(), ErrorKind::IndexOutOfRange, &words);
                look_up(0).to_bytes().unwrap();
            }
        }
    });
}

#[test]
fn a_bad_index_spoils_what_follows_from_it_and_nothing_else() {
    on_every_device(|device| {
        let table = Variable::new(&(Tensor::arange(3, device).to(F32) + 1.0)).unwrap();
        let total = Variable::new(&Tensor::zeros([1], F32, device)).unwrap();
        let pick = |index| table.tensor().index_select(0, &integers(&[index], [1], device));
        device.step(|| total.assign(&(total.tensor() + pick(3)))).unwrap();
        let derived = device.step(|| total.tensor() * 2.0).unwrap();
        let unrelated = device.step(|| table.tensor() * 2.0).unwrap();
        let late = derived.read().unwrap();

        assert_fails(device.synchronize(), ErrorKind::IndexOutOfRange, "3");
        assert_fails(late.into_bytes(), ErrorKind::IndexOutOfRange, "3");
        assert_fails(derived.to_bytes(), ErrorKind::IndexOutOfRange, "3");
        assert_fails(device.step(|| total.tensor() + 1.0), ErrorKind::IndexOutOfRange, "3");
        assert_exact(&unrelated, &[2., 4., 6.]);
        assert_exact(&pick(2), &[3.]);

        total.load(&floats(&[5.], [1], device)).unwrap();
        assert_exact(&(total.tensor() + 1.0), &[6.]);
    });
}

#[test]
fn running_out_of_memory_leaves_the_device_and_its_state_whole() {
    on_every_device(|device| {
        let older = device.step(|| floats(&[4., 5.], [2], device) * 2.0).unwrap();
        let count = Variable::new(&floats(&[1.], [1], device)).unwrap();
        let huge = || Tensor::ones([1 << 22, 1 << 22], F32, device);
        assert_fails(Variable::new(&huge()), ErrorKind::OutOfMemory, "70368.7 GB");
        assert_fails(huge().read(), ErrorKind::OutOfMemory, "70368.7 GB");
        let step = || {
            count.assign(&(count.tensor() + 1.0));
            huge()
        };
        assert_fails(device.step(step), ErrorKind::OutOfMemory, "70368.7 GB");
        assert_exact(&(floats(&[1.], [1], device) + floats(&[2.], [1], device)), &[3.]);
        assert_exact(&older, &[8., 10.]);
        assert_exact(&count.tensor(), &[1.]);
    });
}

#[test]
fn scratch_memory_that_does_not_fit_is_an_error_too() {
    for device in rushlight::testing::devices() {
        let count = Variable::new(&floats(&[1.], [], &device)).unwrap();
        let step = || {
            let column = Tensor::rand([1 << 21, 8], &device);
            count.assign(&column.matmul(&column.t()).matmul(&column).sum());
        };
        assert_fails(device.step(step), ErrorKind::OutOfMemory, "GB needed");
        assert_exact(&(count.tensor() + 1.0), &[2.]);
    }
}

/// One update of `weight` that draws a random number and uses the bf16 copy.
fn update(weight: &Parameter) {
    let x = Tensor::rand([1, 1], &weight.device());
    weight.assign(&(weight.tensor() + autocast(BF16, || x.matmul(&weight.tensor()))));
}

#[test]
fn a_step_that_fails_before_its_launch_can_be_tried_again() {
    let expected = parameter(&[1.], [1, 1], &oracle());
    (0..2).for_each(|_| update(&expected));
    for (stage, kind, words) in [
        (Stage::Compile, ErrorKind::Unsupported, "compiling failed"),
        (Stage::Prepare, ErrorKind::OutOfMemory, "out of memory"),
    ] {
        let (device, failure) = unreliable();
        let weight = parameter(&[1.], [1, 1], &device);
        device.step(|| update(&weight)).unwrap();
        // A held version makes the next step a new plan, with a copy to go wrong.
        let held = weight.tensor();
        let before = held.to_vec::<f32>().unwrap();

        failure.at(stage);
        assert_fails(device.step(|| update(&weight)), kind, words);
        assert_exact(&weight.tensor(), &before);
        device.step(|| update(&weight)).unwrap();
        assert_close(&weight.tensor(), &expected.tensor().to_vec().unwrap());
        assert_exact(&held, &before);
    }
}

#[test]
fn a_step_that_panics_is_taken_back() {
    let device = oracle();
    let weight = parameter(&[1.], [1, 1], &device);
    weight.assign(&(weight.tensor() + 1.0));
    let random_state = device.random_state();
    let step = || {
        update(&weight);
        no_grad(|| weight.tensor().reshape([5]))
    };
    let panic = catch_unwind(AssertUnwindSafe(|| device.step(step))).unwrap_err();
    assert_eq!(panic.downcast_ref::<String>().unwrap(), "cannot reshape [1, 1] to [5]");
    assert_eq!(device.random_state(), random_state);
    assert!(weight.tensor().requires_grad());
    assert_exact(&weight.tensor(), &[2.]);
    assert_exact(&autocast(BF16, || weight.tensor().matmul(&weight.tensor())), &[4.]);
}

#[test]
fn what_a_failed_launch_should_have_written_stays_unreadable() {
    let (device, failure) = unreliable();
    let [written, spared] =
        [1., 2.].map(|value| Variable::new(&floats(&[value], [], &device)).unwrap());
    let result = spared.tensor() * 3.0;
    failure.at(Stage::Launch);
    let step = || {
        written.assign(&(written.tensor() + &result));
        result.clone()
    };
    assert_fails(device.step(step), ErrorKind::Device, "the launch failed");
    for spoiled in [written.tensor(), written.tensor() + 1.0, result] {
        assert_fails(spoiled.to_bytes(), ErrorKind::Device, "the launch failed");
    }
    assert_exact(&spared.tensor(), &[2.]);
    written.assign(&spared.tensor());
    assert_exact(&written.tensor(), &[2.]);
}

#[test]
fn a_failure_while_recording_is_reported_by_the_next_call() {
    let (device, failure) = unreliable();
    failure.at(Stage::Compile);
    let chain = (0..3000).fold(floats(&[0.], [], &device), |sum, _| sum + 1.0);
    assert_fails(chain.to_bytes(), ErrorKind::Unsupported, "compiling failed");
    assert_exact(&chain, &[3000.]);
}

#[test]
fn a_device_that_is_not_there_is_an_error() {
    assert_fails(Device::open("tpu"), ErrorKind::Invalid, "use auto, cpu, or one of cuda, wgpu");
    assert_fails(Device::open("cuda:4096"), ErrorKind::Unavailable, "");
    assert_exact(&(floats(&[1.], [], &Device::best().unwrap()) + 2.0), &[3.]);
    assert!(Device::list().0.iter().any(|device| device.id() == "cpu"));
}

#[test]
fn a_rehearsal_finds_that_memory_is_short_and_changes_nothing() {
    let device = Device::cpu().unwrap();
    let (total, random) = (parameter(&[1.], [], &device), device.random_state());
    let rehearse = |side: usize| {
        device.rehearse(|| {
            let column = Tensor::rand([side, 8], &device);
            total.assign(&column.matmul(&column.t()).t().matmul(&column).sum());
        })
    };
    rehearse(4).unwrap();
    assert_eq!(rehearse(1 << 22).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_exact(&total.tensor(), &[1.]);
    assert_eq!(device.random_state(), random);
}
