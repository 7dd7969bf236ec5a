//! Steps that are too short to be recorded each time.

use std::fmt;

use crate::engine::Recording;
use crate::scope::Scope;
use crate::variable::PendingWrite;
use crate::{DType, Device, Result, Tensor};

/// A [step](Device::step) that is recorded once and then only run, such as one that decodes a token
/// faster than the host could record it.
///
/// From run to run, only the given tensor and the values of variables change. Branches, numbers and
/// random draws stay as they were recorded. It is recorded anew if the given tensor has another shape or
/// type, or if any variable of the device has been loaded, replaced or dropped.
///
/// ```
/// use rushlight::RepeatedStep;
/// # use rushlight::prelude::*;
/// # let device = Device::cpu()?;
/// let total = Variable::new(&Tensor::zeros([1], DType::F32, &device))?;
/// let mut add = RepeatedStep::default();
/// for term in [1.0f32, 2.0, 3.0] {
///     add.run(&Tensor::from_vec(vec![term], [1], &device), |term| {
///         total.assign(&(total.tensor() + term));
///         total.tensor()
///     })?;
/// }
/// assert_eq!(total.tensor().item::<f32>()?, 6.0);
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Default)]
pub struct RepeatedStep(Option<(Given, Recording)>);

type Given = (Vec<usize>, DType, Device);

impl RepeatedStep {
    /// Submits the step on `given`, and returns its result without waiting. `record` must be the same
    /// work in each call, and must read no tensor.
    ///
    /// # Panics
    /// Inside another step.
    #[track_caller]
    pub fn run(&mut self, given: &Tensor, record: impl Fn(&Tensor) -> Tensor) -> Result<Tensor> {
        assert!(!Scope::current().in_step, "a repeated step cannot be part of another step");
        let device = given.device();
        // The work behind the given tensor must not become part of the recording.
        let given = match given.host_bytes() {
            Some(_) => device.flush().map(|()| given.clone())?,
            None => device.step(|| given.detach())?,
        };
        let kind = (given.shape().to_vec(), given.dtype(), device.clone());
        let (buffers, mut recording) = if let Some((recorded_kind, kept)) = self.0.take()
            && recorded_kind == kind
            && let Some(buffers) = kept.buffers(device)
        {
            (buffers, kept)
        } else {
            let recording = device.pretend(
                || record(&given).detach(),
                |roots| device.engine().record(&given, roots[0], &PendingWrite::drain(device)),
            )?;
            let Some(buffers) = recording.buffers(device) else {
                return device.step(|| record(&given));
            };
            (buffers, recording)
        };
        if !recording.may_overwrite() {
            return device.step(|| record(&given));
        }
        let result = device.engine_for_flush().replay(&mut recording, buffers, &given);
        self.0 = Some((kind, recording));
        result
    }
}

impl fmt::Debug for RepeatedStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RepeatedStep").finish_non_exhaustive()
    }
}
