//! The library's one error type.

use std::fmt;

use rushlight_ir as ir;

/// The result of anything that can fail for a reason outside the calling code.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure, with a message for the person who runs the program.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What sort of failure an [`Error`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A device, its driver or one of its libraries is missing.
    Unavailable,
    /// The device has too little memory. It is still usable, and no variable has changed.
    OutOfMemory,
    /// The device or the library cannot do what was asked.
    Unsupported,
    /// The device reported a failure.
    Device,
    /// An index or a label in a tensor was out of range. Whatever came of indexing since the last
    /// successful read stays unreadable; a variable recovers when it is loaded or overwritten.
    IndexOutOfRange,
    /// A setting, a name or the contents of a file are wrong.
    Invalid,
    /// A file could not be read or written.
    Io,
    /// Another rank failed or did not answer in time, or the transport between ranks did.
    Communication,
}

impl Error {
    /// An error of `kind`.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
        Error { kind, message: message.into() }
    }

    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn from_backend(device: &str, error: ir::Error) -> Error {
        match error {
            ir::Error::Unavailable(message) => Error::new(ErrorKind::Unavailable, message),
            ir::Error::OutOfMemory { requested, free } => {
                let needed = format!("{device} is out of memory: {} needed", Bytes(requested));
                let free = free.map_or(String::new(), |free| format!(", {} free", Bytes(free)));
                Error::new(ErrorKind::OutOfMemory, needed + &free)
            }
            ir::Error::Unsupported(cause) => {
                Error::new(ErrorKind::Unsupported, format!("{device}: {cause}"))
            }
            ir::Error::Failed(cause) => Error::new(ErrorKind::Device, format!("{device}: {cause}")),
        }
    }
}

/// An error of the kind [`ErrorKind::Invalid`].
pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// A size, shown in the unit that suits it.
pub(crate) struct Bytes(pub usize);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            bytes @ ..1_000_000 => write!(f, "{bytes} bytes"),
            bytes @ ..1_000_000_000 => write!(f, "{:.1} MB", bytes as f64 / 1e6),
            bytes => write!(f, "{:.1} GB", bytes as f64 / 1e9),
        }
    }
}
