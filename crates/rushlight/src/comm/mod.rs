//! Communication between ranks, and data-parallel training.
//!
//! A rank is a thread or a process with one device. Its [`Communicator`] moves tensors over a
//! [`Transport`], and turns a peer that is missing, dead or frozen into an error within a timeout.
//!
//! ```
//! use rushlight::comm::{self, Communicator, Options, ReduceOp};
//! use rushlight::prelude::*;
//!
//! let rank = |transport| -> rushlight::Result<f32> {
//!     let device = Device::cpu()?;
//!     let comm = Communicator::new(transport, &device, Options::new())?;
//!     let own = Tensor::from_vec(vec![comm.rank() as f32 + 1.0], [], &device);
//!     comm.all_reduce(&own, ReduceOp::Sum)?.wait()?.item()
//! };
//! let threads = comm::threads(2).into_iter().map(|it| std::thread::spawn(move || rank(it)));
//! for thread in threads.collect::<Vec<_>>() {
//!     assert_eq!(thread.join().unwrap()?, 3.0);
//! }
//! # Ok::<(), rushlight::Error>(())
//! ```

mod agreement;
mod buckets;
mod communicator;
mod data_parallel;
#[cfg(feature = "testing")]
pub(crate) mod faults;
mod handle;
mod in_plans;
mod launch;
mod ledger;
mod link;
mod module_state;
mod operations;
mod pipeline;
mod pool;
mod transport;
mod transports;
mod worker;

pub use self::communicator::{Communicator, Options};
pub use self::data_parallel::DataParallel;
pub use self::handle::Handle;
pub use self::launch::{Exchange, Launch, mpi};
pub use self::ledger::State;
pub use self::module_state::Gathered;
pub use self::pipeline::Pipeline;
pub use self::transport::{Buffers, DeviceBuffers, Operation, Pattern, ReduceOp, Transport};
#[cfg(feature = "cuda")]
pub use self::transports::nccl;
pub use self::transports::threads;
use crate::{Error, ErrorKind};

fn failure(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Communication, message)
}

/// `rank 1`, or `ranks 1, 3`.
fn name_ranks(ranks: &[usize]) -> String {
    const LISTED: usize = 8;
    let listed: Vec<String> = ranks.iter().take(LISTED).map(usize::to_string).collect();
    match ranks.len() {
        1 => format!("rank {}", listed[0]),
        ..=LISTED => format!("ranks {}", listed.join(", ")),
        count => format!("ranks {} and {} more", listed.join(", "), count - LISTED),
    }
}
