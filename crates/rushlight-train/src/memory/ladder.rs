//! The choices that a run tries, from the fastest to the leanest.

use super::choice::Choice;
use super::{Budget, Demand};
use crate::Unit;
use crate::passes::Division;
use crate::step::OptimizerOnHost;

/// Passes of fewer tokens, or states, cost more time than recomputing saves.
const EFFICIENT_TOKENS: usize = 2048;
const EFFICIENT_STATES: usize = 1 << 21;
/// The leanest plan is sized for this many bytes for each parameter, whatever the budget, so that
/// the memory that it is said to need does suffice.
const LEANEST_BYTES_PER_PARAMETER: f64 = 0.25;
/// The same for a whole step of all weights, where small tiles would only add partial gradients.
const WHOLE_BYTES_PER_PARAMETER: f64 = 24.0;

pub(super) struct Ladder<'a> {
    pub demand: &'a Demand<'a>,
    pub budget: Budget,
    pub can_offload: bool,
    /// The tokens of the run's usual pass, if nothing divides it.
    pub usual_tokens: usize,
}

impl Ladder<'_> {
    /// Batch norm needs its images together, and ranks that choose for themselves could come to different divisions.
    pub fn may_divide(&self) -> bool {
        self.demand.training.unit() == Unit::Tokens
            && (self.demand.share.ranks == 1 || self.demand.share.in_step)
    }

    /// What a run has while memory is ample.
    pub fn undivided(&self) -> Division {
        Division { sized_for: self.budget.limit, ..Division::default() }
    }

    /// The rungs that keep to one division.
    pub fn within(&self, division: Division) -> Vec<Choice> {
        let [plain, light] = [self.plain(division), self.light(division)];
        let mut rungs = [vec![plain, light], self.recomputing(division)].concat();
        rungs.extend([0.25, 0.5, 0.75, 1.0].map(|share| self.offloading(division, share)));
        rungs
    }

    pub fn all(&self) -> Vec<Choice> {
        if !self.may_divide() {
            return self.within(self.undivided());
        }
        let width = self.demand.config.hidden_size().max(1);
        let efficient = EFFICIENT_TOKENS.max(EFFICIENT_STATES / width);
        let mut rungs = vec![self.plain(self.undivided()), self.light(self.undivided())];
        // Four bits are decoded in each pass, so those stay large.
        let least = if self.demand.config.has_four_bits() { 2 * efficient } else { efficient };
        let mut tokens = self.usual_tokens;
        while tokens > least {
            tokens = tokens.div_ceil(2).max(least);
            rungs.push(self.light(self.divided(tokens)));
        }
        rungs.extend(self.recomputing(self.divided(tokens)));
        // What crosses the bus in each pass is repaid by large ones.
        let large = self.divided(2 * efficient);
        let summing = |division| Division { keeps_sums: self.offloads_optimizer(), ..division };
        if self.offloads_optimizer() {
            rungs.push(self.offloading(summing(self.divided(tokens)), 0.5));
            rungs.push(self.offloading(summing(large), 1.0));
        }
        let share = if self.offloads_optimizer() { 1.0 } else { 0.0 };
        let small = |tokens| self.offloading(summing(self.divided(tokens)), share);
        rungs.extend([small(efficient), small(efficient / 2)]);
        rungs.extend([0.25, 0.5].map(|share| self.offloading(summing(large), share)));
        rungs.extend([small(efficient / 4), small(1)]);
        rungs.extend([0.75, 1.0].map(|share| self.offloading(summing(large), share)));
        rungs.extend(self.leanest());
        rungs
    }

    /// One of these needs the least. A step of one pass has no sums of gradients, which for all weights
    /// on the device may take more than smaller passes save.
    pub fn leanest(&self) -> Vec<Choice> {
        if !self.may_divide() {
            return vec![self.offloading(self.undivided(), 1.0)];
        }
        let keeps_sums = self.offloads_optimizer();
        let sized = |pass_tokens, for_a_parameter: f64| {
            let bytes = self.demand.config.parameter_estimate() * for_a_parameter;
            let division = Division {
                pass_tokens,
                sized_for: Some(bytes as u64),
                keeps_sums,
                ..Division::default()
            };
            self.offloading(division, 1.0)
        };
        let in_passes = sized(Some(1), LEANEST_BYTES_PER_PARAMETER);
        if self.demand.has_lora || keeps_sums || self.demand.share.ranks > 1 {
            vec![in_passes]
        } else {
            vec![sized(None, WHOLE_BYTES_PER_PARAMETER), in_passes]
        }
    }

    fn offloads_optimizer(&self) -> bool {
        self.can_offload && !self.demand.has_lora && self.demand.share.ranks == 1
    }

    fn divided(&self, tokens: usize) -> Division {
        let pass_tokens = (tokens < self.usual_tokens).then_some(tokens);
        Division { pass_tokens, sized_for: Some(self.budget.coarse_bytes()), ..Division::default() }
    }

    fn plain(&self, division: Division) -> Choice {
        let mut choice = Choice { division, ..Choice::default() };
        choice.savings.recomputes = self.demand.recompute == Some(true);
        choice
    }

    /// With what costs no time.
    fn light(&self, division: Division) -> Choice {
        let mut choice = self.plain(division);
        choice.savings.offloads_embedding = self.can_offload && self.demand.has_lora;
        choice
    }

    fn recomputing(&self, division: Division) -> Vec<Choice> {
        let recomputes = self.demand.recompute != Some(false);
        let with = |keeps_attention: bool, offloads: bool| {
            let mut choice = self.light(division);
            choice.savings.recomputes = recomputes;
            choice.savings.keeps_attention = recomputes && keeps_attention;
            choice.offloads_activations = recomputes && offloads && self.can_offload;
            choice
        };
        let is_free = self.demand.recompute.is_none();
        vec![with(is_free, false), with(is_free, true), with(false, false), with(false, true)]
    }

    /// With this `share` of the frozen weights on the host. Where all are trained, any share stands for
    /// the optimizer's moments, and 1 for all but the narrow copies of the weights.
    fn offloading(&self, division: Division, share: f64) -> Choice {
        let mut choice = self.recomputing(division).pop().expect("there are some");
        if self.can_offload && self.demand.has_lora {
            choice.savings.offloaded_share = share;
        } else if self.offloads_optimizer() && share >= 1.0 {
            (choice.optimizer, choice.savings.offloaded_share) = (OptimizerOnHost::All, 1.0);
        } else if self.offloads_optimizer() && share > 0.0 {
            choice.optimizer = OptimizerOnHost::Moments;
        }
        choice
    }
}
