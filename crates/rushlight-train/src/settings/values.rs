//! The kinds of value that settings have.

use std::path::PathBuf;
use std::str::FromStr;

use clap::ValueEnum;
use serde::{Deserialize, Deserializer, Serialize};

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

/// Parsers of the numbers that flags take.
#[doc(hidden)]
pub mod parse {
    type Parsed<T> = Result<T, &'static str>;

    pub fn positive(text: &str) -> Parsed<usize> {
        text.parse().ok().filter(|&count| count > 0).ok_or("expected a whole number from 1 up")
    }

    pub fn non_negative(text: &str) -> Parsed<f64> {
        let range = 0.0..=f64::from(f32::MAX);
        text.parse()
            .ok()
            .filter(|value| range.contains(value))
            .ok_or("expected a finite number from 0 up")
    }

    pub fn fraction(text: &str) -> Parsed<f64> {
        non_negative(text)
            .ok()
            .filter(|&value| value < 1.0)
            .ok_or("expected a number from 0 to below 1")
    }

    pub(crate) fn share(text: &str) -> Parsed<f64> {
        non_negative(text).ok().filter(|&value| value <= 1.0).ok_or("expected a number from 0 to 1")
    }

    pub(crate) fn factor(text: &str) -> Parsed<f64> {
        let is_moderate = |value: &f64| (1e-9..=1e9).contains(value);
        text.parse().ok().filter(is_moderate).ok_or("expected a number from 1e-9 to 1e9")
    }

    pub(crate) fn probability(text: &str) -> Parsed<f64> {
        non_negative(text)
            .ok()
            .filter(|&value| value > 0.0 && value <= 1.0)
            .ok_or("expected a number above 0, up to 1")
    }

    pub(crate) fn gigabytes(text: &str) -> Parsed<f64> {
        let is_a_byte = |gigabytes: &f64| gigabytes * 1e9 >= 0.5;
        non_negative(text)
            .ok()
            .filter(is_a_byte)
            .ok_or("expected a number of gigabytes above 0, such as 7.5")
    }

    pub(crate) fn name(text: &str) -> Parsed<String> {
        Ok(text.trim().to_owned())
    }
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
