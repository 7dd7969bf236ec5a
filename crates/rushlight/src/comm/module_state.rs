//! Moving all that a checkpoint would hold of a module or an optimizer.

use std::collections::{BTreeMap, HashSet};

use super::{Communicator, failure};
use crate::nn::{Buffer, Counter, Entry, Flag, Slot, Stateful, Tree};
use crate::{DType, Device, Result, Tensor};

const DTYPES: [DType; 8] = {
    use DType::*;
    [F32, BF16, F16, I64, I32, U32, U8, Bool]
};

/// The saved entries, by path.
pub(super) fn slots_of(part: &dyn Stateful) -> Result<Vec<(String, Slot<'_>)>> {
    let entries = part.state_tree()?.entries().into_iter();
    Ok(entries.filter_map(|(path, entry)| Some((path, Slot::of(entry)?))).collect())
}

pub(super) fn describe(slots: &[(String, Slot<'_>)]) -> String {
    let line = |(path, slot): &(String, Slot<'_>)| {
        let (dtype, shape) = slot.layout();
        format!(
            "{path}: {dtype} {shape:?}{}\n",
            if slot.sharding().is_some() { ", sharded" } else { "" }
        )
    };
    slots.iter().map(line).collect()
}

/// A number of the host's becomes a tensor on `device`.
pub(super) fn value_of(slot: Slot<'_>, device: &Device) -> Tensor {
    match slot {
        Slot::Variable(variable) => variable.tensor(),
        Slot::Counter(counter) => Tensor::from_vec(vec![counter.get()], [], device),
        Slot::Flag(flag) => Tensor::from_vec(vec![flag.get()], [], device),
    }
}

/// Goes through the host, which compiles nothing and serves a slot on any device.
fn load(slot: Slot<'_>, value: &Tensor) -> Result<()> {
    match slot {
        Slot::Variable(variable) => return variable.load(&on_host(value, &variable.device())?),
        Slot::Counter(counter) => counter.set(value.item()?),
        Slot::Flag(flag) => flag.set(value.item()?),
    }
    Ok(())
}

fn on_host(value: &Tensor, device: &Device) -> Result<Tensor> {
    Ok(Tensor::from_bytes(value.shared_bytes()?.to_vec(), value.shape(), value.dtype(), device))
}

/// Writes all variables in one step on `device`.
pub(super) fn load_together(
    slots: &[(String, Slot<'_>)],
    values: &[Tensor],
    device: &Device,
) -> Result<()> {
    let pairs = || slots.iter().map(|&(_, slot)| slot).zip(values);
    device.step(|| {
        for (slot, value) in pairs() {
            if let Slot::Variable(variable) = slot {
                variable.assign(value);
            }
        }
    })?;
    let mut others = pairs().filter(|(slot, _)| !matches!(slot, Slot::Variable(_)));
    others.try_for_each(|(slot, value)| load(slot, value))
}

/// The state of all ranks' shards in rank 0's host memory, from [`Communicator::gather_state`].
/// It is saved and loaded like the part itself would be without sharding.
#[derive(Debug)]
pub struct Gathered {
    leaves: BTreeMap<String, Leaf>,
}

#[derive(Debug)]
enum Leaf {
    Buffer(Buffer),
    Counter(Counter),
    Flag(Flag),
}

impl Leaf {
    fn entry(&self) -> Entry<'_> {
        match self {
            Leaf::Buffer(buffer) => Entry::Buffer(buffer),
            Leaf::Counter(counter) => Entry::Counter(counter),
            Leaf::Flag(flag) => Entry::Flag(flag),
        }
    }
}

impl Stateful for Gathered {
    fn state_tree(&self) -> Result<Tree<'_>> {
        Tree::flat::<Self>(self.leaves.iter().map(|(path, leaf)| (path.clone(), leaf.entry())))
    }
}

/// A path, whether the host holds the value, a position in [`DTYPES`], and a shape.
type Listing = (String, bool, usize, Vec<usize>);

fn listing((path, slot): &(String, Slot<'_>)) -> Listing {
    let (dtype, shape) = slot.layout();
    let dtype = DTYPES.iter().position(|&it| it == dtype).expect("every type is listed");
    (path.clone(), !matches!(slot, Slot::Variable(_)), dtype, shape)
}

/// All ranks call these together, and each waits for its end.
impl Communicator {
    /// Gives `part` the state that it has on the rank `root`, one tensor at a time, but for what
    /// is sharded. Ranks whose parts differ in a name, shape or type are refused.
    #[track_caller]
    pub fn broadcast_state(&self, part: &dyn Stateful, root: usize) -> Result<()> {
        let slots = slots_of(part)?;
        self.agree("the state's layout", &describe(&slots))?.wait()?;
        let has_shares = slots.iter().any(|(_, slot)| slot.sharding().is_some());
        for (_, slot) in slots.into_iter().filter(|(_, slot)| slot.sharding().is_none()) {
            if has_shares {
                // A first value may still need a gather, in which all ranks must take part.
                value_of(slot, self.device()).compute()?;
            }
            let value = self.broadcast(&value_of(slot, self.device()), root)?.wait()?;
            if self.rank() != root {
                load(slot, &value)?;
            }
        }
        Ok(())
    }

    /// The text of the rank `root`.
    #[track_caller]
    pub fn broadcast_text(&self, text: &str, root: usize) -> Result<String> {
        let length = Tensor::from_vec(vec![text.len() as i64], [], self.device());
        let length = self.broadcast(&length, root)?.wait()?.item::<i64>()? as usize;
        if length == 0 {
            return Ok(String::new());
        }
        let mut bytes = text.as_bytes().to_vec();
        bytes.resize(length, 0);
        let text = self.broadcast(&Tensor::from_vec(bytes, [length], self.device()), root)?;
        Ok(String::from_utf8_lossy(&text.wait()?.to_bytes()?).into_owned())
    }

    /// On rank 0, the union of the ranks' states, as of a sharded optimizer. Of a whole entry that
    /// several ranks have, the lowest rank's value counts.
    pub fn gather_state(&self, part: &dyn Stateful) -> Result<Option<Gathered>> {
        let (slots, device) = (slots_of(part)?, self.device());
        let own = serde_json::json!(Vec::from_iter(slots.iter().map(listing))).to_string();
        let host = if self.rank() == 0 { Some(Device::cpu()?) } else { None };
        let mut gathered = Gathered { leaves: BTreeMap::new() };
        let mut seen = HashSet::new();
        for rank in 0..self.size() {
            let share: Vec<Listing> = serde_json::from_str(&self.broadcast_text(&own, rank)?)
                .map_err(|error| failure(format!("rank {rank} sent no list of state: {error}")))?;
            for (at, (path, is_on_host, dtype, shape)) in share.iter().enumerate() {
                if !seen.insert(path.clone()) {
                    continue;
                }
                let dtype = DTYPES[*dtype];
                let own = slots.get(at).filter(|(own, _)| own == path).map(|&(_, slot)| slot);
                let value = match own {
                    Some(slot) if slot.sharding().is_some() => {
                        device.step(|| value_of(slot, device))?
                    }
                    // A rank that sat out a whole share would take the others for stuck.
                    Some(slot) => self.broadcast(&value_of(slot, device), rank)?.wait()?,
                    None => self.broadcast(&Tensor::zeros(shape, dtype, device), rank)?.wait()?,
                };
                let Some(host) = &host else { continue };
                let leaf = match (is_on_host, dtype) {
                    (false, _) => Leaf::Buffer(Buffer::new(&on_host(&value, host)?)?),
                    (true, DType::Bool) => Leaf::Flag(Flag::new(value.item()?)),
                    (true, _) => Leaf::Counter(Counter::new(value.item()?)),
                };
                gathered.leaves.insert(path.clone(), leaf);
            }
        }
        Ok(host.map(|_| gathered))
    }

    /// Gives each rank's `part` its share of what [`Communicator::gather_state`] returned for it,
    /// into which rank 0 may have loaded a checkpoint since.
    ///
    /// # Panics
    /// If rank 0 gives no state.
    #[track_caller]
    pub fn scatter_state(&self, gathered: Option<&Gathered>, part: &dyn Stateful) -> Result<()> {
        let (own, device) = (BTreeMap::from_iter(slots_of(part)?), self.device());
        let held = match self.rank() {
            0 => slots_of(gathered.expect("rank 0 has the gathered state"))?,
            _ => Vec::new(),
        };
        let listed = serde_json::json!(Vec::from_iter(held.iter().map(listing))).to_string();
        let listed: Vec<Listing> = serde_json::from_str(&self.broadcast_text(&listed, 0)?)
            .map_err(|error| failure(format!("rank 0 sent no list of state: {error}")))?;
        for (at, (path, _, dtype, shape)) in listed.iter().enumerate() {
            let value = match held.get(at) {
                Some(&(_, slot)) => on_host(&value_of(slot, device), device)?,
                None => Tensor::zeros(shape, DTYPES[*dtype], device),
            };
            let value = self.broadcast(&value, 0)?.wait()?;
            if let Some(&slot) = own.get(path) {
                load(slot, &value)?;
            }
        }
        Ok(())
    }
}
