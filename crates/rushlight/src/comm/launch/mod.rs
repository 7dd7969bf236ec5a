//! What a launcher tells each process that it starts.

mod exchange;
mod port;
mod slurm;
mod socket;
mod store;

pub use self::exchange::Exchange;
use self::exchange::Way;
use super::{Transport, mpi};
use crate::nn::invalid;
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
    meeting: Option<Meeting>,
}

/// Where rank 0 can be reached.
#[derive(Clone, Debug)]
struct Meeting {
    host: String,
    port: u16,
    /// Whether the launcher serves a store there. If not, rank 0 opens the port.
    is_store: bool,
    /// What tells this job from others.
    token: String,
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

        let nodes = text("SLURM_STEP_NODELIST").filter(|_| launcher == "srun");
        let host = text("MASTER_ADDR").or_else(|| nodes.as_deref().map(first_host));
        let job_port = number("SLURM_JOB_ID")?.map(|job| 20_000 + job % 10_000);
        let port = number("MASTER_PORT")?.or(job_port).unwrap_or(29_500);
        let port = u16::try_from(port).ok().filter(|&port| port > 0);
        let port = port.ok_or_else(|| invalid("MASTER_PORT must be between 1 and 65535"))?;
        // Each machine's torchrun may have been started by an srun of its own.
        let ids: &[&str] = match launcher {
            "torchrun" => &["SLURM_JOB_ID", "TORCHELASTIC_RUN_ID"],
            _ => &["SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE"],
        };
        let ids = Vec::from_iter(ids.iter().map(|name| text(name).unwrap_or_default()));
        let token = text("RUSHLIGHT_JOB_TOKEN").unwrap_or_else(|| ids.join("/"));
        let is_store = text("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|it| it == "True");
        let meeting = host.map(|host| Meeting { host, port, is_store, token });
        // Slurm writes a list such as `4(x2),3`.
        let counted = |name: &&str| {
            let text = variable(name)?;
            text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
        };
        let local_size = LOCAL_SIZES.iter().find_map(counted).unwrap_or(local_rank + 1);
        Ok(Some(Launch { launcher, rank, size, local_rank, local_size, meeting }))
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
                 mpirun, or as threads of one process"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        mpi(self)
    }

    /// The way for the ranks to find each other: torchrun's store, a port that rank 0 opens at
    /// `MASTER_ADDR` or on Slurm's first node, or else MPI.
    pub fn exchange(&self) -> Result<Exchange> {
        let way = match &self.meeting {
            Some(meeting) => Way::Network(meeting.clone()),
            None if self.launcher == "torchrun" => return Err(invalid("MASTER_ADDR is not set")),
            None => Way::Carrier(mpi(self)?),
        };
        Ok(Exchange::new(self.rank, self.size, way))
    }
}

/// The first host of a list such as `gpu[03-05,09],big1`.
fn first_host(list: &str) -> String {
    let (mut host, mut rest) = (String::new(), list);
    while let Some((start, range)) = rest.split_once('[').filter(|(start, _)| !start.contains(','))
    {
        let (numbers, after) = range.split_once(']').unwrap_or((range, ""));
        host.extend([start].into_iter().chain(numbers.split([',', '-']).next()));
        rest = after;
    }
    host + rest.split(',').next().unwrap_or("")
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_host_of_a_list_keeps_its_zeros() {
        let lists = ["a", "a1,b[2-3]", "gpu[03-05,09],big1", "r[1,2]n[007-9]x,b"];
        assert_eq!(lists.map(super::first_host), ["a", "a1", "gpu03", "r1n007x"]);
    }
}
