//! Finding out whether ranks mean the same, before a mismatch can hang them or mix up their data.

use super::link::Link;
use super::{Operation, Pattern};
use crate::Result;
use crate::error::invalid;

/// The most of a description that is sent to explain a difference.
const MOST_BYTES: usize = 1 << 20;
const MOST_DIFFERENCES: usize = 8;

impl Link<'_> {
    /// Compares `operation` with that of the others who take part, unless checks are off.
    pub fn check(&self, operation: Operation) -> Result<()> {
        let description = operation.describe(self.shared.transport.rank());
        if self.shared.is_checked { self.agree(&description, operation.peer()) } else { Ok(()) }
    }

    /// Fails on each rank that takes part, with the lines that differ, unless all give one text.
    pub fn agree(&self, description: &str, peer: Option<usize>) -> Result<()> {
        let mut text = description.as_bytes().to_vec();
        let summary = [text.len().min(MOST_BYTES) as u32, crc32fast::hash(&text)];
        let summaries = self.gather(summary.map(u32::to_le_bytes).as_flattened(), peer)?;
        let Some(other) = summaries.iter().position(|(_, it)| *it != summaries[0].1) else {
            return Ok(());
        };
        let length = |at: usize| u32::from_le_bytes(summaries[at].1.as_chunks().0[0]) as usize;
        text.resize(length(0).max(length(other)).min(MOST_BYTES), b'\n');
        let texts = self.gather(&text, peer)?;
        let [(first, ours), (second, theirs)] =
            [0, other].map(|at| (texts[at].0, String::from_utf8_lossy(&texts[at].1)));
        let (mut ours, mut theirs) = (ours.trim_end().lines(), theirs.trim_end().lines());
        let pairs = std::iter::from_fn(|| Some((ours.next(), theirs.next())));
        let pairs = pairs.take_while(|pair| *pair != (None, None)).filter(|(a, b)| a != b);
        let quoted = |line: Option<&str>| line.map_or("nothing".into(), |line| format!("`{line}`"));
        let differences = pairs.take(MOST_DIFFERENCES).map(|(a, b)| {
            format!("\n  rank {first} has {} where rank {second} has {}", quoted(a), quoted(b))
        });
        let differences: String = differences.collect();
        Err(invalid(format!("ranks {first} and {second} disagree:{differences}")))
    }

    /// The equally many bytes of all ranks, or of this one and `peer`, in the order of rank.
    fn gather(&self, own: &[u8], peer: Option<usize>) -> Result<Vec<(usize, Vec<u8>)>> {
        let (rank, size) = (self.shared.transport.rank(), self.shared.transport.size());
        let run = |pattern, input, room| {
            self.on_bytes(Operation::of_bytes(pattern, own.len()), input, room)
        };
        let Some(peer) = peer else {
            let all = run(Pattern::AllGather, own, own.len() * size)?;
            return Ok(all.chunks(own.len()).map(<[u8]>::to_vec).enumerate().collect());
        };
        let send = || run(Pattern::Send(peer), own, 0).map(|_| (rank, own.to_vec()));
        let receive = || run(Pattern::Receive(peer), &[], own.len()).map(|bytes| (peer, bytes));
        Ok(if rank < peer { vec![send()?, receive()?] } else { vec![receive()?, send()?] })
    }
}
