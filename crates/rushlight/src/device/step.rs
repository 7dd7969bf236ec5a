//! The moments at which recorded work is submitted.

use std::sync::Arc;

use crate::engine::{Engine, Lane};
use crate::profile::HostWork;
use crate::scope::Scope;
use crate::variable::PendingWrite;
use crate::{Device, RandomState, Readback, Result, Tensor};

impl Device {
    /// Records `record` and submits it as one plan, without waiting for it to run.
    ///
    /// The tensors that `record` returns are evaluated and its assignments are carried out. Its
    /// locals are gone by then, so the compiler is free to fuse them away. If compiling or
    /// allocating fails, or `record` panics, its assignments are dropped and its random draws undone.
    /// A read inside `record` cuts the step in two: the assignments before it may already stand.
    /// Assignments belong to the device, not the thread, so let one thread at a time make them.
    ///
    /// # Panics
    /// If a returned tensor belongs to another device.
    #[track_caller]
    pub fn step<T: StepOutput>(&self, record: impl FnOnce() -> T) -> Result<T> {
        self.step_on(None, record)
    }

    #[track_caller]
    pub(crate) fn step_on<T: StepOutput>(
        &self,
        lane: Option<&Arc<Lane>>,
        record: impl FnOnce() -> T,
    ) -> Result<T> {
        let scope = Scope::current();
        if scope.in_step {
            // The outer step submits this one's work with its own.
            return Ok(record());
        }
        self.flush()?;
        let mut undo = Undo { device: self, random: Some(self.random_state()) };
        let guard = Scope { in_step: true, ..scope }.enter();
        let began = self.engine().clock();
        let output = record();
        drop(guard);
        let mut roots = Vec::new();
        output.tensors(&mut roots);
        for root in &roots {
            assert!(root.device() == self, "a step on {self} returned {root:?} of another device");
        }
        self.engine_for_flush().on(lane, |engine| {
            engine.note(HostWork::Record, began);
            self.evaluate(engine, &roots)
        })?;
        undo.random = None;
        Ok(output)
    }

    /// Does all that [`Device::step`] does but run the plan: to learn whether the step fits in memory,
    /// or to have it compiled and tuned ahead. The assignments of `record` are dropped and its random
    /// draws undone.
    pub fn rehearse<T: StepOutput>(&self, record: impl FnOnce() -> T) -> Result<()> {
        self.pretend(record, |roots| self.engine().rehearse(roots, &PendingWrite::drain(self)))
    }

    /// Whether plans that are compiled from now on time their matmuls' algorithms, as they do by
    /// default with CUDA. That takes about a second for a plan, gains about 1%, and changes no bit.
    pub fn set_tuning(&self, tunes: bool) {
        self.engine().plans.forgoes_tuning = !tunes;
    }

    /// Records a step, gives its results to `take`, and then undoes it.
    pub(super) fn pretend<T: StepOutput, U>(
        &self,
        record: impl FnOnce() -> T,
        take: impl FnOnce(&[&Tensor]) -> Result<U>,
    ) -> Result<U> {
        self.flush()?;
        let _undo = Undo { device: self, random: Some(self.random_state()) };
        let guard = Scope { in_step: true, ..Scope::current() }.enter();
        let output = record();
        drop(guard);
        let mut roots = Vec::new();
        output.tensors(&mut roots);
        self.await_ranks();
        take(&roots)
    }

    /// Submits the assignments recorded so far, without waiting for them.
    pub fn flush(&self) -> Result<()> {
        self.evaluate(&mut self.engine_for_flush(), &[])
    }

    /// Submits the assignments recorded so far and waits until the device is idle.
    pub fn synchronize(&self) -> Result<()> {
        Readback::of_nothing(self)?.into_bytes().map(drop)
    }

    /// [`Device::synchronize`], for a browser and other async code.
    pub async fn synchronize_async(&self) -> Result<()> {
        Readback::of_nothing(self)?.ready().await?.into_bytes().map(drop)
    }

    pub(crate) fn evaluate(&self, engine: &mut Engine, roots: &[&Tensor]) -> Result<()> {
        engine.flush(roots, &PendingWrite::drain(self))
    }
}

/// Takes back an unfinished step.
struct Undo<'a> {
    device: &'a Device,
    random: Option<RandomState>,
}

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        if let Some(random) = self.random {
            self.device.set_random_state(random);
            PendingWrite::drain(self.device).iter().for_each(PendingWrite::abandon);
        }
    }
}

/// What a [`Device::step`] can return: nothing, tensors, and options, lists and tuples of those.
pub trait StepOutput {
    /// Appends the tensors to evaluate.
    fn tensors<'a>(&'a self, tensors: &mut Vec<&'a Tensor>);
}

impl StepOutput for () {
    fn tensors<'a>(&'a self, _: &mut Vec<&'a Tensor>) {}
}

impl StepOutput for Tensor {
    fn tensors<'a>(&'a self, tensors: &mut Vec<&'a Tensor>) {
        tensors.push(self);
    }
}

macro_rules! step_output_for_list {
    ($([$($generics:tt)*] $list:ty),+) => {$(
        impl<T: StepOutput, $($generics)*> StepOutput for $list {
            fn tensors<'a>(&'a self, tensors: &mut Vec<&'a Tensor>) {
                self.iter().for_each(|item| item.tensors(tensors));
            }
        }
    )+};
}

step_output_for_list!([] Option<T>, [] Vec<T>, [const N: usize] [T; N]);

macro_rules! step_output_for_tuple {
    ($(($($item:ident $position:tt),+)),+) => {$(
        impl<$($item: StepOutput),+> StepOutput for ($($item,)+) {
            fn tensors<'a>(&'a self, tensors: &mut Vec<&'a Tensor>) {
                $(self.$position.tensors(tensors);)+
            }
        }
    )+};
}

step_output_for_tuple!((A 0, B 1), (A 0, B 1, C 2), (A 0, B 1, C 2, D 3));
