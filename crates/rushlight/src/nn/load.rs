//! Taking state out of a tree and putting it back.

use std::collections::HashMap;
use std::fmt;
use std::path::Path;

use super::state_dict::{Slot, Value};
use super::{Module, PendingState, StateDict, Tree};
use crate::error::invalid;
use crate::{DType, Result};

/// Something with state to save and load: every [`Module`], optimizer and weight average.
pub trait Stateful {
    /// The entries that hold the state.
    fn state_tree(&self) -> Result<Tree<'_>>;

    /// A copy of every parameter, persistent buffer, counter and flag, each under its first path.
    fn state_dict(&self) -> Result<StateDict> {
        self.read_state()?.wait()
    }

    /// Starts the copies of [`state_dict`](Self::state_dict), and does not wait for the device.
    fn read_state(&self) -> Result<PendingState> {
        PendingState::read(&self.state_tree()?, true)
    }

    /// Like [`state_dict`](Self::state_dict), but of a [sharded](crate::sharded) entry it copies only
    /// this rank's share, and asks nothing of the other ranks. The shares wait in a temporary file in
    /// `folder`. This rank can load the result again, or attach it to a checkpoint.
    fn store_shares(&self, folder: &Path) -> Result<StateDict> {
        let tree = self.state_tree()?;
        let mut state = StateDict::shares_on_device(&tree)?;
        state.store_shares_in(folder)?;
        state.add_under("", &PendingState::read(&tree, false)?.wait()?);
        Ok(state)
    }

    /// Loads `state`, converting between floating-point dtypes. A value may be under an alias.
    ///
    /// If anything does not fit, nothing changes, and the error lists every [`Mismatch`].
    fn load_state_dict(&self, state: &StateDict) -> Result<()> {
        let load = Load::plan(&self.state_tree()?, state);
        load.require_fit("the state")?;
        load.apply().map(drop)
    }

    /// Loads the values of `state` that fit, and returns what did not.
    fn load_state_dict_lenient(&self, state: &StateDict) -> Result<Vec<Mismatch>> {
        Load::plan(&self.state_tree()?, state).apply()
    }
}

impl<M: Module + ?Sized> Stateful for M {
    fn state_tree(&self) -> Result<Tree<'_>> {
        self.tree()
    }
}

/// A way in which a [`StateDict`] does not fit a tree.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mismatch {
    /// The state has no value for this entry.
    Missing(String),
    /// The tree has no saved entry of this name.
    Unexpected(String),
    /// The value has another shape.
    Shape {
        /// The value's name.
        name: String,
        /// The entry's shape.
        expected: Vec<usize>,
        /// The value's shape.
        found: Vec<usize>,
    },
    /// The dtypes differ and are not both floating-point.
    DType {
        /// The value's name.
        name: String,
        /// The entry's dtype.
        expected: DType,
        /// The value's dtype.
        found: DType,
    },
    /// Two paths to one entry have different values. Lenient loading leaves the entry alone.
    Conflict(String, String),
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Mismatch::Missing(name) => write!(f, "`{name}` is missing"),
            Mismatch::Unexpected(name) => write!(f, "`{name}` is unexpected"),
            Mismatch::Shape { name, expected, found } => {
                write!(f, "`{name}` has shape {found:?} where {expected:?} is needed")
            }
            Mismatch::DType { name, expected, found } => {
                write!(f, "`{name}` is {found} where {expected} is needed")
            }
            Mismatch::Conflict(one, other) => {
                write!(f, "`{one}` and `{other}` are tied but have different values")
            }
        }
    }
}

/// A load that has been checked and has changed nothing yet.
pub(crate) struct Load<'a> {
    writes: Vec<(Slot<'a>, &'a Value)>,
    mismatches: Vec<Mismatch>,
}

impl<'a> Load<'a> {
    pub(crate) fn plan(tree: &Tree<'a>, state: &'a StateDict) -> Load<'a> {
        let mut offers: HashMap<usize, Vec<(&String, &Value)>> = HashMap::new();
        let mut unexpected = Vec::new();
        for (name, value) in &state.values {
            match tree.get(name).and_then(Slot::of).and(tree.outline.find(name)) {
                Some(node) => offers.entry(node).or_default().push((name, value)),
                None => unexpected.push(Mismatch::Unexpected(name.clone())),
            }
        }
        let mut load = Load { writes: Vec::new(), mismatches: Vec::new() };
        for (node, entry) in tree.distinct() {
            let Some(slot) = Slot::of(entry) else { continue };
            match offers.get(&node) {
                None => load.mismatches.push(Mismatch::Missing(tree.outline.path(node))),
                Some(offers) => match misfit(slot, offers) {
                    None => load.writes.push((slot, offers[0].1)),
                    Some(mismatch) => load.mismatches.push(mismatch),
                },
            }
        }
        load.mismatches.append(&mut unexpected);
        load
    }

    /// An error that lists every mismatch of what `source` names, if there is any.
    pub(crate) fn require_fit(&self, source: &str) -> Result<()> {
        if self.mismatches.is_empty() {
            return Ok(());
        }
        let lines: Vec<String> = self.mismatches.iter().map(Mismatch::to_string).collect();
        let lines = lines.join("\n  ");
        Err(invalid(format!("{source} does not fit, so nothing was loaded:\n  {lines}")))
    }

    /// A pair of stored and needed dtypes that differ, if there is one.
    pub(crate) fn conversion(&self) -> Option<(DType, DType)> {
        let mut pairs = self.writes.iter().map(|(slot, value)| (value.dtype, slot.layout().0));
        pairs.find(|(stored, needed)| stored != needed)
    }

    pub(crate) fn apply(self) -> Result<Vec<Mismatch>> {
        for (slot, value) in self.writes {
            match slot {
                Slot::Variable(variable) => {
                    let tensor = match variable.sharding() {
                        Some(ranks) if value.share.is_some() => {
                            value.as_share_among(&ranks, &variable.device())?
                        }
                        _ => value.tensor(&variable.device())?,
                    };
                    variable.load(&tensor.to(variable.dtype()))?;
                }
                Slot::Counter(counter) => {
                    let bytes = value.bytes.get()?[..].try_into().expect("checked to be one i64");
                    counter.set(i64::from_le_bytes(bytes));
                }
                Slot::Flag(flag) => flag.set(*value.bytes.get()? != [0]),
            }
        }
        Ok(self.mismatches)
    }
}

/// Why `slot` cannot take the values that its paths offer, of which there is at least one.
fn misfit(slot: Slot<'_>, offers: &[(&String, &Value)]) -> Option<Mismatch> {
    let (name, value) = (offers[0].0.clone(), offers[0].1);
    let (dtype, shape) = slot.layout();
    if let Some((other, _)) = offers[1..].iter().find(|(_, other)| *other != value) {
        Some(Mismatch::Conflict(name, (*other).clone()))
    } else if value.shape != shape {
        Some(Mismatch::Shape { name, expected: shape, found: value.shape.clone() })
    } else if let Some(share) = &value.share
        && slot.sharding().is_none_or(|ranks| ranks.range(shape.iter().product()) != *share)
    {
        Some(Mismatch::Shape { name, expected: shape, found: vec![share.len()] })
    } else if value.dtype != dtype && !(value.dtype.is_float() && dtype.is_float()) {
        Some(Mismatch::DType { name, expected: dtype, found: value.dtype })
    } else {
        None
    }
}
