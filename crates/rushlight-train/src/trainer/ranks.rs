//! What the ranks of a run do together. With one rank, each of these is trivial.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rushlight::comm::Communicator;
use rushlight::nn::Module;
use rushlight::{Error, ErrorKind, RandomState, Result, Sharding, Tensor};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Habits;
use crate::errors::invalid;
use crate::passes::Share;
use crate::scorer::Scores;
use crate::settings::Sharded;

/// How often a rank tells the others that it is still at work.
pub(super) const HEARTBEAT: Duration = Duration::from_millis(200);
/// Room for the random draws of one step.
const DRAWS_PER_STEP: u64 = 1 << 32;
/// From this many images on, a batch's statistics are close enough to the data's.
const SOUND_BATCH_NORM: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Ranks<'a>(pub Option<&'a Communicator>);

impl<'a> Ranks<'a> {
    /// Present if a run with these `habits` divides its weights among the ranks.
    pub fn sharding(self, habits: &Habits) -> Option<&'a Sharding> {
        let comm = self.0?;
        (habits.sharded(comm.size()) == Sharded::Weights).then(|| comm.sharding())
    }

    pub fn rank(self) -> usize {
        self.0.map_or(0, Communicator::rank)
    }

    pub fn size(self) -> usize {
        self.0.map_or(1, Communicator::size)
    }

    /// Whether this is the rank that has the run's folder.
    pub fn is_first(self) -> bool {
        self.rank() == 0
    }

    /// This rank's part of any rows, in a run with these `habits`.
    pub fn share(self, habits: &Habits) -> Share {
        Share { rank: self.rank(), ranks: self.size(), in_step: self.sharding(habits).is_some() }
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

    /// The same for whether they shard the weights, which they would then load together.
    pub fn agree_to_shard(self, habits: &Habits) -> Result<()> {
        let Some(comm) = self.0 else { return Ok(()) };
        let agreed =
            comm.agree("what is sharded", &format!("shard_weights: {}", habits.shard_weights))?;
        if habits.shard_weights { agreed.wait() } else { Ok(()) }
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

    /// The scores of all ranks' parts of some rows, in the order of those, which have these `owners`.
    pub fn gather(self, own: Scores, owners: Vec<usize>) -> Result<Scores> {
        let Some(comm) = self.0 else { return Ok(own) };
        // Each row's outputs travel as their number and their bits.
        let mut values = Vec::new();
        for outputs in &own.outputs {
            values.push(outputs.len() as i32);
            values.extend(outputs.iter().map(|value| value.to_bits().cast_signed()));
        }
        let about = Tensor::from_vec(
            vec![own.loss.to_bits().cast_signed(), values.len() as i64],
            [2],
            comm.device(),
        );
        let about = comm.all_gather(&about)?.wait()?.to_vec::<i64>()?;
        let about: &[[i64; 2]] = about.as_chunks().0;
        let longest = about.iter().map(|&[_, count]| count as usize).max().unwrap_or(0).max(1);
        values.resize(longest, 0);
        let all = comm
            .all_gather(&Tensor::from_vec(values, [longest], comm.device()))?
            .wait()?
            .to_vec::<i32>()?;
        let mut shares = Vec::from_iter(
            all.chunks(longest).zip(about).map(|(own, it)| own[..it[1] as usize].iter()),
        );
        let outputs = owners.into_iter().map_while(|rank| {
            let count = *shares[rank].next()? as usize;
            Some(
                shares[rank]
                    .by_ref()
                    .take(count)
                    .map(|bits| f32::from_bits(bits.cast_unsigned()))
                    .collect(),
            )
        });
        let loss = about.iter().map(|&[loss, _]| f64::from_bits(loss.cast_unsigned())).sum();
        Ok(Scores { loss, outputs: outputs.collect() })
    }

    /// Each rank's `own` value, in the order of the ranks.
    pub fn exchange<T: Serialize + DeserializeOwned>(self, own: T) -> Result<Vec<T>> {
        let Some(comm) = self.0 else { return Ok(vec![own]) };
        let own = json!(own).to_string();
        let of_rank = |rank| {
            serde_json::from_str(&comm.broadcast_text(&own, rank)?).map_err(|error| {
                Error::new(ErrorKind::Communication, format!("from rank {rank}: {error}"))
            })
        };
        (0..self.size()).map(of_rank).collect()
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
