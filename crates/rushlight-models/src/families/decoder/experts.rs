//! The settings of a config's experts.

use rushlight::Result;
use serde::Deserialize;

use crate::checks::{check_count, check_factors, check_sizes};
use crate::layers::{ExpertSettings, MixtureSettings};
use crate::small_file::SmallFile;

/// Each choice is an operand of the kernel that adds up a token's results.
const MOST_CHOSEN: usize = 64;

/// Families have several names for the same thing.
#[derive(Deserialize)]
pub struct StoredExperts {
    num_experts: Option<usize>,
    num_local_experts: Option<usize>,
    num_experts_per_tok: Option<usize>,
    top_k_experts: Option<usize>,
    pub moe_intermediate_size: Option<usize>,
    output_router_logits: Option<bool>,
    router_aux_loss_coef: Option<f64>,
}

impl StoredExperts {
    /// Experts of the width `inner` whose weights add up to 1, with a family's default `count` and `chosen`.
    pub fn checked(
        &self,
        file: &SmallFile,
        [count, chosen]: [usize; 2],
        inner: usize,
    ) -> Result<ExpertSettings> {
        let count = self.num_experts.or(self.num_local_experts).unwrap_or(count);
        let chosen = self.num_experts_per_tok.or(self.top_k_experts).unwrap_or(chosen);
        check_count(file, ("the number of experts", count), ExpertSettings::MOST)?;
        check_count(
            file,
            ("the number of experts for each token", chosen),
            count.min(MOST_CHOSEN),
        )?;
        check_sizes(file, &[("the experts' intermediate size", inner)])?;
        let weight = self.router_aux_loss_coef.unwrap_or(0.001);
        let balancing =
            (self.output_router_logits == Some(true) && weight != 0.0).then_some(weight);
        check_factors(file, &[("router_aux_loss_coef", balancing)])?;
        Ok(ExpertSettings { count, chosen, inner, renormalizes: true, balancing, bounded: None })
    }
}

impl ExpertSettings {
    /// The parameters of all in one layer.
    pub(in crate::families) fn parameters(&self, width: usize) -> f64 {
        3.0 * self.count as f64 * self.inner as f64 * width as f64
    }

    /// Those of a mixture that files call `names`, with no shared expert.
    pub(in crate::families) fn named(self, names: [&'static str; 2]) -> MixtureSettings {
        MixtureSettings { experts: self, shared_inner: None, names }
    }
}
