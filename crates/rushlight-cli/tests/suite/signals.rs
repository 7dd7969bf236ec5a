use std::io::{BufRead, BufReader};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::ptr::null_mut;

use crate::{Running, Sandbox, TRAIN};

pub fn send(signal: &str, running: &mut Running) {
    let kill = format!("kill -{signal} {}", running.child().id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

#[test]
fn a_signal_saves_the_step_and_the_run_goes_on_as_if_unbroken() {
    let command = |steps| {
        format!(
            "{TRAIN} --steps {steps} --schedule constant --warmup 0 --eval-every 7 --no-sample --resume"
        )
    };
    let sandbox = Sandbox::new();
    let mut done = 0;
    for (signal, status) in [
        ("INT", 130),
        ("TERM", 143),
        ("HUP", 129),
        ("XCPU", 128 + libc::SIGXCPU),
        ("USR1", 128 + libc::SIGUSR1),
        ("USR2", 128 + libc::SIGUSR2),
    ] {
        let mut heeding = with_hang_ups(&sandbox, &command(1_000_000), libc::SIG_DFL);
        heeding.stderr(Stdio::piped());
        let mut running = start(&sandbox, heeding, done + 1);
        send(signal, &mut running);
        let ran = running.wait();
        done = sandbox.metrics().len();
        assert_eq!(ran.status, Some(status), "{ran:?}");
        assert!(ran.stderr.contains(&format!("saved step {done} of")), "{ran:?}");
        assert!(!sandbox.path("run/model").exists());
    }
    let ran = sandbox.run(&command(done + 2)).succeeds();
    assert!(ran.stderr.contains(&format!("resuming after step {done}")), "{ran:?}");
    let unbroken = Sandbox::new();
    unbroken.run(&command(done + 2)).succeeds();
    assert!(sandbox.result() == unbroken.result());
}

#[test]
fn a_second_signal_exits_at_once() {
    let sandbox = Sandbox::new();
    // One step of this many passes lasts far longer than the signals need.
    sandbox.write("data.txt", "a b c d ".repeat(50_000));
    let mut running = sandbox.start_until(&format!("{TRAIN} --seq 1 --accumulate 100000"), 0);
    let mut lines = BufReader::new(running.child().stderr.take().unwrap()).lines();
    for (awaited, signal) in [("training", "INT"), ("a second signal", "TERM")] {
        assert!(lines.any(|line| line.unwrap().contains(awaited)));
        send(signal, &mut running);
    }
    assert_eq!(running.wait().status, Some(143));
    assert!(sandbox.list("run/checkpoints").is_empty());
}

/// A command that inherits `action` for SIGHUP, whatever the tests themselves were started with.
fn with_hang_ups(sandbox: &Sandbox, arguments: &str, action: libc::sighandler_t) -> Command {
    let mut command = sandbox.command(arguments);
    // SAFETY: `signal` neither allocates nor locks.
    unsafe {
        command.pre_exec(move || {
            libc::signal(libc::SIGHUP, action);
            Ok(())
        })
    };
    command
}

/// Starts `command`, and returns when `sandbox`'s run has taken `steps`.
fn start(sandbox: &Sandbox, mut command: Command, steps: usize) -> Running {
    let mut running = Running(Some(command.spawn().unwrap()));
    await_steps(sandbox, &mut running, steps);
    running
}

fn await_steps(sandbox: &Sandbox, running: &mut Running, steps: usize) {
    let metrics = || std::fs::read_to_string(sandbox.path("run/metrics.jsonl")).unwrap_or_default();
    while metrics().lines().count() < steps {
        assert_eq!(running.child().try_wait().unwrap(), None);
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}

/// The window's end of a new terminal, and the program's.
fn terminal() -> (OwnedFd, OwnedFd) {
    let (mut window, mut program) = (0, 0);
    // SAFETY: the call fills in two new descriptors, which nothing else owns.
    let ends = unsafe {
        assert_eq!(libc::openpty(&mut window, &mut program, null_mut(), null_mut(), null_mut()), 0);
        [window, program].map(|end| OwnedFd::from_raw_fd(end))
    };
    // Copies are closed in child processes, which would otherwise hold the terminal open.
    ends.map(|end| end.try_clone().unwrap()).into()
}

#[test]
fn a_hang_up_saves_with_nowhere_left_to_print() {
    for is_terminal in [true, false] {
        let sandbox = Sandbox::new();
        let mut command =
            with_hang_ups(&sandbox, &format!("{TRAIN} --steps 1000000"), libc::SIG_DFL);
        let (window, program) = terminal();
        if is_terminal {
            command.env("TERM", "xterm").stdout(program.try_clone().unwrap()).stderr(program);
        } else {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        let mut running = start(&sandbox, command, 1);
        drop((window, running.child().stdout.take(), running.child().stderr.take()));
        send("HUP", &mut running);
        assert_eq!(running.wait().status, Some(129));
        let done = sandbox.metrics().len();
        assert_eq!(sandbox.list("run/checkpoints"), [format!("step-{done:08}.safetensors")]);
    }
}

#[test]
fn a_second_hang_up_does_not_cut_the_save_short() {
    let sandbox = Sandbox::new();
    // A step of this many passes outlasts both signals.
    sandbox.write("data.txt", "a b c d ".repeat(2000));
    let command = format!("{TRAIN} --seq 1 --accumulate 2000 --steps 1000 --val-fraction 0");
    let mut command = with_hang_ups(&sandbox, &command, libc::SIG_DFL);
    command.stderr(Stdio::piped());
    let mut running = start(&sandbox, command, 0);
    let mut lines = BufReader::new(running.child().stderr.take().unwrap()).lines();
    for awaited in ["training", "a second signal"] {
        assert!(lines.any(|line| line.unwrap().contains(awaited)));
        send("HUP", &mut running);
    }
    assert_eq!(running.wait().status, Some(129));
    assert_eq!(sandbox.list("run/checkpoints").len(), 1);
}

#[test]
fn a_hang_up_that_is_ignored_as_under_nohup_stays_ignored() {
    let sandbox = Sandbox::new();
    let mut command = with_hang_ups(&sandbox, &format!("{TRAIN} --steps 1000000"), libc::SIG_IGN);
    command.stderr(Stdio::null());
    let mut running = start(&sandbox, command, 1);
    send("HUP", &mut running);
    let done = sandbox.read("run/metrics.jsonl").split(|&byte| byte == b'\n').count();
    await_steps(&sandbox, &mut running, done + 20);
    send("TERM", &mut running);
    assert_eq!(running.wait().status, Some(143));
}
