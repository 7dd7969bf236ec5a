//! Named values on the host.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::{Counter, Entry, Flag, Tree, invalid};
use crate::{DType, Device, Readback, Result, Tensor, Variable};

/// A copy of some state on the host, by name: the contents of a safetensors file. Clones share
/// the values.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StateDict {
    pub(super) values: BTreeMap<String, Value>,
}

/// A dense little-endian array.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Value<Bytes = Arc<Vec<u8>>> {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: Bytes,
}

impl Value {
    pub(super) fn tensor(&self, device: &Device) -> Tensor {
        Tensor::from_bytes(self.bytes.to_vec(), &self.shape, self.dtype, device)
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

    /// The value under `name`, as a tensor on `device`.
    pub fn get(&self, name: &str, device: &Device) -> Option<Tensor> {
        self.values.get(name).map(|value| value.tensor(device))
    }

    /// Reads `tensor` and keeps its value under `name`, in place of any that is there.
    pub fn insert(&mut self, name: &str, tensor: &Tensor) -> Result<()> {
        let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
        self.values
            .insert(name.to_owned(), Value { dtype, shape, bytes: tensor.to_bytes()?.into() });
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

    /// A CRC-32 of each value with its dtype and shape.
    pub(crate) fn checksums(&self) -> BTreeMap<String, u32> {
        let checksum = |value: &Value| {
            let mut hasher = crc32fast::Hasher::new();
            hasher.update(value.dtype.to_string().as_bytes());
            value.shape.iter().for_each(|&size| hasher.update(&(size as u64).to_le_bytes()));
            hasher.update(&value.bytes);
            hasher.finalize()
        };
        self.values.iter().map(|(name, value)| (name.clone(), checksum(value))).collect()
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
    /// Queues a copy of every saved entry, without waiting for the device.
    pub(crate) fn read(tree: &Tree<'_>) -> Result<PendingState> {
        let mut values = Vec::new();
        for (node, entry) in tree.distinct() {
            let Some(slot) = Slot::of(entry) else { continue };
            let bytes = match slot {
                Slot::Variable(variable) => Source::Device(variable.tensor().read()?),
                Slot::Counter(counter) => Source::Host(counter.get().to_le_bytes().to_vec()),
                Slot::Flag(flag) => Source::Host(vec![flag.get().into()]),
            };
            let (dtype, shape) = slot.layout();
            values.push((tree.outline.path(node), Value { dtype, shape, bytes }));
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
        for (name, Value { dtype, shape, bytes }) in arrived {
            let bytes = match bytes {
                Source::Device(readback) => readback.into_bytes()?,
                Source::Host(bytes) => bytes,
            };
            values.insert(name, Value { dtype, shape, bytes: bytes.into() });
        }
        Ok(StateDict { values })
    }
}
