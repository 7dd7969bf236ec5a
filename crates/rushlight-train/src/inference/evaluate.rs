//! A model's loss and measures on data.

use std::sync::Arc;

use rushlight::{DType, Device, Result};
use rushlight_models::ModelFiles;

use super::EvalSettings;
use super::questions::Questions;
use super::trial::{Test, Trial};
use crate::data::Picked;
use crate::errors::{F16_RANGE, invalid};
use crate::grading::Judge;
use crate::objective::Role;
use crate::scorer::Scorer;
use crate::{Evaluation, Event, Task};

/// Loads a model and scores the data as training would. With a grader, a language model also answers each
/// prompt, and the measures are `grade` and `cut_off`. The loss is then NaN, unless the grader is a built-in one and
/// each row has an answer to score.
pub fn evaluate(
    model: &ModelFiles,
    settings: &EvalSettings,
    device: &Device,
    mut on_event: impl FnMut(Event<'_>),
) -> Result<Evaluation> {
    let grading = &settings.grading;
    grading.check()?;
    let mut trial = Trial::open(Role::Evaluation, model, settings, &mut on_event)?;
    if !grading.is_on() {
        trial.notice_preferences(settings)?;
        return score(&trial.load(model, settings, device, &mut on_event)?, &mut on_event);
    }
    grading.check_task(trial.task)?;
    if settings.reference.is_some() || settings.guidance.beta.is_some() {
        return Err(invalid("a grader uses neither --reference nor --beta; evaluate twice"));
    }
    let mut questions = Questions::read(trial, settings, Picked::Filled, &mut on_event)?;
    grading.check_prompts(&questions.prompts)?;
    let judge = Judge::start(grading, Arc::default())?;
    // What only a grader reads would be refused as unused in a row to score.
    let has_loss = grading.grader.is_some()
        && questions.prompts.iter().all(|it| it.has_answer_turn)
        && settings.reading.task.is_none_or(|task| !task.is_of_preferences() && task != Task::Grpo);
    let (mut evaluation, grades) = if has_loss {
        let test = questions.trial.load(model, settings, device, &mut |_| {})?;
        let writer = test.model.as_own().expect("it writes text");
        (score(&test, &mut on_event)?, questions.grade(writer, judge, &mut on_event)?)
    } else {
        (
            Evaluation::without_loss(questions.prompts.len()),
            questions.grade(&questions.load_model(model, device)?, judge, &mut on_event)?,
        )
    };
    grades.add_to(&mut evaluation);
    Ok(evaluation)
}

fn score(
    Test { model, set, batch, dtype }: &Test,
    on_event: &mut dyn FnMut(Event<'_>),
) -> Result<Evaluation> {
    let rows = Vec::from_iter(0..set.count());
    let mut report = |done| on_event(Event::Evaluating { done, total: rows.len() });
    let scorer = Scorer::new(model, set, &rows, *batch, *dtype);
    let evaluation = scorer.score(&rows, &mut report)?.evaluation(set, &rows)?;
    if !evaluation.loss.is_finite() {
        let cause = match *dtype {
            DType::F16 => F16_RANGE,
            _ => "the model's weights are damaged, or its training diverged",
        };
        return Err(invalid(format_args!("the loss is not finite; {cause}")));
    }
    Ok(evaluation)
}
