//! Ranks as threads of one process, which pass each other the host's memory.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use super::on_host;
use crate::comm::{Buffers, Operation, Pattern, ReduceOp, Transport, failure};
use crate::error::invalid;
use crate::sync::lock;
use crate::{DType, Device, Error, Result};

/// A transport for each of `size` ranks in this process, in the order of rank. Their devices may be
/// of any kinds. Reductions combine the ranks in order, so they give the same bits on every run.
pub fn threads(size: usize) -> Vec<Box<dyn Transport>> {
    let board = Board {
        letters: vec![vec![VecDeque::new(); size]; size],
        awaited: vec![Vec::new(); size],
        has_left: vec![false; size],
        failure: None,
    };
    let group = Arc::new((Mutex::new(board), Condvar::new()));
    (0..size).map(|rank| Box::new(Threads { rank, size, group: group.clone() }) as _).collect()
}

/// An operation's description, and its sender's input.
type Letter = Arc<(String, Vec<u8>)>;

struct Board {
    /// By receiver, then by sender.
    letters: Vec<Vec<VecDeque<Letter>>>,
    awaited: Vec<Vec<usize>>,
    has_left: Vec<bool>,
    failure: Option<Error>,
}

struct Threads {
    rank: usize,
    size: usize,
    group: Arc<(Mutex<Board>, Condvar)>,
}

impl Threads {
    fn change(&self, change: impl FnOnce(&mut Board)) {
        change(&mut lock(&self.group.0));
        self.group.1.notify_all();
    }

    /// Gives each of `peers` a letter, and takes one from each.
    fn swap(&self, letter: &Letter, peers: &[usize]) -> Result<Vec<Letter>> {
        let rank = self.rank;
        self.change(|board| {
            peers.iter().for_each(|&peer| board.letters[peer][rank].push_back(letter.clone()));
        });
        let mut board = lock(&self.group.0);
        loop {
            let missing = peers.iter().copied().filter(|&it| board.letters[rank][it].is_empty());
            board.awaited[rank] = missing.collect();
            if board.awaited[rank].is_empty() {
                let letters = peers.iter().filter_map(|&it| board.letters[rank][it].pop_front());
                return Ok(letters.collect());
            }
            if let Some(error) = &board.failure {
                return Err(error.clone());
            }
            if let Some(gone) = board.awaited[rank].iter().find(|&&peer| board.has_left[peer]) {
                return Err(failure(format!("rank {gone} has left")));
            }
            board = self.group.1.wait(board).unwrap_or_else(PoisonError::into_inner);
        }
    }
}

impl Transport for Threads {
    fn name(&self) -> &str {
        "threads"
    }

    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn connect(&self, _: &Device) -> Result<()> {
        Ok(())
    }

    fn run(&self, operation: Operation, buffers: Buffers<'_>) -> Result<()> {
        let ((input, output), rank) = (on_host(buffers)?, self.rank);
        let peers = match operation.peer() {
            Some(peer) => vec![peer],
            None => (0..self.size).collect(),
        };
        let own = Arc::new((operation.describe(rank), input.to_vec()));
        let letters = self.swap(&own, &peers)?;
        if let Some((peer, other)) = peers.iter().zip(&letters).find(|(_, it)| it.0 != own.0) {
            let (own, other) = (&own.0, &other.0);
            return Err(invalid(format!(
                "rank {rank} has `{own}` where rank {peer} has `{other}`"
            )));
        }
        let (inputs, bytes) = (letters.iter().map(|letter| &letter.1[..]), operation.bytes());
        match operation.pattern {
            Pattern::Send(_) => {}
            Pattern::Receive(_) => output.copy_from_slice(&letters[0].1),
            Pattern::Broadcast(root) => output.copy_from_slice(&letters[root].1),
            Pattern::AllGather => output.copy_from_slice(&inputs.collect::<Vec<_>>().concat()),
            Pattern::AllReduce(by) => reduce(by, operation.dtype, inputs, output),
            Pattern::ReduceScatter(by) => {
                let rows = inputs.map(|input| &input[rank * bytes..][..bytes]);
                reduce(by, operation.dtype, rows, output);
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        lock(&self.group.0).failure.clone().map_or(Ok(()), Err)
    }

    fn awaited(&self) -> Vec<usize> {
        lock(&self.group.0).awaited[self.rank].clone()
    }

    fn close(&self) -> Result<()> {
        self.change(|board| board.has_left[self.rank] = true);
        Ok(())
    }

    fn abort(&self, cause: &Error) {
        let told = failure(format!("rank {} gave up ({cause})", self.rank));
        self.change(|board| {
            board.failure.get_or_insert(told);
            board.letters[self.rank].iter_mut().for_each(VecDeque::clear);
        });
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.change(|board| board.has_left[self.rank] = true);
    }
}

fn reduce<'a>(
    by: ReduceOp,
    dtype: DType,
    mut inputs: impl Iterator<Item = &'a [u8]>,
    output: &mut [u8],
) {
    macro_rules! fold {
        ($type:ty, $add:expr) => {
            for input in inputs {
                for (total, term) in output.as_chunks_mut().0.iter_mut().zip(input.as_chunks().0) {
                    let (a, b) = (<$type>::from_le_bytes(*total), <$type>::from_le_bytes(*term));
                    let combined = match by {
                        ReduceOp::Sum => $add(a, b),
                        ReduceOp::Min => a.min(b),
                        ReduceOp::Max => a.max(b),
                    };
                    *total = combined.to_le_bytes();
                }
            }
        };
    }
    output.copy_from_slice(inputs.next().expect("a group has a rank"));
    match dtype {
        DType::F32 => fold!(f32, std::ops::Add::add),
        DType::I64 => fold!(i64, i64::wrapping_add),
        DType::I32 => fold!(i32, i32::wrapping_add),
        DType::U32 => fold!(u32, u32::wrapping_add),
        DType::U8 => fold!(u8, u8::wrapping_add),
        DType::BF16 | DType::F16 | DType::Bool => unreachable!("no host reduces {dtype}"),
    }
}
