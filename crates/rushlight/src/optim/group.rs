//! Settings for some of an optimizer's parameters.

use super::non_negative;

/// Parameters with their own learning rate or weight decay, for [`Optimizer::group`](super::Optimizer::group).
#[derive(Clone, Debug)]
#[must_use]
pub struct Group {
    pub(super) pattern: String,
    pub(super) lr_scale: Option<f64>,
    pub(super) weight_decay: Option<f64>,
}

impl Group {
    /// The parameters at or below the paths that match `pattern`, in which `*` stands for any characters.
    pub fn matching(pattern: &str) -> Group {
        Group { pattern: pattern.to_owned(), lr_scale: None, weight_decay: None }
    }

    /// Makes the group's learning rate this multiple of the optimizer's, so that it follows a schedule.
    #[track_caller]
    pub fn lr_scale(self, scale: f64) -> Group {
        Group { lr_scale: Some(non_negative("a learning rate's scale", scale)), ..self }
    }

    /// Sets the weight decay of every parameter in the group, whatever its rank.
    #[track_caller]
    pub fn weight_decay(self, decay: f64) -> Group {
        Group { weight_decay: Some(non_negative("weight decay", decay)), ..self }
    }
}
