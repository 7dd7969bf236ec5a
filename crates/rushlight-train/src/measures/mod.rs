//! The figures of an evaluation, and which of two is the better.

pub(crate) mod entities;
pub(crate) mod labels;
pub(crate) mod values;

use std::fmt::{self, Display};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

/// The measure of a task whose loss is a divergence from a teacher, and so has no perplexity.
pub(crate) const DIVERGENCE: &str = "divergence";
const ANSWERS: &str = "answers";

/// How well a model does on some data.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean over the scored items.
    #[serde(deserialize_with = "null_as_nan")]
    pub loss: f64,
    /// How many items were scored.
    pub scored: usize,
    /// What they are: `tokens`, `words`, `examples`, `pairs` or `answers`, which have no loss.
    pub scored_noun: String,
    /// How many answers a grader scored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub graded: Option<usize>,
    /// The task's measures, of which the first selects the best weights.
    pub measures: Vec<Measure>,
    /// The figures of each label that the data has or the model gave.
    pub labels: Vec<LabelFigures>,
    /// The most common mistakes, the most common first.
    pub confusions: Vec<Confusion>,
}

/// One figure of an [`Evaluation`].
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Measure {
    /// Such as `accuracy`.
    pub name: String,
    /// It is NaN where the data leaves it undefined.
    #[serde(deserialize_with = "null_as_nan")]
    pub value: f64,
    /// Whether less is better.
    pub is_error: bool,
}

impl Measure {
    /// One of which more is better.
    pub fn score(name: &str, value: f64) -> Self {
        Self { name: name.into(), value, is_error: false }
    }

    /// One of which less is better.
    pub fn error(name: &str, value: f64) -> Self {
        Self { name: name.into(), value, is_error: true }
    }
}

/// How well a model finds one label, or one type of entity.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct LabelFigures {
    /// Its name.
    pub label: String,
    /// The share of the times that the model gave it, in which it was right.
    pub precision: f64,
    /// The share of its examples to which the model gave it.
    pub recall: f64,
    /// The harmonic mean of the two.
    pub f1: f64,
    /// How many examples it has.
    pub support: usize,
}

/// One label that a model gives for another.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Confusion {
    /// The right one.
    pub label: String,
    /// The model's.
    pub predicted: String,
    /// How often.
    pub count: usize,
}

impl Evaluation {
    /// For answers that are only graded.
    pub(crate) fn without_loss(scored: usize) -> Self {
        Self { loss: f64::NAN, scored, scored_noun: ANSWERS.into(), ..Self::default() }
    }

    pub(crate) fn has_loss(&self) -> bool {
        self.scored_noun != ANSWERS
    }

    /// Whether its loss is finite, if it has one.
    pub(crate) fn is_sound(&self) -> bool {
        !self.has_loss() || self.loss.is_finite()
    }

    /// The measure of this name.
    pub fn measure(&self, name: &str) -> Option<f64> {
        self.measures.iter().find(|it| it.name == name).map(|it| it.value)
    }

    /// The exponential of a language model's loss.
    pub fn perplexity(&self) -> Option<f64> {
        (self.scored_noun == "tokens" && self.measure(DIVERGENCE).is_none())
            .then(|| self.loss.exp())
    }

    /// The loss, the measures and the count, under their names.
    pub fn figures(&self) -> Map<String, Value> {
        let mut figures = Map::from_iter([("loss".to_owned(), self.loss.into())]);
        figures.extend(self.perplexity().map(|value| ("perplexity".to_owned(), value.into())));
        figures.extend(self.measures.iter().map(|it| (it.name.clone(), it.value.into())));
        figures.insert(self.scored_noun.clone(), self.scored.into());
        figures
    }

    /// By the first measure, and where that is equal or missing by the loss. A figure that is not
    /// finite is the worst.
    pub fn is_better_than(&self, other: &Self) -> bool {
        self.merit() > other.merit()
    }

    fn merit(&self) -> (bool, f64, f64) {
        let first =
            self.measures.first().map_or(0.0, |it| if it.is_error { -it.value } else { it.value });
        let [first, loss] =
            [first, -self.loss].map(|it| if it.is_nan() { f64::NEG_INFINITY } else { it });
        (self.is_sound(), first, loss)
    }
}

/// Such as `loss 0.3121, accuracy 91.40%, macro_f1 0.9137`.
impl Display for Evaluation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let loss = self.has_loss().then_some(("loss", self.loss));
        let all = loss.into_iter().chain(self.measures.iter().map(|it| (&*it.name, it.value)));
        f.write_str(
            &Vec::from_iter(all.map(|(name, value)| format!("{name} {}", shown(name, value))))
                .join(", "),
        )
    }
}

/// A figure as people read it.
pub(crate) fn shown(name: &str, value: f64) -> String {
    match name {
        _ if value.is_nan() => "undefined".into(),
        "accuracy" | "reward_accuracy" | "cut_off" => format!("{:.2}%", 100.0 * value),
        _ => format!("{value:.4}"),
    }
}

/// JSON has only `null` for a number that is not finite.
pub(crate) fn null_as_nan<'de, D: Deserializer<'de>, T: Deserialize<'de> + From<f32>>(
    deserializer: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(f32::NAN.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_measure_decides_and_the_loss_breaks_ties() {
        let of = |loss, measures: &[Measure]| Evaluation {
            loss,
            measures: measures.into(),
            ..Evaluation::default()
        };
        let accuracy = |value| [Measure::score("accuracy", value), Measure::score("other", -value)];
        for (better, worse) in [
            (of(0.9, &accuracy(0.8)), of(0.1, &accuracy(0.7))),
            (of(0.1, &accuracy(0.7)), of(0.2, &accuracy(0.7))),
            (of(0.9, &[Measure::error("mse", 1.0)]), of(0.1, &[Measure::error("mse", 2.0)])),
            (of(2.0, &[]), of(2.1, &[])),
            (of(9.0, &accuracy(0.1)), of(f64::NAN, &accuracy(0.9))),
            (of(9.0, &accuracy(0.0)), of(0.1, &accuracy(f64::NAN))),
        ] {
            assert!(
                better.is_better_than(&worse) && !worse.is_better_than(&better),
                "{better}; {worse}"
            );
            assert!(!better.is_better_than(&better));
        }
    }
}
