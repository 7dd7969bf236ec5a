//! Socket calls that can be cancelled.

use std::io::{self, ErrorKind, Read};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use super::rendezvous::Rendezvous;

const PAUSE: Duration = Duration::from_millis(10);
/// The longest that one call blocks.
const PATIENCE: Duration = Duration::from_secs(1);

/// What an exchange shares with the threads that watch it.
#[derive(Default)]
pub(super) struct Waiting {
    pub awaited: Mutex<Vec<usize>>,
    is_cancelled: AtomicBool,
}

impl Waiting {
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    /// Sleeps before another try, unless it is cancelled.
    pub fn pause(&self) -> io::Result<()> {
        if self.is_cancelled.load(Ordering::Relaxed) {
            return Err(io::Error::other("it was cancelled"));
        }
        thread::sleep(PAUSE);
        Ok(())
    }

    /// Tries until someone listens.
    pub fn connect(&self, rendezvous: &Rendezvous) -> io::Result<TcpStream> {
        let addresses: Vec<_> = (&*rendezvous.host, rendezvous.port).to_socket_addrs()?.collect();
        loop {
            for address in &addresses {
                // Trying a local port over and over can connect a socket to itself.
                if let Ok(stream) = TcpStream::connect_timeout(address, PATIENCE)
                    && stream.local_addr()? != *address
                {
                    stream.set_nodelay(true)?;
                    stream.set_read_timeout(Some(PATIENCE))?;
                    stream.set_write_timeout(Some(PATIENCE))?;
                    return Ok(stream);
                }
            }
            self.pause()?;
        }
    }

    /// Fills `buffer`, however long that takes.
    pub fn read(&self, mut stream: &TcpStream, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            match stream.read(buffer) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => buffer = &mut buffer[count..],
                Err(error) if is_transient(&error) => self.pause()?,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

pub(super) fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut | ErrorKind::Interrupted)
}
