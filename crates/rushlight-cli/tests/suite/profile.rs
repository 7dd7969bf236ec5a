//! `--profile`, and the device's time in the log.

use serde_json::Value;

use crate::{Sandbox, TRAIN};

const BENCH: &str = "--model tiny --batch 2 --seq 8 --warmup 1 --steps 3 --device cpu --json";

fn events(sandbox: &Sandbox, trace: &str) -> Vec<Value> {
    let trace: Value = serde_json::from_slice(&sandbox.read(trace)).unwrap();
    trace["traceEvents"].as_array().unwrap().clone()
}

fn count(events: &[Value], name: &str) -> usize {
    events.iter().filter(|event| event["ph"] == "X" && event["name"] == name).count()
}

#[test]
fn a_short_run_is_profiled_whole_and_keeps_its_bits() {
    let (plain, profiled) = (Sandbox::new(), Sandbox::new());
    let command = format!("{TRAIN} --steps 4 --dropout 0.1 --val-fraction 0 --no-sample");
    let ran = plain.run(&command).succeeds();
    assert!(ran.stderr.contains("  device ") && ran.stderr.contains("  peak "), "{ran:?}");
    assert!(ran.stdout.contains("ms on the device), peak memory"), "{ran:?}");

    let ran = profiled.run(&format!("{command} --profile run/trace.json")).succeeds();
    assert!(plain.result() == profiled.result());
    assert!(ran.stdout.contains("backward  transformer.h.*.mlp.c_fc"), "{ran:?}");
    let events = events(&profiled, "run/trace.json");
    assert_eq!(count(&events, "record"), 4);
}

#[test]
fn a_long_run_is_profiled_in_a_window() {
    let sandbox = Sandbox::new();
    let ran = sandbox
        .run(&format!("{TRAIN} --steps 30 --eval-every 30 --no-sample --profile t.json"))
        .succeeds();
    assert!(ran.stderr.contains("steps 6 to 25 is in t.json"), "{ran:?}");
    assert_eq!((count(&events(&sandbox, "t.json"), "record"), sandbox.metrics().len()), (20, 30));
}

#[test]
fn a_trace_that_cannot_be_written_is_refused_before_training() {
    let sandbox = Sandbox::new();
    for path in ["missing/trace.json", "tiny"] {
        for command in [format!("{TRAIN} --steps 1"), format!("bench train {BENCH}")] {
            let ran = sandbox.run(&format!("{command} --profile {path}"));
            ran.fails(&["cannot write the trace", path]);
            assert!(!ran.stderr.contains("training"), "{ran:?}");
        }
    }
    let old = br#"{"otherData":{"version":1}}"#;
    sandbox.write("old.json", old);
    for path in ["old.json", "new.json"] {
        sandbox.run(&format!("{TRAIN} --seq 100000 --profile {path}")).fails(&["--seq"]);
    }
    assert!(sandbox.read("old.json") == old && !sandbox.path("new.json").exists());
    sandbox.run(&format!("{TRAIN} --steps 1 --no-sample")).succeeds();
}

#[test]
fn the_benchmark_profiles_further_steps_and_measures_its_timer() {
    let sandbox = Sandbox::new();
    let plain = sandbox.run(&format!("bench train {BENCH}")).json();
    let ran = sandbox.run(&format!("bench train {BENCH} --profile t.json"));
    assert!(ran.stderr.contains("of the unprofiled step"), "{ran:?}");
    assert_eq!(ran.json()["loss"], plain["loss"]);
    assert_eq!(count(&events(&sandbox, "t.json"), "record"), 3);
    assert!(sandbox.run(&format!("bench timer {BENCH}")).json()["device_ms"].is_f64());
}
