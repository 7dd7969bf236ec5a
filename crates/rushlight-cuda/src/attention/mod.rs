//! The providers of fused attention, among which [`crate::provider::choose`] picks.

mod builder;
mod graphs;
mod layout;
mod own;
mod vendor;

#[cfg(test)]
pub(crate) use graphs::needs_lengths;
pub(crate) use own::{Family, OwnAttention};
pub(crate) use vendor::{AttentionPlan, Attentions, cudnn_scratch_bytes, suits_cudnn};
