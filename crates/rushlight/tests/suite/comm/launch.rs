//! The launchers' variables, and the start-up exchange on loopback ports that the tests open.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use rushlight::comm::{Exchange, Launch};
use rushlight::{Error, ErrorKind, Result, testing};

use crate::support::assert_error;

fn launch(variables: &str) -> Result<Option<Launch>> {
    let variables: HashMap<_, _> =
        variables.split(' ').filter_map(|it| it.split_once('=')).collect();
    Launch::from_variables(|name| variables.get(name).map(|value| value.to_string()))
}

fn exchange(rank: usize, port: u16, more: &str) -> Exchange {
    let variables =
        format!("RANK={rank} WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT={port} {more}");
    launch(&variables).unwrap().unwrap().exchange().unwrap()
}

fn share(exchange: &Exchange, message: u8) -> Result<Vec<u8>> {
    exchange.share(&[if exchange.rank() == 0 { message } else { 0 }; 128], &testing::oracle())
}

fn listen() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

#[test]
fn each_launcher_is_known_by_its_variables() {
    let place = |variables: &str| {
        let found = launch(variables).unwrap()?;
        Some(format!(
            "{} {}/{} {}",
            found.launcher(),
            found.rank(),
            found.size(),
            found.local_rank()
        ))
    };
    let slurm = "SLURM_PROCID=9 SLURM_NTASKS=16 SLURM_LOCALID=1 SLURM_JOB_NODELIST=n[1-2]";
    let mpirun = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=0";
    assert_eq!(place(&format!("{slurm} SLURM_STEP_ID=0")).unwrap(), "srun 9/16 1");
    assert_eq!(place(&format!("{slurm} {mpirun}")).unwrap(), "mpirun 2/3 0");
    assert_eq!(
        place(&format!("{slurm} RANK=5 WORLD_SIZE=8 LOCAL_RANK=3")).unwrap(),
        "torchrun 5/8 3"
    );
    let salloc = format!("{slurm} SLURM_STEP_ID=4294967290");
    for one_process in ["", slurm, &salloc, "RANK=0 WORLD_SIZE=1", "RANK=4"] {
        assert_eq!(place(one_process), None, "{one_process}");
    }
    assert_error(launch("RANK=2 WORLD_SIZE=2"), &["RANK is 2 and WORLD_SIZE is 2"]);
    assert_error(launch("RANK=x WORLD_SIZE=2"), &["RANK is \"x\""]);
    assert_error(launch("RANK=0 WORLD_SIZE=2 MASTER_PORT=70000"), &["MASTER_PORT"]);
    let transport = launch(mpirun).unwrap().unwrap().transport(&testing::oracle());
    if !cfg!(feature = "mpi") {
        assert_error(transport, &["mpirun started 3 ranks", "--features mpi"]);
    }
}

#[test]
fn a_command_that_is_typed_into_a_shell_of_srun_runs_alone() {
    let size = |variables: &str| launch(variables).unwrap().map_or(1, |launch| launch.size());
    let step = "SLURM_NTASKS=4 SLURM_STEP_ID=0 SLURM_JOB_NODELIST=n1";
    let shell = format!("{step} SLURM_PROCID=0 SLURM_PTY_PORT=40405");
    assert_eq!(size(&shell), 1);
    assert_eq!(size(&format!("{shell} PMI_RANK=0 PMI_SIZE=4")), 1);
    assert_eq!(size(&format!("{step} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1")), 1);

    // What a launcher starts from that shell inherits its variables.
    assert_eq!(size(&format!("{shell} RANK=0 WORLD_SIZE=2")), 2);
    assert_eq!(size(&format!("{shell} PMI_RANK=0 PMI_SIZE=3 MPI_LOCALRANKID=0")), 3);
    assert_eq!(size(&format!("{shell} SLURM_PROCID=1")), 4);
    if cfg!(target_os = "linux") {
        assert_eq!(size(&format!("{shell} SLURM_TASK_PID={}", std::process::id())), 4);
    }
}

#[test]
fn the_nccl_ranks_of_one_process_learn_why_one_gave_up() {
    let ranks = Vec::from_iter(Exchange::among_threads(2).into_iter().map(rushlight::comm::nccl));
    ranks[0].check().unwrap();
    ranks[1].abort(&Error::new(ErrorKind::OutOfMemory, "no room"));
    assert_error(ranks[0].check(), &["rank 1 gave up", "no room"]);
}

#[test]
fn the_port_answers_only_its_own_job_and_then_closes() {
    let port = listen().1;
    let [root, first, second] =
        [0, 1, 2].map(|rank| exchange(rank, port, "RUSHLIGHT_JOB_TOKEN=ours"));
    thread::scope(|scope| {
        let serving = scope.spawn(|| share(&root, 7));
        while root.awaited().is_empty() {
            assert!(!serving.is_finished(), "{:?}", serving.join());
            thread::yield_now();
        }
        let _silent = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let mut wordy = TcpStream::connect(("127.0.0.1", port)).unwrap();
        wordy.write_all(&[0xff; 4096]).unwrap();
        assert_error(share(&exchange(1, port, "RUSHLIGHT_JOB_TOKEN=theirs"), 0), &["refused"]);
        assert_eq!(root.awaited(), [1, 2]);
        assert_eq!(share(&first, 0).unwrap(), [7; 128]);
        assert_error(share(&first, 0), &["refused"]);
        assert_eq!(share(&second, 0).unwrap(), [7; 128]);
        assert_eq!(serving.join().unwrap().unwrap(), [7; 128]);
    });
    TcpListener::bind(("127.0.0.1", port)).expect("the port is free again");
}

#[test]
fn torchruns_in_different_steps_of_a_slurm_job_meet() {
    let port = listen().1;
    let ranks =
        [0, 1, 2].map(|rank| exchange(rank, port, &format!("SLURM_JOB_ID=7 SLURM_STEP_ID={rank}")));
    let give_up = |error: &Error| ranks.iter().for_each(|rank| rank.cancel(error));
    thread::scope(|scope| {
        for rank in &ranks {
            scope.spawn(move || assert_eq!(share(rank, 7).inspect_err(give_up).unwrap(), [7; 128]));
        }
    });
}

#[test]
fn a_taken_port_is_an_error_and_a_silent_one_can_be_given_up() {
    let (_listener, port) = listen();
    assert_error(share(&exchange(0, port, ""), 7), &["cannot listen", "MASTER_PORT"]);
    let waiting = exchange(1, port, "");
    waiting.cancel(&Error::new(ErrorKind::Communication, "too late"));
    assert_error(share(&waiting, 0), &["cancelled"]);
}

/// The queries of torchrun's store that the exchange makes.
fn serve_store(mut client: &TcpStream, keys: &Mutex<HashMap<Vec<u8>, Vec<u8>>>) -> io::Result<()> {
    let take = move |count: usize| {
        let (mut client, mut bytes) = (client, vec![0; count]);
        client.read_exact(&mut bytes).map(|()| bytes)
    };
    let counted = || take(usize::from_ne_bytes(take(8)?.try_into().unwrap()));
    assert_eq!(take(5)?[1..], 0x3C85_F7CE_u32.to_ne_bytes());
    loop {
        match take(1)?[0] {
            1 => {
                let (key, value) = (counted()?, counted()?);
                keys.lock().unwrap().insert(key, value);
            }
            3 => {
                let key = counted()?;
                let value = keys.lock().unwrap()[&key].clone();
                client.write_all(&[&value.len().to_ne_bytes(), &value[..]].concat())?;
            }
            5 => {
                let key = take(8).and_then(|_| counted())?;
                client.write_all(&[u8::from(!keys.lock().unwrap().contains_key(&key))])?;
            }
            other => panic!("the store got the query {other}"),
        }
    }
}

#[test]
fn a_restarted_job_takes_nothing_old_from_the_store() {
    let ((listener, port), keys) = (listen(), Arc::new(Mutex::default()));
    thread::spawn(move || {
        for client in listener.incoming().take(6) {
            let keys = keys.clone();
            thread::spawn(move || serve_store(&client.unwrap(), &keys));
        }
    });
    for message in [1, 2] {
        let rank =
            |rank| share(&exchange(rank, port, "TORCHELASTIC_USE_AGENT_STORE=True"), message);
        thread::scope(|scope| {
            for answer in [2, 1, 0].map(|number| scope.spawn(move || rank(number))) {
                assert_eq!(answer.join().unwrap().unwrap(), [message; 128]);
            }
        });
    }
}
