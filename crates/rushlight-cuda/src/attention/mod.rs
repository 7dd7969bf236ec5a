//! The providers of fused attention, among which [`crate::provider::choose`] picks.

mod builder;
mod graphs;
mod hopper;
mod mma;
mod vendor;

#[cfg(test)]
pub(crate) use graphs::needs_lengths;
pub(crate) use hopper::HopperGradient;
pub(crate) use mma::{MmaForward, MmaGradient};
pub(crate) use vendor::{AttentionPlan, Attentions, cudnn_scratch_bytes, suits_cudnn};
