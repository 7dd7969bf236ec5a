//! The steps of a run as a data set, so that the library's loader prepares them on a worker and copies
//! them to the device while earlier steps still run.
//!
//! A sample is a whole step. Its rows follow from the run's [`Order`](crate::order::Order), and not from
//! the loader's shuffle, since checkpoints hold only the step's number.

use rushlight::data::{Collate, DataLoader, Dataset, Rng};
use rushlight::{Device, Result};

use crate::task::StepInput;

type MakeStep = Box<dyn Fn(usize) -> Result<StepInput> + Send + Sync>;

struct Steps(MakeStep);

/// It carries its own error, which the loader would otherwise number as a sample's.
struct Step(Result<StepInput>);

impl Dataset for Steps {
    type Item = Step;

    fn len(&self) -> usize {
        usize::MAX
    }

    fn sample(&self, index: usize, _: &mut Rng) -> Result<Step> {
        Ok(Step(self.0(index)))
    }
}

impl Collate for Step {
    type Batch = StepInput;

    fn collate(mut steps: Vec<Self>, _: &Device) -> Result<StepInput> {
        steps.pop().expect("a batch is one step").0
    }
}

/// Each step's batches. The worker ends when this is dropped.
pub(crate) struct Feed(DataLoader<Steps>);

impl Feed {
    /// `make` gives the input of the first step as 0, and is asked for two more than are taken.
    pub fn start(
        device: &Device,
        make: impl Fn(usize) -> Result<StepInput> + Send + Sync + 'static,
    ) -> Self {
        Self(DataLoader::new(Steps(Box::new(make)), 1, device).workers(1).prefetch(2))
    }

    /// The batches of the next step.
    pub fn take(&mut self) -> Result<StepInput> {
        self.0.next().expect("the steps have no end")
    }
}
