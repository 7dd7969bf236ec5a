//! The kinds of value that settings have.

use std::path::PathBuf;
use std::str::FromStr;

use clap::ValueEnum;
use serde::{Deserialize, Deserializer, Serialize};

use crate::parse;

/// How the learning rate falls.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Decay {
    /// To zero, along half a cosine.
    Cosine,
    /// To zero, along a line.
    Linear,
    /// Not at all.
    Constant,
}

/// Which weights are a run's result.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Select {
    /// Those with the best grade or first measure on the validation data, or else the lowest loss.
    Best,
    /// Those after the last step.
    Last,
}

/// The time over which the learning rate rises.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(untagged)]
pub enum Warmup {
    /// This many steps.
    Steps(usize),
    /// This share of the run's steps, rounded down.
    Share(f64),
}

impl Warmup {
    pub(crate) fn steps_in(self, run: usize) -> usize {
        match self {
            Self::Steps(steps) => steps,
            // The product's rounding must not cost a step.
            Self::Share(share) => (run as f64 * share * (1.0 + 1e-15)) as usize,
        }
    }
}

impl FromStr for Warmup {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let warmup =
            text.parse().map(Self::Steps).or_else(|_| parse::fraction(text).map(Self::Share));
        warmup.map_err(|_| "expected a whole number of steps, or a share of the run below 1")
    }
}

/// Reads a list of paths, or one alone.
pub(super) fn one_or_more<'de, D: Deserializer<'de>>(source: D) -> Result<Vec<PathBuf>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Paths {
        More(Vec<PathBuf>),
        One(Option<PathBuf>),
    }

    Ok(match Paths::deserialize(source)? {
        Paths::More(all) => all,
        Paths::One(one) => Vec::from_iter(one),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_of_the_steps_is_rounded_down_exactly() {
        for percent in 0..100 {
            let warmup = Warmup::Share(percent as f64 / 100.0);
            assert!((0..3000).all(|run| warmup.steps_in(run) == run * percent / 100), "{percent}");
        }
    }
}
