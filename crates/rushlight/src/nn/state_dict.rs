//! Named values on the host.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::{Counter, Entry, Flag, Tree, invalid};
use crate::{DType, Device, Readback, Result, Sharding, Tensor, Variable};

/// A copy of some state on the host, by name: the contents of a safetensors file. Clones share
/// the values.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StateDict {
    pub(crate) values: BTreeMap<String, Value>,
}

/// A dense little-endian array.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Value<Bytes = Arc<Vec<u8>>> {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: Bytes,
    /// If the bytes are only one rank's share, the elements that they hold.
    pub share: Option<Range<usize>>,
}

impl Value {
    pub(super) fn tensor(&self, device: &Device) -> Tensor {
        let shape = self.share.as_ref().map_or(self.shape.clone(), |share| vec![share.len()]);
        Tensor::from_bytes(self.bytes.to_vec(), shape, self.dtype, device)
    }

    /// The whole that this is a share of. A variable that loads it takes the share back, so nothing is gathered.
    pub(super) fn as_share_among(&self, ranks: &Sharding, device: &Device) -> Tensor {
        let (mut bytes, length) =
            (self.bytes.to_vec(), ranks.share_length(self.shape.iter().product()));
        bytes.resize(length * self.dtype.size(), 0);
        ranks.gather(&Tensor::from_bytes(bytes, [length], self.dtype, device), &self.shape, None)
    }

    /// A CRC-32 of it with its dtype and shape.
    pub fn checksum(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(self.dtype.to_string().as_bytes());
        self.shape.iter().for_each(|&size| hasher.update(&(size as u64).to_le_bytes()));
        hasher.update(&self.bytes);
        hasher.finalize()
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

    /// The value under `name`, as a tensor on `device`. A [share](super::Stateful::read_shares) is flat.
    pub fn get(&self, name: &str, device: &Device) -> Option<Tensor> {
        self.values.get(name).map(|value| value.tensor(device))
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

    pub(crate) fn checksums(&self) -> BTreeMap<String, u32> {
        self.values.iter().map(|(name, value)| (name.clone(), value.checksum())).collect()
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
    /// Queues a copy of every saved entry, without waiting for the device. Sharded ones are gathered,
    /// unless this rank's `shares` are wanted.
    pub(crate) fn read(tree: &Tree<'_>, shares: bool) -> Result<PendingState> {
        let mut values = Vec::new();
        for (node, entry) in tree.distinct() {
            let Some(slot) = Slot::of(entry) else { continue };
            let ((dtype, shape), sharding) = (slot.layout(), slot.sharding().filter(|_| shares));
            let bytes = match (slot, &sharding) {
                (Slot::Variable(it), Some(ranks)) => {
                    Source::Device(ranks.share_of(&it.tensor()).read()?)
                }
                (Slot::Variable(variable), None) => Source::Device(variable.tensor().read()?),
                (Slot::Counter(counter), _) => Source::Host(counter.get().to_le_bytes().to_vec()),
                (Slot::Flag(flag), _) => Source::Host(vec![flag.get().into()]),
            };
            let share = sharding.map(|ranks| ranks.range(shape.iter().product()));
            values.push((tree.outline.path(node), Value { dtype, shape, bytes, share }));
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
            let mut bytes = match bytes {
                Source::Device(readback) => readback.into_bytes()?,
                Source::Host(bytes) => bytes,
            };
            // A share's padding stays behind.
            bytes.truncate(share.as_ref().map_or(usize::MAX, |share| share.len() * dtype.size()));
            values.insert(name, Value { dtype, shape, bytes: bytes.into(), share });
        }
        Ok(StateDict { values })
    }
}
