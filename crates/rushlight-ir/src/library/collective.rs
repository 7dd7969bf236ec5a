//! The ops that all ranks run together, and how a back end reaches the other ranks.

use std::fmt;
use std::sync::Arc;

use super::{Form, LibraryOp, Operand, Role};
use crate::streams::{Marker, Queue};
use crate::{DType, Result};

/// Who gives and who gets, in units of [`Collective::count`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pattern {
    /// The output has each rank's input in turn.
    AllGather,
    /// The input has a unit for each rank, whose output is the sum of those.
    ReduceScatter,
    /// The output is the sum of all inputs.
    AllReduce,
}

/// An op that every rank must run, in the same order as its others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Collective {
    pub pattern: Pattern,
    pub ranks: usize,
    /// The elements of the smaller operand, which fill whole words.
    pub count: usize,
    pub dtype: DType,
}

impl Collective {
    /// The elements of its input and of its output.
    pub fn lengths(&self) -> [usize; 2] {
        match self.pattern {
            Pattern::AllGather => [self.count, self.count * self.ranks],
            Pattern::ReduceScatter => [self.count * self.ranks, self.count],
            Pattern::AllReduce => [self.count; 2],
        }
    }

    /// The same in bytes.
    pub fn sizes(&self) -> [usize; 2] {
        self.lengths().map(|length| length * self.dtype.size())
    }

    /// Whether it sums.
    pub fn reduces(&self) -> bool {
        self.pattern != Pattern::AllGather
    }

    /// The bytes that each rank sends, and receives, if the ranks form a ring.
    pub fn traffic(&self) -> u64 {
        let (unit, ranks) = ((self.count * self.dtype.size()) as u64, self.ranks as u64);
        match self.pattern {
            Pattern::AllReduce => 2 * unit * (ranks - 1) / ranks,
            _ => unit * (ranks - 1),
        }
    }
}

impl LibraryOp for Collective {
    fn operands(&self) -> Vec<Operand> {
        let [input, output] = self.lengths();
        vec![
            Operand::read(Role::Input, &[input], self.dtype, Form::Aligned),
            Operand::read(Role::Output, &[output], self.dtype, Form::Aligned).written(),
        ]
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Collective { ranks, count, dtype, .. } = self;
        match self.pattern {
            Pattern::AllGather => write!(f, "all-gather [{dtype} {ranks} of {count}]"),
            Pattern::ReduceScatter => write!(f, "reduce-scatter [{dtype} {ranks} of {count}]"),
            Pattern::AllReduce => write!(f, "all-reduce [{dtype} {count}]"),
        }
    }
}

/// The other ranks of one run. No call waits longer than their communicator's timeout.
pub trait Peers {
    /// The queue of the collectives, if they go through [`Peers::launch`].
    fn queue(&self) -> Option<&Queue>;

    /// Runs `op` on the host's memory, and returns its output.
    fn exchange(&self, op: Collective, input: Vec<u8>) -> Result<Vec<u8>>;

    /// Queues `op` on the driver's `stream`, which is that of [`Peers::queue`], for the addresses of
    /// its input and its output. It then has `mark` mark that stream.
    fn launch(
        &self,
        op: Collective,
        stream: usize,
        addresses: [u64; 2],
        mark: &dyn Fn() -> Result<Arc<dyn Marker>>,
    ) -> Result<()>;
}
