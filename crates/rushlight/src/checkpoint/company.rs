//! What ranks that save one checkpoint do together. For a process alone, each of these is trivial.

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use super::manifest::Opened;
use super::shares;
use crate::{Device, Error, ErrorKind, Result, Sharding};

/// The longest pause between two meetings, or two looks at a folder.
const PAUSE: Duration = Duration::from_millis(100);
/// The time that a network's file system gets to show a new folder.
const TO_APPEAR: Duration = Duration::from_secs(5);

const DONE: i64 = 0;
const BUSY: i64 = 1;
const DAMAGED: i64 = 2;
const FAILED: i64 = 3;

#[derive(Clone, Debug)]
pub(super) struct Company {
    pub ranks: Option<Sharding>,
    pub device: Device,
}

/// When rank 0's writer stops waiting for the other ranks' shares, once that is set.
pub(super) type Deadline = Arc<OnceLock<Instant>>;

impl Company {
    pub fn is_first(&self) -> bool {
        self.ranks.as_ref().is_none_or(|ranks| ranks.rank() == 0)
    }

    /// Rank 0's `value`.
    pub fn of_first(&self, value: Option<usize>) -> Result<Option<usize>> {
        let Some(ranks) = &self.ranks else { return Ok(value) };
        let all = ranks.exchange(&[value.map_or(-1, |it| it as i64)], &self.device)?;
        Ok(usize::try_from(all[0][0]).ok())
    }

    /// Has each rank do `work`, which fails on all if it does on any. Meanwhile they keep meeting, so
    /// that a slow disk is not taken for a frozen rank. `give_up` is told if the work is in vain.
    pub fn each<T: Send>(
        &self,
        work: impl FnOnce() -> Result<T> + Send,
        give_up: impl Fn(),
    ) -> Result<T> {
        let Some(ranks) = &self.ranks else { return work() };
        thread::scope(|scope| {
            let (sender, receiver) = std::sync::mpsc::channel();
            scope.spawn(move || sender.send(work()));
            let mut outcome: Option<Result<T>> = None;
            let states = loop {
                if outcome.is_none() {
                    outcome = match receiver.recv_timeout(PAUSE) {
                        Err(std::sync::mpsc::RecvTimeoutError::Timeout) => None,
                        ended => Some(ended.expect("the work does not panic")),
                    };
                }
                let own = match &outcome {
                    None => BUSY,
                    Some(Ok(_)) => DONE,
                    Some(Err(error)) if error.kind() == ErrorKind::Invalid => DAMAGED,
                    Some(Err(_)) => FAILED,
                };
                let states =
                    ranks.exchange(&[own], &self.device).inspect_err(|_| give_up())?.concat();
                if states.iter().any(|&state| state > BUSY) {
                    give_up();
                }
                if !states.contains(&BUSY) {
                    break states;
                }
            };
            // The worst decides, so that all ranks go on alike.
            let worst = (0..states.len()).rev().max_by_key(|&rank| states[rank]).unwrap_or(0);
            let kind = match states[worst] {
                state if state == states[ranks.rank()] => return outcome.expect("it has ended"),
                DAMAGED => ErrorKind::Invalid,
                _ => ErrorKind::Communication,
            };
            Err(Error::new(kind, format!("rank {worst} could not use its share of the checkpoint")))
        })
    }

    /// Fails on all ranks unless each sees the `folder` that rank 0 has made.
    pub fn check_sees(&self, folder: &Path) -> Result<()> {
        let look = || {
            let began = Instant::now();
            while !folder.is_dir() && began.elapsed() < TO_APPEAR {
                thread::sleep(PAUSE);
            }
            Ok(folder.is_dir())
        };
        let (sees, Some(ranks)) = (self.each(look, || {})?, &self.ranks) else { return Ok(()) };
        let all = ranks.exchange(&[sees.into()], &self.device)?.concat();
        let Some(rank) = all.iter().position(|&sees| sees == 0) else { return Ok(()) };
        let message = format!(
            "rank {rank} does not see the files of rank 0 in {}; each rank writes its share of a \
             checkpoint there, so choose a folder that all have in common",
            folder.parent().unwrap_or(folder).display()
        );
        Err(Error::new(ErrorKind::Io, message))
    }
}

/// Waits until `folder` has the share of each rank, and returns their checksums.
pub(super) fn await_shares(
    folder: &Path,
    ranks: &Sharding,
    deadline: &Deadline,
) -> Result<Vec<u32>> {
    let of_rank = |rank| {
        let (file, began) = (shares::file_of(folder, rank), Instant::now());
        while !file.exists() {
            ranks.carrier().map_or(Ok(()), |carrier| carrier.failure())?;
            if deadline.get().is_some_and(|&deadline| Instant::now() > deadline) {
                let message = format!("rank {rank} did not write {}", file.display());
                return Err(Error::new(ErrorKind::Communication, message));
            }
            thread::sleep((began.elapsed() / 4).clamp(PAUSE / 100, PAUSE));
        }
        Ok(Opened::open(&file)?.checksum)
    };
    (0..ranks.ranks()).map(of_rank).collect()
}
