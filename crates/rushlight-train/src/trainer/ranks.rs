//! What the ranks of a run do together. With one rank, each of these is trivial.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rushlight::comm::Communicator;
use rushlight::nn::Module;
use rushlight::{Error, ErrorKind, RandomState, Result, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::errors::invalid;
use crate::evaluate::Totals;

/// How often rank 0 tells the others that it is still at work.
const HEARTBEAT: Duration = Duration::from_millis(200);
/// Room for the random draws of one step.
const DRAWS_PER_STEP: u64 = 1 << 32;
/// From this many images on, a batch's statistics are close enough to the data's.
const SOUND_BATCH_NORM: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Ranks<'a>(pub Option<&'a Communicator>);

impl Ranks<'_> {
    fn rank(self) -> usize {
        self.0.map_or(0, Communicator::rank)
    }

    pub fn size(self) -> usize {
        self.0.map_or(1, Communicator::size)
    }

    /// Whether this is the rank that has the run's folder.
    pub fn is_first(self) -> bool {
        self.rank() == 0
    }

    /// This rank's part of `rows`, which may be empty.
    pub fn share(self, rows: impl Iterator<Item = usize>) -> Vec<usize> {
        rows.skip(self.rank()).step_by(self.size()).collect()
    }

    /// The rows that each rank needs room for, in a batch of `rows` over all ranks.
    pub fn capacity(self, rows: usize) -> usize {
        rows.div_ceil(self.size())
    }

    /// Refuses ranks that describe their run differently.
    pub fn agree(self, describe: impl FnOnce() -> Value) -> Result<()> {
        let Some(comm) = self.0 else { return Ok(()) };
        comm.agree("the model, data and settings", &format!("{:#}", describe()))?.wait()
    }

    /// The same for whether they resume. Only a rank that does waits, so that a new run loads while
    /// its ranks connect.
    pub fn agree_to_resume(self, resume: bool) -> Result<()> {
        let Some(comm) = self.0 else { return Ok(()) };
        let agreed = comm.agree("whether to resume", &format!("resume: {resume}"))?;
        if resume { agreed.wait() } else { Ok(()) }
    }

    /// Gives each rank dropout masks of its own that follow from the step's number, so that a
    /// checkpoint needs only rank 0's random state.
    pub fn seed_step(self, seed: u64, step: usize) {
        if let Some(comm) = self.0 {
            let (stream, counter) = (1 + comm.rank() as u64, step as u64 * DRAWS_PER_STEP);
            comm.device().set_random_state(RandomState::new(seed, stream, counter));
        }
    }

    /// Gives every rank rank 0's running statistics, which are the ones that are saved.
    pub fn share_buffers(self, model: &impl Module) -> Result<()> {
        let Some(comm) = self.0 else { return Ok(()) };
        let buffers = model.tree()?.buffers().into_iter().map(|(_, buffer)| buffer);
        comm.broadcast_state(&Vec::from_iter(buffers), 0)
    }

    /// The sum of all ranks' totals, in f64.
    pub fn add_up(self, own: Totals) -> Result<Totals> {
        let Some(comm) = self.0 else { return Ok(own) };
        let own = vec![own.loss.to_bits().cast_signed(), own.correct as i64, own.scored as i64];
        let all = comm.all_gather(&Tensor::from_vec(own, [3], comm.device()))?.wait()?;
        let unpack = |&[loss, correct, scored]: &[i64; 3]| Totals {
            loss: f64::from_bits(loss.cast_unsigned()),
            correct: correct as usize,
            scored: scored as usize,
        };
        let all = all.to_vec::<i64>()?;
        Ok(all.as_chunks().0.iter().map(unpack).fold(Totals::default(), Totals::plus))
    }

    /// Batch norm sees only this rank's part of a batch, which must be large enough to learn from.
    pub fn check_batch_norm(self, model: &impl Module, batch: usize) -> Result<()> {
        let (size, share) = (self.size(), batch / self.size());
        if model.tree()?.counters().is_empty() {
            return Ok(());
        }
        if share < 2 {
            return Err(invalid(format_args!(
                "the model has batch norm, which needs two images at once on each device; raise --batch to {} or more",
                2 * size
            )));
        }
        if share < SOUND_BATCH_NORM && size > 1 && self.is_first() {
            log::warn!(
                "batch norm sees only each rank's {share} images, and learns less well from so few; raise --batch to {}",
                SOUND_BATCH_NORM * size
            );
        }
        Ok(())
    }

    /// Has rank 0 do `work`, and gives all ranks its outcome. A slow disk is not taken for a frozen
    /// rank, since rank 0 keeps answering meanwhile.
    pub fn on_first<T: Serialize + DeserializeOwned>(
        self,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let Some(comm) = self.0 else { return work() };
        if !self.is_first() {
            return await_outcome(comm);
        }
        let (working, ended) = mpsc::channel::<()>();
        let outcome = thread::scope(|scope| {
            scope.spawn(move || {
                while ended.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout)
                    && comm.broadcast_text("", 0).is_ok()
                {}
            });
            let _working = working;
            work()
        });
        let message = json!(outcome.as_ref().map_err(Error::to_string)).to_string();
        let told = comm.broadcast_text(&message, 0);
        outcome.and_then(|value| told.map(|_| value))
    }
}

fn await_outcome<T: DeserializeOwned>(comm: &Communicator) -> Result<T> {
    let mut message = String::new();
    while message.is_empty() {
        message = comm.broadcast_text("", 0)?;
    }
    let outcome = serde_json::from_str(&message).unwrap_or_else(|error| Err(error.to_string()));
    outcome.map_err(|cause| Error::new(ErrorKind::Communication, format!("on rank 0: {cause}")))
}
