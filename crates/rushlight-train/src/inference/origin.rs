//! What a model is measured against in `eval`, where the settings leave that to its run.

use std::path::Path;

use rushlight::nn::Lora;
use rushlight::{Device, Result};
use rushlight_models::{ModelConfig, ModelFiles, Tokenizer};
use serde_json::Value;

use super::EvalSettings;
use crate::errors::invalid;
use crate::objective::Pretrained;
use crate::scorer::Scorer;
use crate::task::{Model, Set};
use crate::{Event, Guidance, StoredRun, Task};

/// A model that is evaluated, with the run that made it.
pub(super) struct Origin<'a> {
    task: Task,
    files: &'a ModelFiles,
    settings: &'a EvalSettings,
    /// It is read only for a task that has a reference or a teacher.
    run: Option<StoredRun>,
}

impl<'a> Origin<'a> {
    pub fn read(task: Task, files: &'a ModelFiles, settings: &'a EvalSettings) -> Result<Self> {
        let is_guided = task.is_of_preferences() || task == Task::Distill;
        let run = if is_guided { StoredRun::of_model(files.name())? } else { None };
        Ok(Self { task, files, settings, run })
    }

    /// The given guidance, with what it leaves unsaid from the run.
    pub fn guidance(&self) -> Result<Guidance> {
        let mut guidance = self.settings.guidance.clone();
        if let Some(run) = &self.run {
            let stored = run.guidance();
            if self.task != Task::Distill {
                guidance.beta = guidance.beta.or(stored.beta.filter(|&beta| beta > 0.0));
            } else if guidance.teacher.is_none() {
                guidance.teacher.clone_from(&stored.teacher);
                guidance.teacher_bits = guidance.teacher_bits.or(stored.teacher_bits);
            }
        }
        if self.settings.reference.is_some() && !self.task.is_of_preferences() {
            return Err(invalid("--reference is for preferences, and the data holds none"));
        }
        guidance.check(self.task)?;
        Ok(guidance)
    }

    /// Has the reference of the `tuned` model score the rows of `set`, if those are preferences. It is
    /// gone from the device again before that model loads.
    pub fn score_reference(
        &self,
        set: &Set,
        tuned: &Pretrained,
        device: &Device,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<()> {
        let Some((data, tokenizer)) = set.rows.preferences().zip(tuned.preprocessor.tokenizer())
        else {
            return Ok(());
        };
        let &Self { files, settings, .. } = self;
        let (name, start) = match (settings.reference.as_deref(), &self.run) {
            (Some(given), _) => (given, &Value::Null),
            (None, Some(run)) => (run.reference()?, run.start()),
            (None, None) => {
                (files.adapter_base().ok_or_else(|| unknown(files.name()))?, &Value::Null)
            }
        };
        if settings.four_bits && files.adapter_base().is_none() {
            log::warn!(
                "the two models are rounded to four bits each by itself, and the rewards include that; leave out --bits, or give an adapter"
            );
        }
        let is_rounded = settings.four_bits
            || start["config"]["bits"] == 4
            || tuned.config.describe()["bits"] == 4;
        on_event(Event::Remark {
            path: name,
            remark: "the reference, to which rewards are relative",
        });
        let files = files.open_other(name)?;
        if let Some((id, _)) = Tokenizer::load(&files)?.first_difference(tokenizer) {
            return Err(invalid(format_args!(
                "the reference {} has other tokens than the model, the first at the id {id}",
                name.display()
            )));
        }
        let dtype = settings.dtype_on(device);
        let mut config = ModelConfig::load(&files)?.weights_dtype(dtype).four_bits(is_rounded);
        // An adapter that the run went on with was not merged either.
        if let Some(rank) = files.adapter_base().and(start["config"]["lora"]["rank"].as_u64()) {
            config = config.lora(Lora::new(rank as usize));
        }
        let model = Model::new(&set.objective, Some(&config), Some(&files), dtype, device)?;
        check_unchanged([start, &model.describe()], name, "--reference")?;
        let (set, rows) = (set.with_all(data.for_reference()), Vec::from_iter(0..set.count()));
        let mut report = |done| on_event(Event::Scoring { done, total: rows.len() });
        let scorer = Scorer::new(&model, &set, &rows, set.step_rows, dtype);
        scorer.infer(&rows, &mut report, |row, outputs| data.keep_scores(row, &outputs))?;
        device.release_scratch();
        Ok(())
    }

    /// Fails if the teacher of `model` was taken from the run, and has changed since.
    pub fn check_teacher(&self, model: &Model) -> Result<()> {
        if self.task == Task::Distill
            && self.settings.guidance.teacher.is_none()
            && let Some(run) = &self.run
            && let Some(name) = &run.guidance().teacher
        {
            let now = model.describe();
            let teachers = [run.start(), &now].map(|it| &it["guide"]["teacher"]);
            check_unchanged(teachers, name, "--teacher")?;
        }
        Ok(())
    }
}

/// Compares the descriptions of the model `name` that a run has stored and that it has now.
fn check_unchanged(descriptions: [&Value; 2], name: &Path, flag: &str) -> Result<()> {
    let [then, now] = descriptions.map(|it| &it["weights_checksum"]);
    if then.is_null() || then == now {
        return Ok(());
    }
    Err(invalid(format_args!(
        "{} has other weights than when the run started; name a copy of those with {flag}",
        name.display()
    )))
}

fn unknown(model: &Path) -> rushlight::Error {
    invalid(format_args!(
        "the rewards of preferences say how a model differs from the one that it started as, and {} is in no run's folder; name that one with --reference, or get the plain loss of the better answers with --response-column",
        model.display()
    ))
}
