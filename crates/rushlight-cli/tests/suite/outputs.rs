//! Nothing that is there is overwritten, and nothing is begun that could not be saved.

use std::fs;

use crate::stored_runs::copy_folder;
use crate::{Sandbox, TRAIN};

#[test]
fn a_folder_that_holds_anything_a_run_would_replace_is_refused() {
    let files = ["adapter/adapter_model.safetensors", "model/config.json", "report.html"];
    for file in files.into_iter().chain(["metrics.jsonl", "run.json"]) {
        let (sandbox, path) = (Sandbox::new(), format!("run/{file}"));
        fs::create_dir_all(sandbox.path(&path).parent().unwrap()).unwrap();
        sandbox.write(&path, "mine");
        for flags in ["--lora 2", "--lora 2 --resume"] {
            sandbox.run(&format!("{TRAIN} {flags}")).fails(&[file.split('/').next().unwrap()]);
        }
        assert!(sandbox.read(&path) == b"mine" && sandbox.list("run").len() == 1);
    }
}

#[test]
fn an_adapter_that_is_all_that_is_left_of_a_run_stays() {
    let (sandbox, command) = (Sandbox::new(), format!("{TRAIN} --steps 1 --lora 2 --no-sample"));
    sandbox.run(&command).succeeds();
    let adapter = sandbox.read("run/adapter/adapter_model.safetensors");
    for folder in ["run/model", "run/checkpoints"] {
        fs::remove_dir_all(sandbox.path(folder)).unwrap();
    }
    for _ in 0..2 {
        for flags in ["--seed 1", "--resume"] {
            sandbox.run(&format!("{command} {flags}")).fails(&["already holds an adapter"]);
        }
        sandbox.write("run/metrics.jsonl", "");
    }
    assert!(sandbox.read("run/adapter/adapter_model.safetensors") == adapter);
}

#[test]
fn a_run_does_not_write_over_what_it_reads() {
    let sandbox = Sandbox::new();
    let files = sandbox.list("tiny");
    sandbox.run(&TRAIN.replace("out run", "out tiny")).fails(&["keep --model and --out apart"]);
    assert_eq!(sandbox.list("tiny"), files);

    let command = format!("{TRAIN} --steps 1 --no-sample --resume");
    sandbox.run(&command).succeeds();
    copy_folder(&sandbox.path("tiny"), &sandbox.path("run/model"));
    let longer = command.replace("steps 1", "steps 2");
    sandbox.run(&longer.replace("tiny", "run/model")).fails(&["keep --model and --out apart"]);
    sandbox.run(&longer.replace("data.txt", "run/../run/metrics.jsonl")).fails(&["keep --data"]);
    assert_eq!(sandbox.metrics().len(), 1);
}

#[test]
fn a_trace_replaces_only_a_trace() {
    let sandbox = Sandbox::new();
    let bench = "bench train --model tiny --batch 2 --seq 8 --warmup 0 --steps 1 --device cpu";
    for input in ["data.txt", "tiny/model.safetensors", "tiny/config.json"] {
        let before = sandbox.read(input);
        for command in [TRAIN, bench] {
            sandbox.run(&format!("{command} --profile {input}")).fails(&[input, "is no trace"]);
        }
        assert!(sandbox.read(input) == before);
    }
    sandbox.run(&format!("{TRAIN} --profile run/metrics.jsonl")).fails(&["keep --profile"]);
    for _ in 0..2 {
        sandbox.run(&format!("{bench} --profile trace.json")).succeeds();
    }
}

#[test]
#[cfg(any(target_os = "linux", target_os = "macos"))]
fn checkpoints_that_no_disk_could_hold_are_refused_before_the_first_step() {
    let (sandbox, many) = (Sandbox::new(), 10u64.pow(15));
    let ran = sandbox.run(&format!("{TRAIN} --steps {many} --save-every 1 --keep {many}"));
    ran.fails(&["the run needs", "TB", "free", "--keep 1", "--save-every 0"]);
    assert!(!sandbox.path("run").exists());
    sandbox.run(&format!("{TRAIN} --steps 2 --save-every 1 --keep {many} --no-sample")).succeeds();
}

#[test]
#[cfg(any(target_os = "linux", target_os = "macos"))]
fn a_limit_on_the_size_of_files_gives_an_error() {
    use std::os::unix::process::CommandExt;

    let sandbox = Sandbox::new();
    let limited = |arguments: &str| {
        let mut command = sandbox.command(arguments);
        let limit = libc::rlimit { rlim_cur: 8192, rlim_max: 8192 };
        // SAFETY: `setrlimit` only reads `limit`, and neither allocates nor locks.
        unsafe {
            command.pre_exec(move || match libc::setrlimit(libc::RLIMIT_FSIZE, &limit) {
                0 => Ok(()),
                _ => Err(std::io::Error::last_os_error()),
            })
        };
        crate::Ran::from(&mut command)
    };
    limited(TRAIN).fails(&["none over 8.19 kB", "ulimit -f"]);
    assert!(!sandbox.path("run").exists());
    limited("bench save --model tiny --batch 2 --seq 8 --steps 1 --device cpu")
        .fails(&["too large"]);
}
