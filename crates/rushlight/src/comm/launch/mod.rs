//! What a launcher tells each process that it starts.

mod exchange;
mod port;
mod rendezvous;
mod slurm;
mod socket;
mod store;

pub use self::exchange::Exchange;
use self::exchange::Way;
use self::rendezvous::Rendezvous;
use super::Transport;
use crate::error::invalid;
use crate::{Device, Error, ErrorKind, Result};

const MOST_RANKS: usize = 1 << 16;

/// A launcher's name, and its variables for the rank, the size and the rank within the machine.
/// A launcher that runs inside another's job comes first.
const LAUNCHERS: [(&str, [&str; 3]); 4] = [
    ("torchrun", ["RANK", "WORLD_SIZE", "LOCAL_RANK"]),
    ("mpirun", ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"]),
    ("mpirun", ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"]),
    ("srun", ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"]),
];
const LOCAL_SIZES: [&str; 4] = [
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
];

/// This process's place among those that `torchrun`, `mpirun` or `srun` has started.
#[derive(Clone, Debug)]
pub struct Launch {
    launcher: &'static str,
    rank: usize,
    size: usize,
    local_rank: usize,
    local_size: usize,
    /// Absent where only MPI can carry the start-up exchange.
    rendezvous: Option<Rendezvous>,
}

impl Launch {
    /// The launch that the environment describes, or `None` if that has fewer than two ranks.
    pub fn from_env() -> Result<Option<Launch>> {
        Launch::from_variables(|name| std::env::var(name).ok())
    }

    /// [`Launch::from_env`] with the variables that `variable` gives.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Launch>> {
        let text = |name: &str| variable(name).filter(|value| !value.is_empty());
        let number = |name: &str| {
            let wrong =
                |value| invalid(format!("{name} is {value:?}, which is not a whole number"));
            text(name).map(|value| value.parse::<usize>().map_err(|_| wrong(value))).transpose()
        };
        let found = LAUNCHERS.iter().find(|(_, it)| text(it[0]).and(text(it[1])).is_some());
        let Some(&(mut launcher, names)) = found else { return Ok(None) };
        let [rank, size] = [number(names[0])?, number(names[1])?].map(Option::unwrap_or_default);
        if rank >= size || size > MOST_RANKS {
            return Err(invalid(format!(
                "{} is {rank} and {} is {size}: a rank must be below a size of at most {MOST_RANKS}",
                names[0], names[1]
            )));
        }
        if names[0] == "PMI_RANK" && slurm::is_in_step(&text) && text(names[2]).is_none() {
            launcher = "srun";
        }
        if size == 1 || (launcher == "srun" && slurm::runs_alone(rank, &text)) {
            return Ok(None);
        }
        let local_rank = number(names[2])?.or(number("SLURM_LOCALID")?).unwrap_or(rank);

        let mut host = text("MASTER_ADDR");
        if host.is_none() && launcher == "srun" {
            host = text("SLURM_STEP_NODELIST").map(|nodes| slurm::first_host(&nodes));
        }
        let job_port = number("SLURM_JOB_ID")?.map(|job| 20_000 + job % 10_000);
        let port = number("MASTER_PORT")?.or(job_port).unwrap_or(29_500);
        let Ok(port @ 1..) = u16::try_from(port) else {
            return Err(invalid("MASTER_PORT must be between 1 and 65535"));
        };
        // Each machine's torchrun may have been started by an srun of its own.
        let ids: &[&str] = match launcher {
            "torchrun" => &["SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"],
            _ => &["SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE"],
        };
        let ids = Vec::from_iter(ids.iter().map(|name| text(name).unwrap_or_default()));
        let token = text("RUSHLIGHT_JOB_TOKEN").unwrap_or_else(|| ids.join("/"));
        let is_store = text("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|it| it == "True");
        let rendezvous = host.map(|host| Rendezvous { host, port, is_store, token, rank, size });
        // Slurm writes a list such as `4(x2),3`.
        let counted = |name: &&str| {
            let text = variable(name)?;
            text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
        };
        let local_size = LOCAL_SIZES.iter().find_map(counted).unwrap_or(local_rank + 1);
        Ok(Some(Launch { launcher, rank, size, local_rank, local_size, rendezvous }))
    }

    /// `torchrun`, `mpirun` or `srun`.
    pub fn launcher(&self) -> &str {
        self.launcher
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of processes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This process's number among those on its machine, by which to choose a device.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// The number of processes on its machine, as far as the launcher tells.
    pub fn local_size(&self) -> usize {
        self.local_size
    }

    /// The best transport for `device`: NCCL on CUDA, and otherwise MPI.
    pub fn transport(&self, device: &Device) -> Result<Box<dyn Transport>> {
        #[cfg(feature = "cuda")]
        if device.info().backend() == "cuda" {
            return self.exchange().map(super::nccl);
        }
        if self.launcher == "torchrun" {
            let message = format!(
                "under torchrun, ranks talk over NCCL, which cannot use {device}; start them with \
                 mpirun, or as threads of one process, as `rushlight train --device cpu,cpu` does"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        mpi(self)
    }

    /// The way for the ranks to find each other: torchrun's store, a port that rank 0 opens at
    /// `MASTER_ADDR` or on Slurm's first node, or else MPI.
    pub fn exchange(&self) -> Result<Exchange> {
        let way = match &self.rendezvous {
            Some(rendezvous) => Way::Network(rendezvous.clone()),
            None if self.launcher == "torchrun" => return Err(invalid("MASTER_ADDR is not set")),
            None => Way::Carrier(mpi(self)?),
        };
        Ok(Exchange::new(self.rank, self.size, way))
    }
}

/// This rank's end of the MPI job that `launch` describes, on the host's memory. It is an error in a
/// build without the `mpi` feature.
///
/// A process can have only one. MPI cannot cancel an operation, so two seconds after its
/// communicator fails, the process exits with status 1.
pub fn mpi(launch: &Launch) -> Result<Box<dyn Transport>> {
    #[cfg(feature = "mpi")]
    return Ok(Box::new(super::transports::Mpi::new(launch.rank(), launch.size())));
    #[cfg(not(feature = "mpi"))]
    Err(Error::new(
        ErrorKind::Unavailable,
        format!(
            "{} started {} ranks, but this build has no MPI. Build it with cargo and \
             `--features mpi`, which the Python package lacks, or on NVIDIA GPUs set MASTER_ADDR and \
             MASTER_PORT",
            launch.launcher(),
            launch.size()
        ),
    ))
}
