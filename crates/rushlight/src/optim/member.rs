//! What an optimizer keeps for one parameter.

use crate::nn::{Buffer, Entry, Flag};
use crate::{DType, Device, Parameter, Result, Sharding, Tensor};

pub(super) struct Member {
    /// The parameter's place in the model's outline.
    pub node: usize,
    pub path: String,
    pub parameter: Parameter,
    pub overrides: Overrides,
    /// Absent for a parameter that has been frozen since the optimizer was made.
    pub state: Option<State>,
}

/// The groups that set a parameter's learning rate and weight decay, by position.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Overrides {
    pub lr: Option<usize>,
    pub weight_decay: Option<usize>,
}

pub(super) struct State {
    pub tensors: Vec<(String, Buffer)>,
    /// The applied steps in which the parameter had no gradient. Its own step count is the
    /// optimizer's less this.
    pub missed_steps: Buffer,
    /// Lets the host know that `missed_steps` is 0, so that the group's coefficients serve.
    pub has_missed: Flag,
}

impl State {
    /// `missed_steps` is given for a parameter that joins late.
    pub fn new(
        parameter: &Parameter,
        names: &[&str],
        sharding: Option<&Sharding>,
        missed_steps: Option<&Tensor>,
    ) -> Result<State> {
        let device = parameter.device();
        let zeros = Tensor::zeros(parameter.shape(), DType::F32, &device);
        let tensors =
            names.iter().map(|&name| Ok((name.to_owned(), Buffer::among(sharding, &zeros)?)));
        Ok(State {
            tensors: tensors.collect::<Result<_>>()?,
            missed_steps: missed_steps.map_or_else(|| step_count(&device), Buffer::new)?,
            has_missed: Flag::new(missed_steps.is_some()),
        })
    }

    /// The ranks that its tensors are divided among, if they are.
    pub fn sharding(&self) -> Option<Sharding> {
        self.tensors.first()?.1.variable.sharding()
    }

    pub fn entries(&self) -> impl Iterator<Item = (&str, Entry<'_>)> {
        let tensors = self.tensors.iter().map(|(name, buffer)| (&**name, Entry::Buffer(buffer)));
        tensors.chain([
            ("missed_steps", Entry::Buffer(&self.missed_steps)),
            ("has_missed", Entry::Flag(&self.has_missed)),
        ])
    }

    pub fn move_to(&self, device: &Device) -> Result<()> {
        self.tensors.iter().try_for_each(|(_, buffer)| buffer.move_to(device))?;
        self.missed_steps.move_to(device)
    }
}

/// A count of steps on the device, at 0. It is uploaded, not computed on first use, because that use
/// may be a checkpoint's read, which must not have to compile anything.
pub(super) fn step_count(device: &Device) -> Result<Buffer> {
    Buffer::new(&Tensor::from_vec(vec![0_i32], [], device))
}
