//! The settings of how a language model answers, and of how its answers are graded.

use std::fmt;
use std::sync::Arc;

use clap::{Args, ValueEnum};
use rushlight::{DType, Result};
use rushlight_models::GenerateSettings;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::errors::{invalid, require_positive};
use crate::parse::{factor, non_negative, positive, probability, share};

/// How each next token is chosen, and where a text ends.
#[derive(Args, Clone, Debug, Default, Deserialize, Serialize)]
#[command(next_help_heading = "Writing")]
#[serde(default)]
#[non_exhaustive]
pub struct Sampling {
    /// The most new tokens [default: 512, or 64 for generate and for a run without a grader]
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<usize>,
    /// Higher is more varied; 0 always takes the likeliest token [default: 0.7 for generate and chat, 1 for the answers that grpo learns from, and else 0]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    pub temperature: Option<f64>,
    /// Draw from this many of the likeliest tokens, where 0 is all; for a classifier, list this many labels [default: the model's]
    #[arg(long, value_name = "N")]
    pub top_k: Option<usize>,
    /// Draw from the likeliest tokens that together have this probability [default: the model's]
    #[arg(long, value_name = "P", value_parser = probability)]
    pub top_p: Option<f64>,
    /// Draw from the tokens that are at least this share as likely as the likeliest [default: the model's]
    #[arg(long, value_name = "P", value_parser = share)]
    pub min_p: Option<f64>,
    /// Above 1, makes tokens that have stood before less likely [default: the model's]
    #[arg(long, value_name = "X", value_parser = factor)]
    pub repetition_penalty: Option<f64>,
    /// End the text before this string; give the flag once for each.
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub stop: Vec<String>,
}

impl Sampling {
    /// The usual room for a whole answer.
    pub const ANSWER_TOKENS: usize = 512;

    /// `defaults` with what these say. [`stop`](Self::stop) is for the text's stream.
    pub fn over(&self, mut defaults: GenerateSettings) -> GenerateSettings {
        defaults.max_tokens = self.max_tokens.unwrap_or(defaults.max_tokens);
        defaults.temperature = self.temperature.unwrap_or(defaults.temperature);
        (defaults.top_k, defaults.top_p, defaults.min_p) = (self.top_k, self.top_p, self.min_p);
        defaults.repetition_penalty = self.repetition_penalty;
        defaults
    }

    /// The same with the defaults for answers, which are whole and greedy.
    pub(crate) fn with_defaults(&self) -> Self {
        Self {
            max_tokens: self.max_tokens.or(Some(Self::ANSWER_TOKENS)),
            temperature: self.temperature.or(Some(0.0)),
            ..self.clone()
        }
    }

    /// The same for the answers that GRPO learns from. Its loss takes them for draws from the model
    /// as it is, so the model's own cut-offs and penalty do not apply.
    pub(crate) fn with_exploring_defaults(&self) -> Self {
        Self {
            temperature: self.temperature.or(Some(1.0)),
            top_k: self.top_k.or(Some(0)),
            top_p: self.top_p.or(Some(1.0)),
            min_p: self.min_p.or(Some(0.0)),
            repetition_penalty: self.repetition_penalty.or(Some(1.0)),
            ..self.with_defaults()
        }
    }

    pub(crate) fn for_answers(&self, seed: u64, dtype: DType) -> GenerateSettings {
        let mut settings = self.with_defaults().over(GenerateSettings::default());
        (settings.seed, settings.dtype) = (seed, Some(dtype));
        settings
    }
}

/// What scores a model's answers, if anything does.
#[derive(Args, Clone, Debug, Default, Deserialize, Serialize)]
#[command(next_help_heading = "Grading")]
#[serde(default)]
#[non_exhaustive]
pub struct Grading {
    /// Have the model answer each prompt, and score that against the row's answer.
    #[arg(long, value_enum)]
    pub grader: Option<Grader>,
    /// A shell command that reads a line of JSON for each answer, with prompt, completion and row, and writes a number on a line.
    #[arg(long, value_name = "CMD", conflicts_with = "grader")]
    pub grader_command: Option<String>,
    /// The most time that the command may take for one answer [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = positive, requires = "grader_command")]
    pub grader_timeout: Option<usize>,
    /// A function in the place of a command.
    #[arg(skip)]
    pub grader_function: Option<GraderFunction>,
}

type Grade = dyn Fn(&Value) -> std::result::Result<f64, String> + Send + Sync;

/// Grades the JSON that a command would get. A run stores only that it had one.
#[derive(Clone, Deserialize, Serialize)]
pub struct GraderFunction {
    #[serde(skip)]
    pub(crate) grade: Option<Arc<Grade>>,
}

impl GraderFunction {
    /// An error of `grade` completes "the grader …".
    pub fn new(
        grade: impl Fn(&Value) -> std::result::Result<f64, String> + Send + Sync + 'static,
    ) -> Self {
        Self { grade: Some(Arc::new(grade)) }
    }
}

impl fmt::Debug for GraderFunction {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("GraderFunction")
    }
}

impl Grading {
    pub(crate) fn is_on(&self) -> bool {
        self.grader.is_some() || self.is_own()
    }

    /// Whether the grader is the user's, which gets each row whole.
    pub(crate) fn is_own(&self) -> bool {
        self.grader_command.is_some() || self.grader_function.is_some()
    }

    /// Takes what these leave unsaid from the `stored` ones.
    pub(crate) fn fill(&mut self, stored: &Self) {
        if self.grader_function.is_none() {
            let grader_function = if self.is_on() { None } else { stored.grader_function.clone() };
            super::fill(self, &Self { grader_function, ..stored.clone() });
        }
    }

    /// Refuses what the flags' parsers would.
    pub(crate) fn check(&self) -> Result<()> {
        if (self.grader.is_some() && self.is_own())
            || (self.grader_command.is_some() && self.grader_function.is_some())
        {
            return Err(invalid("give --grader or --grader-command, and not both"));
        }
        if self.grader_function.as_ref().is_some_and(|it| it.grade.is_none()) {
            return Err(invalid(
                "the run was graded by a function; give it again, or a --grader-command",
            ));
        }
        require_positive(&[("grader_timeout", self.grader_timeout.unwrap_or(1))])
    }
}

/// When an answer is right.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Grader {
    /// It is the row's, apart from space around it.
    Exact,
    /// Its last number is the last number of the row's.
    Number,
    /// It contains the row's.
    Contains,
    /// It is JSON with the same value as the row's, perhaps in a code block.
    Json,
}
