//! Puts into words how a run fits, or why it does not.

use rushlight::{Device, Error, ErrorKind};

use super::choice::Choice;
use super::{Budget, Demand};
use crate::memory_plan::{MemoryPlan, size};
use crate::passes::Packer;
use crate::settings::Sharded;
use crate::step::OptimizerOnHost;

impl MemoryPlan {
    pub(super) fn new(
        [device_bytes, budget_bytes, host_bytes]: [u64; 3],
        demand: &Demand<'_>,
        choice: &Choice,
        packer: &Packer,
    ) -> Self {
        let (savings, blocks) = (&choice.savings, demand.config.blocks());
        let pass_tokens = packer.sizes().last().map_or(0, |size| size.tokens);
        let recomputed_blocks = savings.recomputed_blocks(blocks, pass_tokens);
        let unit = demand.training.unit();
        let mut choices = vec![format!("passes of up to {pass_tokens} {unit}")];
        if demand.sharded == Sharded::Weights {
            choices.insert(0, format!("the weights sharded over {} ranks", demand.share.ranks));
        }
        let but = if savings.keeps_attention { " but for attention" } else { "" };
        choices.push(match (savings.recomputes, savings.spared_tokens) {
            (false, _) => "nothing recomputed".into(),
            (true, 0) => format!("all blocks recomputed{but}"),
            _ => format!("up to {recomputed_blocks} of {blocks} blocks recomputed{but}"),
        });
        choices.extend(
            choice.division.answer_bytes.map(|it| format!("answers written in {}", size(it))),
        );
        let weights = match savings.offloaded_share {
            1.0.. => "the weights".into(),
            share => format!("{:.0}% of the blocks' weights", 100.0 * share),
        };
        let on_host = [
            (choice.offloads_activations, "the blocks' inputs"),
            (savings.offloads_embedding && savings.offloaded_share < 1.0, "the embedding"),
            (savings.offloaded_share > 0.0, &weights),
            (choice.optimizer == OptimizerOnHost::All, "the gradients"),
            (choice.optimizer != OptimizerOnHost::Nothing, "the optimizer's state"),
        ];
        let on_host = Vec::from_iter(on_host.into_iter().filter(|it| it.0).map(|it| it.1));
        if !on_host.is_empty() {
            choices.push(format!("on the host, in {}: {}", size(host_bytes), on_host.join(", ")));
        }
        let choices = choices.join("; ");
        Self {
            device_bytes,
            budget_bytes,
            host_bytes,
            pass_tokens,
            recomputed_blocks,
            traffic_bytes: 0,
            choices,
        }
    }
}

/// Why no choice fits.
pub(super) enum Shortage {
    /// The least that the process would take on the device.
    Device(u64),
    /// The least that a choice which fits the device needs on the host, and what is free there.
    Host { needed: u64, free: u64 },
}

impl Shortage {
    /// `batch` is a smaller `--batch` that would fit, with its `--accumulate`.
    pub fn error(
        self,
        demand: &Demand<'_>,
        budget: Budget,
        batch: Option<(usize, usize)>,
        device: &Device,
    ) -> Error {
        let bytes = size(budget.bytes());
        let has = if budget.is_by_limit {
            format!("--memory allows {bytes}")
        } else {
            format!("{bytes} is free")
        };
        let problem = match self {
            Shortage::Device(least) => {
                format!("it needs at least {} on {device}, and {has}", size(least))
            }
            Shortage::Host { needed, free } => format!(
                "on {device} {has}, and the rest would take {} of the host's memory, where {} is free",
                size(needed),
                size(free)
            ),
        };
        let config = demand.config;
        let has_tokens = demand.training.unit() == crate::Unit::Tokens;
        let smaller = batch
            .map(|(batch, times)| format!("--batch {batch} --accumulate {times}, which would fit"));
        let (if_sharded, has_ranks) =
            (demand.fits_if_sharded(budget, device), demand.share.ranks > 1);
        let remedies = [
            (if_sharded == Some(true), "--shard-weights, which would fit"),
            (smaller.is_some(), smaller.as_deref().unwrap_or_default()),
            (budget.is_by_limit, "a higher --memory"),
            (demand.recompute == Some(false), "leaving out --no-recompute"),
            (
                has_ranks && demand.sharded == Sharded::Nothing && !demand.has_lora,
                "--shard-optimizer",
            ),
            (
                !demand.has_lora,
                if has_tokens { "--lora 16, alone or with --bits 4" } else { "--lora 16" },
            ),
            (has_tokens && demand.has_lora && !config.has_four_bits(), "--bits 4"),
            (has_tokens && demand.training.has_loss(), "a lower --seq"),
            (!demand.training.has_loss(), "a lower --max-tokens"),
            (if_sharded != Some(true) && demand.can_shard(), "more GPUs, with --shard-weights"),
            (true, "a smaller model"),
        ];
        let remedies = Vec::from_iter(remedies.into_iter().filter(|it| it.0).map(|it| it.1));
        let message = format!(
            "the run would be out of memory: {problem}\nWhat would help: {}.",
            remedies.join("; ")
        );
        Error::new(ErrorKind::OutOfMemory, message)
    }
}
