//! A device's position in its sequence of random tensors.

use rushlight_ir::{Literal, random};

use crate::sync::lock;
use crate::{Device, Tensor};

/// All that decides a device's next random numbers, which are the same on every back end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RandomState {
    seed: u64,
    stream: u64,
    counter: u64,
}

impl RandomState {
    /// The state after `counter` draws from one of a seed's independent streams.
    pub fn new(seed: u64, stream: u64, counter: u64) -> RandomState {
        RandomState { seed, stream, counter }
    }

    /// The seed.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// Which of the seed's streams is drawn from.
    pub fn stream(&self) -> u64 {
        self.stream
    }

    /// How many draws have been made.
    pub fn counter(&self) -> u64 {
        self.counter
    }
}

impl Device {
    /// Starts the random numbers afresh from `seed`. A new device has the seed 0.
    pub fn seed(&self, seed: u64) {
        self.set_random_state(RandomState::new(seed, 0, 0));
    }

    /// The state to save in order to repeat the coming random numbers.
    pub fn random_state(&self) -> RandomState {
        *lock(&self.0.random)
    }

    /// Continues from a saved state.
    pub fn set_random_state(&self, state: RandomState) {
        *lock(&self.0.random) = state;
    }

    /// The key of the next draw, as a scalar slot.
    #[track_caller]
    pub(crate) fn next_random_key(&self) -> Tensor {
        let mut state = lock(&self.0.random);
        let key = random::key(state.seed, state.stream, state.counter);
        state.counter = state.counter.wrapping_add(1);
        Tensor::slot(Literal::Int(key as i64), self)
    }
}
