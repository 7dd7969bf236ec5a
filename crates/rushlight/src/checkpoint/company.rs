//! What ranks that save one checkpoint do together. For a process alone, each of these is trivial.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use crate::error::invalid;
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
    /// that a slow disk is not taken for a frozen rank.
    pub fn each<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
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
                let states = ranks.exchange(&[own], &self.device)?.concat();
                if !states.contains(&BUSY) {
                    break states;
                }
            };
            // The worst decides, so that all ranks go on alike.
            let worst = (0..states.len()).rev().max_by_key(|&rank| states[rank]).unwrap_or(0);
            let outcome = outcome.expect("it has ended");
            if states[worst] == DONE {
                return outcome;
            }
            let own = outcome.as_ref().err().map(Error::to_string).unwrap_or_default();
            let cause = self.text_of(worst, &own, ranks)?;
            match states[worst] {
                _ if worst == ranks.rank() => outcome,
                DAMAGED => Err(invalid(cause)),
                _ => Err(Error::new(ErrorKind::Communication, format!("rank {worst}: {cause}"))),
            }
        })
    }

    /// What `rank` has given as its `own` text.
    fn text_of(&self, rank: usize, own: &str, ranks: &Sharding) -> Result<String> {
        let mut bytes = Vec::from_iter(own.bytes().map(i64::from));
        bytes.resize(ranks.exchange(&[bytes.len() as i64], &self.device)?[rank][0] as usize, 0);
        let bytes = ranks.exchange(&bytes, &self.device)?.swap_remove(rank);
        Ok(String::from_utf8_lossy(&Vec::from_iter(bytes.iter().map(|&it| it as u8))).into_owned())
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
        let sees = self.each(look)?;
        let Some(ranks) = &self.ranks else { return Ok(()) };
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
