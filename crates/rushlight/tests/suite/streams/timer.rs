use std::time::Duration;

use rushlight::profile::{Profiler, Timer};
use rushlight::testing::{Clock, scripted_clock};
use rushlight::{ErrorKind, Stream};

use super::{plans_run, slow_ones};
use crate::support::*;

fn scripted(period: f64) -> (Timer, Clock) {
    let (device, clock) = scripted_clock(Some(period));
    (Timer::new(&Stream::main(&device)), clock)
}

fn bracket(timer: &mut Timer, step: u64) {
    timer.start("step", step).unwrap();
    timer.stop().unwrap();
}

fn latest(timer: &mut Timer, path: &str) -> Option<(u64, Result<u128, ErrorKind>)> {
    let sample = timer.section(path)?.latest()?;
    Some((sample.step(), sample.duration().map(|time| time.as_nanos()).map_err(|e| e.kind())))
}

#[test]
fn reading_returns_while_the_work_is_pending() {
    let (mut timer, clock) = scripted(2.5);
    (7..10).for_each(|step| bracket(&mut timer, step));
    assert_eq!(latest(&mut timer, "step"), None);
    clock.reach(&[1000, 1400, 2000]);
    assert_eq!(latest(&mut timer, "step"), Some((7, Ok(1000))));
    assert_eq!(clock.pending(), 3);
    clock.reach(&[2200, 3000, 3600]);
    assert_eq!(latest(&mut timer, "step"), Some((9, Ok(1500))));
    assert_eq!(timer.section("step").unwrap().mean(), Some(Duration::from_nanos(1000)));
}

#[test]
fn a_clock_that_runs_backwards_gives_an_invalid_sample_that_is_not_averaged() {
    let (mut timer, clock) = scripted(1.0);
    (1..=2).for_each(|step| bracket(&mut timer, step));
    clock.reach(&[100, 400, 2000, 1500]);
    assert_eq!(latest(&mut timer, "step"), Some((2, Err(ErrorKind::Invalid))));
    assert_eq!(timer.section("step").unwrap().mean(), Some(Duration::from_nanos(300)));
}

#[test]
fn timestamps_of_zero_are_unavailable_and_not_a_time_of_zero() {
    for ticks in [[0, 0], [0, 900], [900, 0]] {
        let (mut timer, clock) = scripted(1.0);
        bracket(&mut timer, 1);
        clock.reach(&ticks);
        assert_eq!(latest(&mut timer, "step"), Some((1, Err(ErrorKind::Unsupported))));
        assert_eq!(timer.section("step").unwrap().mean(), None);
    }
}

#[test]
fn a_full_ring_drops_and_counts_and_a_failed_mapping_frees_its_slot() {
    let (mut timer, clock) = scripted(1.0);
    (0..70).for_each(|step| bracket(&mut timer, step));
    assert_eq!((timer.section("step").unwrap().dropped(), clock.pending()), (6, 2 * 64));
    clock.reach(&[10]);
    clock.fail();
    assert_eq!(latest(&mut timer, "step"), Some((0, Err(ErrorKind::Device))));
    bracket(&mut timer, 70);
    assert_eq!((timer.section("step").unwrap().dropped(), clock.pending()), (6, 2 * 64));
}

#[test]
fn sections_nest() {
    let (mut timer, clock) = scripted(1.0);
    timer.start("frame", 3).unwrap();
    bracket(&mut timer, 4);
    timer.stop().unwrap();
    clock.reach(&[10, 20, 50, 100]);
    assert_eq!(latest(&mut timer, "frame"), Some((3, Ok(90))));
    assert_eq!(latest(&mut timer, "frame/step"), Some((4, Ok(30))));
    assert!(timer.section("step").is_none());
}

#[test]
fn without_timestamps_the_calls_do_nothing() {
    let (device, clock) = scripted_clock(None);
    let mut timer = Timer::new(&Stream::main(&device));
    let _held = slow_ones(&device);
    bracket(&mut timer, 1);
    assert!(!timer.is_available() && timer.section("step").is_none());
    assert_eq!((clock.pending(), plans_run(&device)), (0, 0));
    assert_eq!(Profiler::start(&device).unwrap_err().kind(), ErrorKind::Unsupported);
}

#[test]
#[should_panic(expected = "needs a started section")]
fn stopping_needs_a_start() {
    scripted(1.0).0.stop().unwrap();
}

#[test]
fn each_device_times_its_steps() {
    on_every_device(|device| {
        let mut timer = Timer::new(&Stream::main(device));
        for step in 1..=3 {
            timer.start("step", step).unwrap();
            device.step(|| slow_ones(device).sum()).unwrap();
            timer.stop().unwrap();
        }
        device.synchronize().unwrap();
        match latest(&mut timer, "step") {
            Some(sample) => assert!(matches!(sample, (3, Ok(1..))), "{sample:?}"),
            None => assert!(!timer.is_available()),
        }
    });
}
