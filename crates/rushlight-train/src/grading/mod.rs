//! Scores a model's answers.

mod command;
mod rules;

use rushlight::Result;

use self::command::GraderCommand;
use crate::data::Prompt;
use crate::errors::invalid;
use crate::{Grader, Grading};

pub(crate) enum Judge {
    Rule(Grader),
    Command(GraderCommand),
}

impl Judge {
    /// The one that `grading` names. It refuses `prompts` that it could not grade.
    pub fn start(grading: &Grading, prompts: &[Prompt]) -> Result<Self> {
        let rule = match (grading.grader, &grading.grader_command) {
            (Some(rule), None) => rule,
            (None, Some(command)) => {
                return GraderCommand::start(command, grading.grader_timeout).map(Self::Command);
            }
            _ => return Err(invalid("give --grader or --grader-command, and not both")),
        };
        for Prompt { answer, place, .. } in prompts {
            let problem = match answer.as_deref().filter(|it| !it.trim().is_empty()) {
                None => {
                    "it has no answer to grade against; add one, or name its column with --response-column"
                }
                Some(answer) if rule.accepts(answer, answer) => continue,
                Some(_) if rule == Grader::Number => {
                    "its answer holds no number, which --grader number needs"
                }
                Some(_) => "its answer is not JSON, which --grader json needs",
            };
            return Err(invalid(format_args!("{place}: {problem}")));
        }
        Ok(Self::Rule(rule))
    }

    pub fn grade(&mut self, prompt: &Prompt, completion: &str) -> Result<f64> {
        match self {
            Self::Rule(rule) => {
                Ok(prompt.answer.as_ref().is_some_and(|due| rule.accepts(completion, due)).into())
            }
            Self::Command(command) => command
                .grade(prompt, completion)
                .map_err(|problem| invalid(format_args!("{}: the grader {problem}", prompt.place))),
        }
    }

    /// Fails if a command has more to say than it was asked.
    pub fn finish(self) -> Result<()> {
        let Self::Command(command) = self else { return Ok(()) };
        command.finish().map_err(|problem| invalid(format_args!("the grader {problem}")))
    }
}
