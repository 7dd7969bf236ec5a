//! The settings of how a language model answers, and of how its answers are graded.

use clap::{Args, ValueEnum};
use rushlight_models::GenerateSettings;

use super::parse::{non_negative, positive, probability};

/// How each next token is chosen, and where a text ends.
#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Writing")]
#[non_exhaustive]
pub struct Sampling {
    /// The most new tokens [default: 512, or 64 for generate]
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<usize>,
    /// Higher is more varied; 0 always takes the likeliest token [default: 0.7 for generate and chat, and else 0]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    pub temperature: Option<f64>,
    /// Draw from this many of the likeliest tokens, where 0 is all; for a classifier, list this many labels [default: the model's]
    #[arg(long, value_name = "N")]
    pub top_k: Option<usize>,
    /// Draw from the likeliest tokens that together have this probability [default: the model's]
    #[arg(long, value_name = "P", value_parser = probability)]
    pub top_p: Option<f64>,
    /// Draw from the tokens that are at least this share as likely as the likeliest [default: the model's]
    #[arg(long, value_name = "P", value_parser = non_negative)]
    pub min_p: Option<f64>,
    /// Above 1, makes tokens that have stood before less likely [default: the model's]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    pub repetition_penalty: Option<f64>,
    /// End the text before this string; give the flag once for each.
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub stop: Vec<String>,
    /// The same seed gives the same text.
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

impl Sampling {
    /// The usual room for a whole answer.
    pub const ANSWER_TOKENS: usize = 512;

    /// `defaults` with what these say. [`stop`](Self::stop) is for the text's stream.
    pub fn over(&self, mut defaults: GenerateSettings) -> GenerateSettings {
        defaults.max_tokens = self.max_tokens.unwrap_or(defaults.max_tokens);
        defaults.temperature = self.temperature.unwrap_or(defaults.temperature);
        (defaults.top_k, defaults.top_p, defaults.min_p) = (self.top_k, self.top_p, self.min_p);
        (defaults.repetition_penalty, defaults.seed) = (self.repetition_penalty, self.seed);
        defaults
    }
}

/// What scores a model's answers, if anything does.
#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Grading")]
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
}

/// When an answer is right.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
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
