//! Seeded random programs, with steps, reads and assignments at random points.
//!
//! Each runs first on the oracle in the plainest way: every value is evaluated at once, and an
//! assignment makes a new parameter. It then runs lazily on each device, several times and on
//! fresh data, so that plans are replayed.

mod operands;
mod ops;
mod program;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rushlight::Device;
use rushlight::testing::{devices, oracle};

use self::program::{Family, Program, Transcript};

const REPEATS: u64 = 3;

/// Fewer on a device that takes long to compile each kernel, unless the environment names them.
fn seeds(device: &Device) -> Range<u64> {
    let Ok(text) = std::env::var("RUSHLIGHT_TEST_SEEDS") else {
        let is_interpreted = ["oracle", "cpu", "cramped"].contains(&device.info().id());
        return if is_interpreted { 0..48 } else { 0..12 };
    };
    let bounds =
        text.split_once("..").and_then(|(start, end)| start.parse().ok().zip(end.parse().ok()));
    let (start, end) = bounds.expect("RUSHLIGHT_TEST_SEEDS is a range, such as 0..5000");
    start..end
}

fn first_difference(
    family: Family,
    seed: u64,
    data: u64,
    device: &Device,
    reference: &Transcript,
) -> Option<String> {
    let run = || Program::run(family, seed, data, device, Some(reference));
    let Ok(transcript) = catch_unwind(AssertUnwindSafe(run)) else {
        return Some("it panicked".into());
    };
    transcript.readings.iter().zip(&reference.readings).find_map(|(actual, expected)| {
        let difference = actual.values.difference(&expected.values, expected.tolerance)?;
        Some(format!("{} is {difference}", expected.name))
    })
}

fn check_family(family: Family) {
    let mut devices = devices();
    devices.push(oracle());
    let mut failed = Vec::new();
    for seed in seeds(&oracle()) {
        let failure = (0..REPEATS).find_map(|data| {
            let reference = Program::run(family, seed, data, &oracle(), None);
            devices.iter().filter(|device| seeds(device).contains(&seed)).find_map(|device| {
                let difference = first_difference(family, seed, data, device, &reference)?;
                Some(format!(
                    "{}seed {seed}, run {data}, on {device}: {difference}",
                    reference.listing
                ))
            })
        });
        if let Some(failure) = failure {
            println!("{failure}\n");
            failed.push(seed);
        }
    }
    assert!(
        failed.is_empty(),
        "the seeds {failed:?} failed; repeat one with RUSHLIGHT_TEST_SEEDS=7..8"
    );
}

#[test]
fn programs_of_whole_numbers_in_every_type() {
    check_family(Family::Whole);
}

#[test]
fn programs_of_smooth_functions() {
    check_family(Family::Smooth);
}
