//! How ranks come to stop or save after the same step, when only one of them has a reason to.

use rushlight::comm::{Communicator, Handle, ReduceOp};
use rushlight::{Result, Tensor};

use crate::speed::Work;

/// What a rank says with each step. The sums come back with the step's result.
pub(super) struct Ballot {
    pub stops: bool,
    pub saves: bool,
    pub work: Work,
}

impl Ballot {
    pub fn cast(self, comm: &Communicator) -> Result<Handle<Tensor>> {
        let Ballot { stops, saves, work } = self;
        let own = [stops.into(), saves.into(), work.all, work.real].map(|it| it as f32);
        comm.all_reduce(&Tensor::from_vec(own.to_vec(), [4], comm.device()), ReduceOp::Sum)
    }
}

/// The steps after which all ranks stop and save. A vote takes effect one step later, which every
/// rank learns in time without leaving its device idle.
#[derive(Default)]
pub(super) struct Decisions {
    pub stop_after: Option<usize>,
    pub save_after: Option<usize>,
}

impl Decisions {
    /// Takes in the sums of the ballots of `step`, if there are any, and returns all ranks' work.
    pub fn count(&mut self, step: usize, sums: &[f32]) -> Option<Work> {
        let &[stops, saves, all, real] = sums else { return None };
        if stops > 0.0 {
            self.stop_after.get_or_insert(step + 1);
        }
        if saves > 0.0 {
            self.save_after = Some(step + 1);
        }
        Some(Work { all: all as usize, real: real as usize })
    }
}
