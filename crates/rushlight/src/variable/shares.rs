//! Variables of which each rank holds a share.

use std::ops::Range;

use super::{State, Variable};
use crate::scope::Scope;
use crate::{Result, Sharding, Tensor};

/// The ranks that a variable was made among. It is sharded while it is a matrix or more.
#[derive(Clone)]
pub(crate) struct Placement {
    pub sharding: Sharding,
    /// The same on all ranks.
    pub number: u64,
}

/// What a sharded variable's buffer holds a flat share of.
#[derive(Clone)]
pub(super) struct Whole {
    pub placement: Placement,
    pub shape: Vec<usize>,
}

impl Placement {
    pub fn new(sharding: &Sharding) -> Placement {
        Placement { sharding: sharding.clone(), number: sharding.number_variable() }
    }
}

impl State {
    pub(super) fn placed(
        value: &Tensor,
        prefers_host: bool,
        placement: Option<Placement>,
    ) -> Result<State> {
        let whole = match placement.clone() {
            Some(placement) if value.rank() >= 2 && value.numel() > 0 => {
                Some(Whole { placement, shape: value.shape().to_vec() })
            }
            _ => None,
        };
        let own = own_part(whole.as_ref(), value);
        let mut state = State::new(&mut value.device().engine(), &own, prefers_host)?;
        (state.placement, state.whole) = (placement, whole);
        Ok(state)
    }
}

#[track_caller]
fn own_part(whole: Option<&Whole>, value: &Tensor) -> Tensor {
    match whole {
        Some(whole) => whole.placement.sharding.share_of(value),
        None => value.clone(),
    }
}

impl Variable {
    pub(crate) fn placed(value: &Tensor, placement: Option<Placement>) -> Result<Variable> {
        let prefers_host = Scope::current().on_host;
        Ok(Variable::with_state(State::placed(value, prefers_host, placement)?, prefers_host))
    }

    pub(crate) fn placement(&self) -> Option<Placement> {
        self.state().placement.clone()
    }

    /// The ranks that it is [sharded](crate::sharded) among, if it is.
    pub fn sharding(&self) -> Option<Sharding> {
        let state = self.state();
        if state.whole.is_none() && state.packed.is_none() {
            return None;
        }
        Some(state.placement.as_ref()?.sharding.clone())
    }

    /// The elements, in row-major order, that this rank holds: all, unless it is sharded.
    pub fn own_range(&self) -> Range<usize> {
        let numel = self.shape().iter().product();
        self.sharding().map_or(0..numel, |sharding| sharding.range(numel))
    }

    /// What this rank holds of a `value` of its shape: a flat share, or all.
    #[track_caller]
    pub(crate) fn own_part(&self, value: &Tensor) -> Tensor {
        let whole = self.state().whole.clone();
        own_part(whole.as_ref(), value)
    }

    /// The value that `own` is [this rank's part](Self::own_part) of. It is gathered only if it is used.
    #[track_caller]
    pub(crate) fn whole_of(&self, own: Tensor) -> Tensor {
        match &self.state().whole {
            Some(Whole { placement, shape }) => {
                placement.sharding.gather(&own, shape, Some(placement.number))
            }
            None => own,
        }
    }
}
