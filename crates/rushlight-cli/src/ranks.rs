//! Which ranks this process runs: one for each listed device, or the one that a launcher made it.

use std::thread;
use std::time::Duration;

use clap::{Args, ValueEnum};
use rushlight::comm::{self, Communicator, Exchange, Launch, Options, Transport};
use rushlight::{DType, Device, Error, ErrorKind, Result};
use rushlight_train::parse::positive;

use crate::flags::{DeviceNames, announce, invalid, open_device};
use crate::output;
use crate::signals::Signals;

/// The part of --timeout that is kept for exiting, unless that is over a quarter of it.
const EXIT_TIME: Duration = Duration::from_secs(2);
/// How long a rank gets to end by itself once its communicator has failed.
const GRACE: Duration = Duration::from_secs(1);

/// The devices of this process, and a transport for each.
type Connected = (Vec<Device>, Vec<Box<dyn Transport>>);

#[derive(Args)]
pub struct RankFlags {
    #[command(flatten)]
    pub device: DeviceNames<true>,
    /// Exit within this time if another rank does not arrive, dies or freezes
    #[arg(long, value_name = "SECONDS", value_parser = positive, default_value_t = 600)]
    timeout: usize,
    /// What carries the ranks' traffic; auto is NCCL between CUDA devices, and else MPI or threads
    #[arg(long, value_enum, default_value_t = Carrier::Auto)]
    transport: Carrier,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Carrier {
    Auto,
    Nccl,
    Mpi,
    Threads,
}

/// The devices of this process, each with its communicator unless it is the only rank.
pub struct Ranks {
    members: Vec<(Device, Option<Communicator>)>,
}

impl RankFlags {
    /// Opens the devices, and starts to connect without waiting for that.
    pub fn open(&self, signals: &Signals) -> Result<Ranks> {
        let (devices, transports) = match Launch::from_env()? {
            Some(launch) => self.launched(&launch)?,
            None => self.listed()?,
        };
        if transports.is_empty() {
            return Ok(Ranks { members: devices.into_iter().map(|it| (it, None)).collect() });
        }
        let timeout = Duration::from_secs(self.timeout as u64);
        // The ranks compare their settings at the start, and all operations follow from those.
        let options = Options::new().timeout(timeout - EXIT_TIME.min(timeout / 4)).checked(false);
        let mut members = Vec::new();
        for (device, transport) in devices.into_iter().zip(transports) {
            let comm = Communicator::new(transport, &device, options)?;
            members.push((device, Some(comm)));
        }
        let comms = || members.iter().filter_map(|(_, comm)| comm.as_ref());
        if !signals.is_guest
            && let Some(first) = comms().next()
        {
            exit_after_failure(first, signals);
        }
        comms().for_each(Communicator::start);
        Ok(Ranks { members })
    }

    fn listed(&self) -> Result<Connected> {
        let devices: Vec<Device> = self.device.names().map(open_device).collect::<Result<_>>()?;
        let is_own_gpu = |(at, device): (usize, &Device)| {
            let is_shared = devices[..at].iter().any(|it| it.info().id() == device.info().id());
            device.info().backend() == "cuda" && !is_shared
        };
        let suits_nccl = devices.iter().enumerate().all(is_own_gpu);
        let transports = match (self.transport, suits_nccl) {
            _ if devices.len() == 1 => Vec::new(),
            (Carrier::Auto | Carrier::Nccl, true) => {
                Exchange::among_threads(devices.len()).into_iter().map(comm::nccl).collect()
            }
            (Carrier::Auto | Carrier::Threads, _) => comm::threads(devices.len()),
            (Carrier::Nccl, _) => return Err(invalid("NCCL needs a GPU for each rank".into())),
            (Carrier::Mpi, _) => return Err(invalid("MPI needs mpirun or srun".into())),
        };
        Ok((devices, transports))
    }

    fn launched(&self, launch: &Launch) -> Result<Connected> {
        if launch.rank() > 0 {
            output::quiet_this_thread();
        }
        let (names, local) = (Vec::from_iter(self.device.names()), launch.local_rank());
        let device = match names[..] {
            [name] if name == "cpu" || name.contains(':') => open_device(name)?,
            // A scheduler may show each process only its own GPU.
            [name] => Device::open(&format!("{}:{local}", name.replace("auto", "cuda")))
                .or_else(|_| open_device(name))?,
            _ => open_device(names.get(local).ok_or_else(|| {
                let (count, launcher) = (names.len(), launch.launcher());
                invalid(format!("--device lists {count} devices, but {launcher} started more here"))
            })?)?,
        };
        let is_cuda = |name: &&str| name.starts_with("cuda");
        let is_mixed = names.iter().any(is_cuda) && !names.iter().all(is_cuda);
        let transport = match self.transport {
            // Each rank must choose the same, whichever of the devices it has.
            Carrier::Auto if is_mixed => comm::mpi(launch)?,
            Carrier::Auto => launch.transport(&device)?,
            Carrier::Nccl => comm::nccl(launch.exchange()?),
            Carrier::Mpi => comm::mpi(launch)?,
            Carrier::Threads => {
                let launcher = launch.launcher();
                return Err(invalid(format!("threads cannot join the processes of {launcher}")));
            }
        };
        Ok((vec![device], vec![transport]))
    }
}

impl Ranks {
    /// The first device of this process.
    pub fn device(&self) -> &Device {
        &self.members[0].0
    }

    /// The communicator of a rank that is a process of its own.
    pub fn launched(&self) -> Option<&Communicator> {
        match &self.members[..] {
            [(_, comm)] => comm.as_ref(),
            _ => None,
        }
    }

    /// The type that the first device prefers, if another one here prefers another.
    pub fn deciding_dtype(&self) -> Option<DType> {
        let first = self.device().info().fastest_dtype();
        let mut devices = self.members.iter().map(|(device, _)| device);
        devices.any(|device| device.info().fastest_dtype() != first).then_some(first)
    }

    /// The most ranks of this process that share a device.
    pub fn most_on_one_device(&self) -> u64 {
        let ids = Vec::from_iter(self.members.iter().map(|(device, _)| device.info().id()));
        let sharing = ids.iter().map(|id| ids.iter().filter(|other| *other == id).count());
        sharing.max().unwrap_or(1) as u64
    }

    /// Says what computes, and in which precision.
    pub fn announce(&self, precision: &str) {
        announce(self.device(), precision);
        if let Some(comm) = &self.members[0].1 {
            output::note(format_args!("{} ranks over {}", comm.size(), comm.transport()));
        }
    }

    /// Whether rank 0 is among them.
    pub fn has_first(&self) -> bool {
        self.members[0].1.as_ref().is_none_or(|comm| comm.rank() == 0)
    }

    /// Tells the other ranks why these will not take part.
    pub fn abort(&self, cause: &Error) {
        let comms = self.members.iter().filter_map(|(_, comm)| comm.as_ref());
        comms.for_each(|comm| comm.abort(cause.clone()));
    }

    /// Runs `first` on this thread for the first device, and `other` on a thread for each further
    /// one. Of several errors, it returns one that caused the others.
    pub fn run<T>(
        self,
        first: impl FnOnce(&Device, Option<&Communicator>) -> Result<T>,
        other: impl Fn(&Communicator) -> Result<()> + Sync,
    ) -> Result<T> {
        let mut members = self.members.into_iter();
        let ((device, comm), other) = (members.next().expect("there is a device"), &other);
        thread::scope(|scope| {
            let start = |comm: Communicator| {
                scope.spawn(move || {
                    output::quiet_this_thread();
                    other(&comm)
                })
            };
            let threads: Vec<_> = members.filter_map(|(_, comm)| comm).map(start).collect();
            let mut outcome = first(&device, comm.as_ref());
            if let (Some(comm), Err(error)) = (comm, &outcome) {
                comm.abort(error.clone());
            }
            for thread in threads {
                let ended = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                let is_cause = |error: &Error| error.kind() != ErrorKind::Communication;
                if let Err(error) = ended
                    && outcome.as_ref().err().is_none_or(|ours| !is_cause(ours) && is_cause(&error))
                {
                    outcome = Err(error);
                }
            }
            outcome
        })
    }
}

/// A rank may be deep in a download or a driver when another fails, and must still exit in time.
fn exit_after_failure(comm: &Communicator, signals: &Signals) {
    let signals = signals.clone();
    comm.when_ended(move |outcome| {
        let Err(error) = outcome else { return };
        thread::spawn(move || {
            thread::sleep(GRACE);
            output::error(&error);
            // Without the libraries' exit handlers, which may wait for the GPU.
            signal_hook::low_level::exit(signals.failure_status().into());
        });
    });
}
