//! The built-in transports.

#[cfg(feature = "mpi")]
mod mpi;
#[cfg(feature = "cuda")]
mod nccl;
mod threads;

#[cfg(feature = "mpi")]
pub(super) use self::mpi::Mpi;
#[cfg(feature = "cuda")]
pub use self::nccl::nccl;
pub use self::threads::threads;
use super::{Buffers, failure};
use crate::Result;

fn on_host(buffers: Buffers<'_>) -> Result<(&[u8], &mut [u8])> {
    match buffers {
        Buffers::Host { input, output } => Ok((input, output)),
        Buffers::Device(_) => Err(failure("this transport takes only the host's memory")),
    }
}
