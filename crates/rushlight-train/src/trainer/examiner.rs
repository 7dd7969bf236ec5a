//! A run's whole evaluation: the validation loss, and with a grader the grades of the model's answers.

use std::sync::atomic::Ordering;

use rushlight::Result;
use serde::{Deserialize, Serialize};

use super::Job;
use super::selection::Evaluated;
use crate::answer::Answer;
use crate::data::Prompt;
use crate::grading::{Grades, Judge};
use crate::task::{SHOWN_PROMPTS, Set};
use crate::{Event, GradedAnswer};

/// Why an evaluation, or a step's answers, were given up. All ranks know it, so they can still save the step.
#[derive(Deserialize, Serialize)]
pub(super) enum Halt {
    Interrupted,
    Failed(String),
}

pub(super) type Haltable<T> = Result<std::result::Result<T, Halt>>;

/// All ranks call its methods together.
pub(super) struct Examiner<'a> {
    job: &'a Job<'a>,
    /// Rank 0 starts it for the first answers.
    judge: Option<Judge>,
}

impl<'a> Examiner<'a> {
    pub fn new(job: &'a Job<'a>) -> Self {
        Self { job, judge: None }
    }

    /// Evaluates the weights after `step`.
    pub fn evaluate(
        &mut self,
        set: &Set,
        step: usize,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Haltable<Evaluated> {
        let job = self.job;
        let mut evaluation = job.evaluate(set, on_event)?;
        // Weights whose loss is not finite can choose no token.
        if !job.settings.grading.is_on() || !evaluation.is_sound() {
            return Ok(Ok(Evaluated { step, evaluation, answers: Vec::new(), graded: Vec::new() }));
        }
        let answers = match job.answers_to_grade(on_event)? {
            Ok(answers) => answers,
            Err(halt) => return Ok(Err(halt)),
        };
        let prompts = Vec::from_iter(&job.prompts);
        Ok(self.grade(&prompts, &answers)?.map(|(grades, each)| {
            grades.add_to(&mut evaluation);
            let graded = GradedAnswer::first_of(step, &prompts, &answers, &each);
            let answers = answers.into_iter().take(SHOWN_PROMPTS).map(|it| it.text).collect();
            Evaluated { step, evaluation, answers, graded }
        }))
    }

    /// The sums over the answers to `prompts`, and each one's grade.
    pub fn grade(
        &mut self,
        prompts: &[&Prompt],
        answers: &[Answer],
    ) -> Haltable<(Grades, Vec<f64>)> {
        let job = self.job;
        // The signal that interrupts a run may have ended its grader too.
        let halt = |error: rushlight::Error| {
            if job.settings.interrupt.load(Ordering::Relaxed) {
                Halt::Interrupted
            } else {
                Halt::Failed(error.to_string())
            }
        };
        job.ranks.on_first(|| Ok(self.ask_judge(prompts, answers).map_err(halt)))
    }

    fn ask_judge(&mut self, prompts: &[&Prompt], answers: &[Answer]) -> Result<(Grades, Vec<f64>)> {
        let settings = self.job.settings;
        let judge = match &mut self.judge {
            Some(judge) => judge,
            none => none.insert(Judge::start(&settings.grading, settings.interrupt.clone())?),
        };
        let mut grades = Grades::default();
        let each = prompts
            .iter()
            .zip(answers)
            .map(|(prompt, answer)| judge.grade(prompt, answer, &mut grades));
        let each = each.collect::<Result<_>>()?;
        if let Some(last) = prompts.last() {
            judge.check_silence(last)?;
        }
        Ok((grades, each))
    }

    /// Lets a grader's command end by itself. It has given all its grades, so it cannot fail the run.
    pub fn finish(&mut self) -> Result<()> {
        if self.job.settings.grading.grader_command.is_none() {
            return Ok(());
        }
        self.job.ranks.on_first(|| {
            if let Some(Err(error)) = self.judge.take().map(Judge::finish) {
                log::warn!("{error}");
            }
            Ok(())
        })
    }
}
