//! Tests of communicators, with ranks as threads. `under_a_launcher` takes the checks that need no
//! particular transport to the processes of `mpirun` or `torchrun`.

mod data_parallel;
mod launch;
mod life;
mod operations;
mod pipeline;
mod sharded_checkpoints;
mod sharded_weights;

use std::thread;
use std::time::Duration;

use rushlight::comm::{self, Communicator, Launch, Options};
use rushlight::{Device, Result};

/// Far longer than any test takes, unless it hangs.
const PATIENCE: Duration = Duration::from_secs(120);

fn options() -> Options {
    Options::new().timeout(PATIENCE)
}

/// What `rank` returns on a thread for each of `devices`.
fn on_devices<T: Send>(
    devices: &[Device],
    options: Options,
    rank: impl Fn(Communicator) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let start = |(transport, device)| {
            let (comm, rank) = (Communicator::new(transport, device, options).unwrap(), &rank);
            scope.spawn(move || rank(comm))
        };
        let threads: Vec<_> =
            comm::threads(devices.len()).into_iter().zip(devices).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn cpus(count: usize) -> Vec<Device> {
    (0..count).map(|_| Device::cpu().unwrap()).collect()
}

fn on_ranks<T: Send>(size: usize, rank: impl Fn(&Communicator) -> Result<T> + Sync) -> Vec<T> {
    on_devices(&cpus(size), options(), |comm| rank(&comm).unwrap())
}

#[test]
#[ignore = "start it with mpirun or torchrun"]
fn under_a_launcher() -> Result<()> {
    let launch = Launch::from_env()?.expect("a launcher has started this");
    let device = if launch.launcher() == "torchrun" { Device::cuda(0)? } else { Device::cpu()? };
    let comm = Communicator::new(launch.transport(&device)?, &device, options())?;
    operations::check_every_operation(&comm)?;
    pipeline::check_lists(&comm)?;
    pipeline::check_state(&comm)?;
    data_parallel::check_against_one_rank(&comm)?;
    data_parallel::check_a_bad_step(&comm)?;
    sharded_weights::check_against_one_rank(&comm)?;
    comm.close()?;
    if comm.transport() == "NCCL" {
        life::check_replacing_nccl(&launch, &device)?;
    }
    Ok(())
}
