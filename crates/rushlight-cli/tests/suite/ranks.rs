//! Training on several ranks: as threads, and with the `mpi` feature under `mpirun`.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::bad_input::assert_wrong_usage;
use crate::sharded_weights::weights_of;
use crate::{Ran, Sandbox, assert_close};

/// Five rows split unevenly, and an epoch's last step has fewer rows than there are ranks.
const RUN: &str = "train --model tiny --data data.txt --out run --batch 5 --accumulate 2 --seq 6 \
                   --dropout 0 --lr 0.01 --schedule constant --warmup 0 --val-fraction 0.2 \
                   --eval-every 2 --no-sample --resume";

fn alone() -> (Vec<Value>, Vec<f64>) {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("{RUN} --steps 6 --device cpu")).succeeds();
    (sandbox.metrics(), weights_of(&sandbox, "run/model/model"))
}

#[track_caller]
fn assert_same_losses(sandbox: &Sandbox, expected: &[Value]) {
    let metrics = sandbox.metrics();
    assert_eq!(metrics.len(), expected.len());
    for (line, expected) in metrics.iter().zip(expected) {
        for key in ["loss", "val_loss", "grad_norm"] {
            let [ours, theirs] = [line, expected].map(|it| it[key].as_f64().unwrap_or(-1.0));
            assert!((ours - theirs).abs() < 1e-4, "{line} against {expected}");
        }
    }
}

#[test]
fn threads_give_one_ranks_losses_and_resume_under_another_number() {
    let (expected, weights) = alone();
    let [two, three, four] = [2, 3, 4].map(|it| ["cpu"].repeat(it).join(",") + " --shard-weights");
    let sharded = "cpu,cpu,cpu --shard-optimizer";
    for stages in [
        &["cpu,cpu"][..],
        &[sharded],
        &[sharded, "cpu", "cpu,cpu --shard-optimizer"],
        &[&two, &three, &four],
        &[&four, "cpu", &three],
    ] {
        let sandbox = Sandbox::new();
        for (stage, devices) in (1..).zip(stages) {
            let steps = 6 * stage / stages.len();
            sandbox.run(&format!("{RUN} --steps {steps} --device {devices}")).succeeds();
        }
        assert_same_losses(&sandbox, &expected);
        assert_close(&weights_of(&sandbox, "run/model/model"), &weights, 1e-3);
    }
}

#[cfg(unix)]
#[test]
fn a_signal_stops_all_ranks_after_one_step_and_they_go_on_as_if_unbroken() {
    let run =
        RUN.replace("--dropout 0", "--dropout 0.2").replace("--eval-every 2", "--device cpu,cpu");
    let command = |steps: usize| format!("{run} --steps {steps} --shard-optimizer");
    let (sandbox, unbroken) = (Sandbox::new(), Sandbox::new());
    let mut running = sandbox.start_until(&command(1_000_000), 3);
    crate::signals::send("TERM", &mut running);
    let (ran, done) = (running.wait(), sandbox.metrics().len());
    assert!(
        ran.status == Some(143) && ran.stderr.contains(&format!("saved step {done} ")),
        "{ran:?}"
    );
    sandbox.run(&command(done + 2)).succeeds();
    unbroken.run(&command(done + 2)).succeeds();
    assert!(sandbox.result() == unbroken.result());
}

#[cfg(unix)]
#[test]
fn a_job_that_is_suspended_for_longer_than_its_timeout_goes_on() {
    let command = format!("{RUN} --steps 1000000 --device cpu,cpu --timeout 4");
    let sandbox = Sandbox::new();
    let mut running = sandbox.start_until(&command, 3);
    for (signal, seconds) in [("STOP", 4), ("CONT", 1), ("TERM", 0)] {
        crate::signals::send(signal, &mut running);
        std::thread::sleep(std::time::Duration::from_secs(seconds));
    }
    let ran = running.wait();
    assert!(ran.status == Some(143) && ran.stderr.contains("saved step"), "{ran:?}");
}

#[test]
fn a_validation_of_many_rounds_gives_one_ranks_loss() {
    let [one, three] = ["cpu", "cpu,cpu,cpu"].map(|devices| {
        let sandbox = Sandbox::new();
        let run =
            RUN.replace("--val-fraction 0.2", "--val-data data.txt").replace("seq 6", "seq 2");
        sandbox.run(&format!("{run} --steps 1 --device {devices}")).succeeds();
        sandbox
    });
    assert_same_losses(&three, &one.metrics());
}

#[test]
fn one_ranks_error_ends_the_others_and_is_told_once() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("run")).unwrap();
    sandbox.write("run/metrics.jsonl", "{}\n");
    let run = RUN.replace("--resume", "--device cpu,cpu,cpu");
    sandbox.run(&run).fails(&["already holds a run"]);
    assert_wrong_usage(
        &sandbox.run("eval --model tiny --data data.txt --device cpu,cpu"),
        "one device",
    );
}

#[test]
fn a_launch_with_no_transport_trains_nothing() {
    let fails = |variables: [&str; 2], phrases: &[&str]| {
        let sandbox = Sandbox::new();
        let mut command = sandbox.command(&format!("{RUN} --device cpu"));
        Ran::from(Command::envs(&mut command, variables.into_iter().zip(["0", "2"])))
            .fails(phrases);
        assert!(!sandbox.path("run").exists());
    };
    fails(["RANK", "WORLD_SIZE"], &["NCCL, which cannot use cpu"]);
    if !cfg!(feature = "mpi") {
        fails(["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"], &["mpirun", "--features mpi"]);
    }
}

#[test]
fn the_pipeline_benchmark_reports_both_ways() {
    let bench = "bench pipeline --tensors 8 --kib 1 --rounds 1 --json --device";
    let report = Sandbox::new().run(&format!("{bench} cpu,cpu")).json();
    assert!(report["transport"] == "threads" && report["speedup"].as_f64().unwrap() > 0.0);
    Sandbox::new().run(&format!("{bench} cpu")).fails(&["two ranks"]);
}

/// Runs one rank for each of `arguments`.
#[cfg(feature = "mpi")]
fn mpirun(sandbox: &Sandbox, arguments: &[&str]) -> Ran {
    let mut command = Command::new("mpirun");
    command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
    command.args(["--mca", "btl", "self,vader", "--mca", "pml", "ob1"]);
    for (rank, arguments) in arguments.iter().enumerate() {
        command.args((rank > 0).then_some(":")).args(["-n", "1", env!("CARGO_BIN_EXE_rushlight")]);
        command.args(format!("{RUN} --steps 6 --device cpu {arguments}").split_whitespace());
    }
    Ran::from(command.current_dir(sandbox.path("")))
}

#[cfg(feature = "mpi")]
#[test]
fn mpi_ranks_give_one_ranks_losses() {
    let ((expected, weights), shards) = (alone(), "--shard-weights");
    for ranks in [&[""; 2][..], &["--shard-optimizer"; 3], &[shards; 2], &[shards; 3], &[shards; 4]]
    {
        let sandbox = Sandbox::new();
        let ran = mpirun(&sandbox, ranks).succeeds();
        assert_eq!(ran.stdout.matches("Trained 6 steps").count(), 1, "{ran:?}");
        assert_same_losses(&sandbox, &expected);
        assert_close(&weights_of(&sandbox, "run/model/model"), &weights, 1e-3);
    }
}

#[cfg(feature = "mpi")]
#[test]
fn mpi_ranks_that_disagree_are_refused() {
    let sandbox = Sandbox::new();
    let ran = mpirun(&sandbox, &["--seed 1", "--seed 2"]);
    assert!(ran.status == Some(1) && ran.stderr.contains("ranks 0 and 1 disagree"), "{ran:?}");
    let unlike = mpirun(&Sandbox::new(), &["--shard-weights", ""]);
    assert!(
        unlike.status == Some(1) && unlike.stderr.contains("shard_weights: true"),
        "{unlike:?}"
    );
    assert!(ran.stderr.contains("\"seed\": 2") && !sandbox.path("run/model").exists(), "{ran:?}");
}
