//! Named values on the host.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::{Counter, Entry, Flag, Tree};
use crate::error::invalid;
use crate::files::io_error;
use crate::sync::lock;
use crate::{DType, Device, Readback, Result, Sharding, Tensor, Variable};

/// A copy of some state on the host, by name: the contents of a safetensors file. Clones share
/// the values.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StateDict {
    pub(crate) values: BTreeMap<String, Value>,
}

/// A dense little-endian array.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Value<Held = Bytes> {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: Held,
    /// If the bytes are only one rank's share, the elements that they hold.
    pub share: Option<Range<usize>>,
}

#[derive(Clone)]
pub(crate) enum Bytes {
    OnHost(Arc<Vec<u8>>),
    /// Fetched for each use. The shares of a machine's ranks are a whole model, so they stay off the host.
    Elsewhere(Arc<dyn Fn() -> Result<Vec<u8>> + Send + Sync>),
}

impl Bytes {
    pub fn get(&self) -> Result<Arc<Vec<u8>>> {
        match self {
            Bytes::OnHost(bytes) => Ok(bytes.clone()),
            Bytes::Elsewhere(fetch) => fetch().map(Arc::new),
        }
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Bytes {
        Bytes::OnHost(bytes.into())
    }
}

impl PartialEq for Bytes {
    fn eq(&self, other: &Bytes) -> bool {
        self.get().ok() == other.get().ok()
    }
}

impl Eq for Bytes {}

impl Value {
    pub(super) fn tensor(&self, device: &Device) -> Result<Tensor> {
        let shape = self.share.as_ref().map_or(self.shape.clone(), |share| vec![share.len()]);
        Ok(Tensor::from_bytes(Arc::unwrap_or_clone(self.bytes.get()?), shape, self.dtype, device))
    }

    /// The whole that this is a share of. A variable that loads it takes the share back, so nothing is gathered.
    pub(super) fn as_share_among(&self, ranks: &Sharding, device: &Device) -> Result<Tensor> {
        let length = ranks.share_length(self.shape.iter().product());
        let mut bytes = Arc::unwrap_or_clone(self.bytes.get()?);
        bytes.resize(length * self.dtype.size(), 0);
        let share = Tensor::from_bytes(bytes, [length], self.dtype, device);
        Ok(ranks.gather(&share, &self.shape, None))
    }

    /// A CRC-32 of it with its dtype and shape.
    pub fn checksum(&self) -> Result<u32> {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(self.dtype.to_string().as_bytes());
        self.shape.iter().for_each(|&size| hasher.update(&(size as u64).to_le_bytes()));
        hasher.update(&self.bytes.get()?);
        Ok(hasher.finalize())
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

impl StateDict {
    /// An empty state.
    pub fn new() -> StateDict {
        StateDict::default()
    }

    /// The names, sorted.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// The value under `name`, as a tensor on `device`. A [share](super::Stateful::store_shares) is
    /// flat, and is absent if its file can no longer be read.
    pub fn get(&self, name: &str, device: &Device) -> Option<Tensor> {
        self.values.get(name)?.tensor(device).inspect_err(|error| log::error!("{error}")).ok()
    }

    /// Reads `tensor` and keeps its value under `name`, in place of any that is there.
    pub fn insert(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
        self.values.insert(
            name.to_owned(),
            Value { dtype, shape, bytes: tensor.to_bytes()?.into(), share: None },
        );
        Ok(())
    }

    /// Gives each value the name that `rename` returns, and drops those for which it returns `None`.
    /// Two values under one name are an error.
    pub fn rename(self, mut rename: impl FnMut(&str) -> Option<String>) -> Result<StateDict> {
        let mut values = BTreeMap::new();
        for (old, value) in self.values {
            if let Some(new) = rename(&old)
                && values.insert(new.clone(), value).is_some()
            {
                return Err(invalid(format!("`{old}` is the second value to be named `{new}`")));
            }
        }
        Ok(StateDict { values })
    }

    /// Adds the values of `other`, with `prefix` before their names.
    pub(crate) fn add_under(&mut self, prefix: &str, other: &StateDict) {
        let values =
            other.values.iter().map(|(name, value)| (format!("{prefix}{name}"), value.clone()));
        self.values.extend(values);
    }

    /// Removes the values whose names start with `prefix`, and returns them without it.
    pub(crate) fn take_under(&mut self, prefix: &str) -> StateDict {
        let taken = self.values.extract_if(.., |name, _| name.starts_with(prefix));
        StateDict {
            values: taken.map(|(name, value)| (name[prefix.len()..].into(), value)).collect(),
        }
    }

    pub(crate) fn checksums(&self) -> Result<BTreeMap<String, u32>> {
        self.values.iter().map(|(name, value)| Ok((name.clone(), value.checksum()?))).collect()
    }

    /// This rank's share of each sharded entry. They are read from the device when they are used,
    /// which must be before the next step.
    pub(crate) fn shares_on_device(tree: &Tree<'_>) -> Result<StateDict> {
        let mut values = BTreeMap::new();
        for (node, entry) in tree.distinct() {
            let Some(Slot::Variable(variable)) = Slot::of(entry) else { continue };
            let Some(ranks) = variable.sharding() else { continue };
            let (dtype, shape) = (variable.dtype(), variable.shape());
            let (own, share) =
                (ranks.share_of(&variable.tensor()), ranks.range(shape.iter().product()));
            own.compute()?;
            let unpadded = share.len() * dtype.size();
            let bytes = Bytes::Elsewhere(Arc::new(move || {
                let mut bytes = own.to_bytes()?;
                bytes.truncate(unpadded);
                Ok(bytes)
            }));
            values
                .insert(tree.outline.path(node), Value { dtype, shape, bytes, share: Some(share) });
        }
        Ok(StateDict { values })
    }

    /// Moves the shares, one at a time, to a file in `folder` that has no name and goes with their last use.
    pub(crate) fn store_shares_in(&mut self, folder: &Path) -> Result<()> {
        let mut shares = self.values.values_mut().filter(|value| value.share.is_some()).peekable();
        if shares.peek().is_none() {
            return Ok(());
        }
        let failed = |error| io_error("write a temporary file in", folder, &error);
        let (file, mut end) =
            (Arc::new(Mutex::new(tempfile::tempfile_in(folder).map_err(failed)?)), 0);
        for value in shares {
            let bytes = value.bytes.get()?;
            lock(&file).write_all(&bytes).map_err(failed)?;
            let (file, folder, start, length) = (file.clone(), folder.to_owned(), end, bytes.len());
            value.bytes = Bytes::Elsewhere(Arc::new(move || {
                let (mut file, mut bytes) = (lock(&file), vec![0; length]);
                let read =
                    file.seek(SeekFrom::Start(start)).and_then(|_| file.read_exact(&mut bytes));
                read.map(|()| bytes)
                    .map_err(|error| io_error("read a temporary file in", &folder, &error))
            }));
            end += length as u64;
        }
        Ok(())
    }
}

/// Where a saved value lives.
#[derive(Clone, Copy)]
pub(crate) enum Slot<'a> {
    Variable(&'a Variable),
    Counter(&'a Counter),
    Flag(&'a Flag),
}

impl<'a> Slot<'a> {
    /// `None` for an entry that is not saved.
    pub(crate) fn of(entry: Entry<'a>) -> Option<Slot<'a>> {
        match entry {
            Entry::Parameter(parameter) => Some(Slot::Variable(parameter)),
            Entry::Buffer(buffer) => {
                buffer.is_persistent().then_some(Slot::Variable(&buffer.variable))
            }
            Entry::Counter(counter) => Some(Slot::Counter(counter)),
            Entry::Flag(flag) => Some(Slot::Flag(flag)),
            Entry::Module(_) => None,
        }
    }

    /// The ranks that it is divided among, if it is.
    pub(crate) fn sharding(self) -> Option<Sharding> {
        if let Slot::Variable(variable) = self { variable.sharding() } else { None }
    }

    pub(crate) fn layout(self) -> (DType, Vec<usize>) {
        match self {
            Slot::Variable(variable) => (variable.dtype(), variable.shape()),
            Slot::Counter(_) => (DType::I64, Vec::new()),
            Slot::Flag(_) => (DType::Bool, Vec::new()),
        }
    }
}

enum Source {
    Device(Readback),
    Host(Vec<u8>),
}

/// State on its way to the host. Later changes to the tree do not reach it.
pub struct PendingState(Vec<(String, Value<Source>)>);

impl PendingState {
    /// Queues a copy of every saved entry, without waiting for the device. Sharded ones are
    /// gathered if it `gathers`, and are otherwise left out.
    pub(crate) fn read(tree: &Tree<'_>, gathers: bool) -> Result<PendingState> {
        let mut values = Vec::new();
        for (node, entry) in tree.distinct() {
            let Some(slot) = Slot::of(entry) else { continue };
            if !gathers && slot.sharding().is_some() {
                continue;
            }
            let (dtype, shape) = slot.layout();
            let bytes = match slot {
                Slot::Variable(variable) => Source::Device(variable.tensor().read()?),
                Slot::Counter(counter) => Source::Host(counter.get().to_le_bytes().to_vec()),
                Slot::Flag(flag) => Source::Host(vec![flag.get().into()]),
            };
            values.push((tree.outline.path(node), Value { dtype, shape, bytes, share: None }));
        }
        Ok(PendingState(values))
    }

    /// Waits for the copies. Another thread may do so while the steps go on.
    pub fn wait(self) -> Result<StateDict> {
        // Taking a value needs a gap between two steps. Once all have arrived, one gap serves all.
        let mut arrived = Vec::new();
        for (name, mut value) in self.0 {
            if let Source::Device(readback) = value.bytes {
                value.bytes = Source::Device(readback.arrived()?);
            }
            arrived.push((name, value));
        }
        let mut values = BTreeMap::new();
        for (name, Value { dtype, shape, bytes, share }) in arrived {
            let bytes = match bytes {
                Source::Device(readback) => readback.into_bytes()?,
                Source::Host(bytes) => bytes,
            };
            values.insert(name, Value { dtype, shape, bytes: bytes.into(), share });
        }
        Ok(StateDict { values })
    }
}
