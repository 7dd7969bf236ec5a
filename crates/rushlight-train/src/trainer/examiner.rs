//! A run's whole evaluation: the validation loss, and with a grader the grades of the model's answers.

use std::sync::atomic::Ordering;

use rushlight::Result;
use serde::{Deserialize, Serialize};

use super::Job;
use super::selection::Evaluated;
use crate::Event;
use crate::answer::Answer;
use crate::grading::{Grades, Judge};
use crate::task::{SHOWN_PROMPTS, Set};

/// Why an evaluation was given up. All ranks know it, so they can still save the step.
#[derive(Deserialize, Serialize)]
pub(super) enum Halt {
    Interrupted,
    Failed(String),
}

/// All ranks call its methods together.
pub(super) struct Examiner<'a> {
    job: &'a Job<'a>,
    /// Rank 0 starts it for the first evaluation.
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
    ) -> Result<std::result::Result<Evaluated, Halt>> {
        let job = self.job;
        let mut evaluation = job.evaluate(set, on_event)?;
        // Weights whose loss is not finite can choose no token.
        if !job.settings.grading.is_on() || !evaluation.loss.is_finite() {
            return Ok(Ok(Evaluated { step, evaluation, answers: Vec::new() }));
        }
        let answers = match job.answers_to_grade(on_event)? {
            Ok(answers) => answers,
            Err(halt) => return Ok(Err(halt)),
        };
        // The signal that interrupts a run may have ended its grader too.
        let halt = |error: rushlight::Error| match job.settings.interrupt.load(Ordering::Relaxed) {
            true => Halt::Interrupted,
            false => Halt::Failed(error.to_string()),
        };
        let graded = job.ranks.on_first(|| Ok(self.grade(&answers).map_err(halt)))?;
        Ok(graded.map(|grades| {
            grades.add_to(&mut evaluation);
            let answers = answers.into_iter().take(SHOWN_PROMPTS).map(|it| it.text).collect();
            Evaluated { step, evaluation, answers }
        }))
    }

    fn grade(&mut self, answers: &[Answer]) -> Result<Grades> {
        let (settings, prompts) = (self.job.settings, &self.job.prompts);
        let judge = match &mut self.judge {
            Some(judge) => judge,
            none => none.insert(Judge::start(&settings.grading, settings.interrupt.clone())?),
        };
        let mut grades = Grades::default();
        for (prompt, answer) in prompts.iter().zip(answers) {
            judge.grade(prompt, answer, &mut grades)?;
        }
        prompts.last().map_or(Ok(()), |last| judge.check_silence(last))?;
        Ok(grades)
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
