//! The providers of fused attention, among which [`crate::provider::choose`] picks.

mod builder;
mod graphs;
mod hopper;
mod vendor;

#[cfg(test)]
pub(crate) use graphs::needs_lengths;
pub(crate) use hopper::HopperGradient;
pub(crate) use vendor::{AttentionPlan, Attentions, outside_rules};
