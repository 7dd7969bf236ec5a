//! Scores a model's answers.

mod command;
mod rules;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use rushlight::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::command::GraderCommand;
use crate::answer::Answer;
use crate::data::{Prompt, Source};
use crate::errors::invalid;
use crate::{Evaluation, Grader, GraderFunction, Grading, Measure, Task};

pub(crate) enum Judge {
    Rule(Grader),
    Command(GraderCommand),
    Function(GraderFunction),
}

/// The sums over the answers that have been graded.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Grades {
    sum: f64,
    cut: usize,
    count: usize,
}

impl Grades {
    /// Adds the mean grade, as the measure that selects, and the share of the answers that were cut off.
    pub fn add_to(&self, evaluation: &mut Evaluation) {
        let count = self.count as f64;
        let measures = [
            Measure::score("grade", self.sum / count),
            Measure::error("cut_off", self.cut as f64 / count),
        ];
        evaluation.measures.splice(..0, measures);
        evaluation.graded = Some(self.count);
    }
}

impl Grading {
    /// Refuses a grader for a `task` that has no answers in words.
    pub(crate) fn check_task(&self, task: Task) -> Result<()> {
        if self.is_on() && !task.is_of_language() {
            return Err(invalid(format_args!(
                "a grader is for a model that writes text, and this one's task is {task}"
            )));
        }
        Ok(())
    }

    /// What grades the answers to the prompts of `source`. A resume may have a command from the
    /// stored run, so the user is told what will be run.
    pub(crate) fn describe(&self, source: &Source) -> String {
        match &self.grader_command {
            Some(command) => format!("grading with the command {command:?}"),
            None if self.is_own() => "grading with a function".into(),
            None => source.describe_right_answer(),
        }
    }

    /// Refuses the `prompts` that a built-in grader could not grade.
    pub(crate) fn check_prompts(&self, prompts: &[Prompt]) -> Result<()> {
        let Some(rule) = self.grader else { return Ok(()) };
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
        Ok(())
    }
}

impl Judge {
    /// The one that `grading` names. Once `interrupt` is set, a command is no longer waited for.
    pub fn start(grading: &Grading, interrupt: Arc<AtomicBool>) -> Result<Self> {
        if let Some(function) = &grading.grader_function {
            return Ok(Self::Function(function.clone()));
        }
        match &grading.grader_command {
            Some(command) => {
                GraderCommand::start(command, grading.grader_timeout, interrupt).map(Self::Command)
            }
            None => Ok(Self::Rule(grading.grader.expect("a grader is named"))),
        }
    }

    /// Adds the grade of `answer` to `grades`, and returns it.
    pub fn grade(&mut self, prompt: &Prompt, answer: &Answer, grades: &mut Grades) -> Result<f64> {
        let question =
            || json!({"prompt": prompt.asked, "completion": answer.text, "row": prompt.cells});
        let grade = match self {
            Self::Rule(rule) => {
                prompt.answer.as_ref().is_some_and(|due| rule.accepts(&answer.text, due)).into()
            }
            Self::Command(command) => {
                command.grade(&question()).map_err(|problem| at(prompt, &problem))?
            }
            Self::Function(GraderFunction { grade }) => {
                grade.as_ref().expect("the settings were checked")(&question())
                    .map_err(|problem| at(prompt, &problem))?
            }
        };
        grades.sum += grade;
        if !grades.sum.is_finite() {
            return Err(at(prompt, "wrote grades that are too large to add up"));
        }
        grades.cut += usize::from(answer.is_cut);
        grades.count += 1;
        Ok(grade)
    }

    /// Fails if a command has written on after the grade of the `last` prompt so far.
    pub fn check_silence(&self, last: &Prompt) -> Result<()> {
        let Self::Command(command) = self else { return Ok(()) };
        command.check_silence().map_err(|problem| at(last, &problem))
    }

    /// Fails if a command has more to say than it was asked, or ends badly.
    pub fn finish(self) -> Result<()> {
        let Self::Command(command) = self else { return Ok(()) };
        command.finish().map_err(|problem| invalid(format_args!("the grader {problem}")))
    }
}

fn at(prompt: &Prompt, problem: &str) -> rushlight::Error {
    invalid(format_args!("{}: the grader {problem}", prompt.place))
}
