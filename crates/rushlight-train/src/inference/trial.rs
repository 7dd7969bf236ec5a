//! A trained model, and the data to try it on.

use std::path::PathBuf;
use std::sync::Arc;

use rushlight::{DType, Device, Result};
use rushlight_models::{ModelConfig, ModelFiles, ModelKind};

use super::EvalSettings;
use super::origin::Origin;
use crate::data::{Asked, HubName, Listing, Purpose, Sets, Source, Use, check_sources};
use crate::errors::{invalid, require_positive};
use crate::objective::erased::AnyObjective;
use crate::objective::{Pretrained, Role};
use crate::passes::check_rows;
use crate::task::{Model, Set};
use crate::{Event, Reader, Task};

/// A model to evaluate or to predict with, and its data.
pub(super) struct Test {
    pub model: Model,
    pub set: Set,
    /// The rows whose tokens bound a pass.
    pub batch: usize,
    pub dtype: DType,
}

/// The same before the data and the weights are read.
pub(super) struct Trial {
    role: Role,
    pub pretrained: Pretrained,
    pub data: Listing,
    pub task: Task,
    /// The data, if it has been opened already. A pipe can be opened only once.
    pub opened: Option<Source>,
}

impl Trial {
    pub fn open(
        role: Role,
        files: &ModelFiles,
        settings: &EvalSettings,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        let reading = &settings.reading;
        check_rows(settings.batch.unwrap_or(1), 1)?;
        let pretrained = Pretrained::load(files, reading, settings.seq)?;
        let task = trained_task(&pretrained.config, settings.guidance.task(reading.task))?;
        if settings.data.is_empty() {
            return Err(invalid("there is no --data"));
        }
        check_sources(&settings.data, reading)?;
        let list = |name: &PathBuf| {
            if let Some(hub) = HubName::of(name) {
                return Ok(hub.sets(name, Use::Test, reading, on_event)?.training);
            }
            let all = Listing::of(name, true)?;
            if role != Role::Evaluation {
                return Ok(all);
            }
            let sets = Sets::of(&all, !task.is_of_language()).for_evaluation(all);
            if !sets.test.entries.is_empty() {
                on_event(Event::Remark { path: name, remark: &sets.describe("evaluating on") });
            }
            Ok(sets.validation)
        };
        let data = Listing::joined(settings.data.iter().map(list).collect::<Result<_>>()?);
        Ok(Self { role, pretrained, data, task, opened: None })
    }

    /// Takes the task from a language model's data, if that holds preferences and none was asked for.
    pub fn notice_preferences(&mut self, settings: &EvalSettings) -> Result<()> {
        if self.task == Task::Text && settings.reading.task.is_none() {
            let asked = Asked { may_prefer: true, ..Purpose::Language.into() };
            let source = self.opened.insert(Source::open(&self.data, &settings.reading, asked)?);
            if source.task().is_of_preferences() {
                self.task = source.task();
            }
        }
        Ok(())
    }

    pub fn load(
        &mut self,
        files: &ModelFiles,
        settings: &EvalSettings,
        device: &Device,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Test> {
        let (role, task, pretrained) = (self.role, self.task, &mut self.pretrained);
        let top_k = if role == Role::Prediction { settings.sampling.top_k } else { None };
        require_positive(&[("top_k", top_k.unwrap_or(1))])?;
        if top_k.is_some() && !matches!(task, Task::Classify | Task::MultiLabel) {
            return Err(invalid(format_args!(
                "--top-k lists a classifier's labels, and the model's task is {task}"
            )));
        }
        let origin = Origin::read(task, files, settings)?;
        let guidance = origin.guidance()?;
        let mut objective = task.objective((files, &pretrained.config), &guidance, top_k)?;
        let mut reader = Reader::new(
            Some(pretrained),
            &settings.reading,
            (self.data.clone(), role),
            settings.batch,
            on_event,
        );
        (reader.opened, reader.task) = (self.opened.take(), Some(task));
        let all = objective.read(&mut reader)?;
        drop(reader);
        let (objective, dtype) =
            (Arc::<dyn AnyObjective>::from(objective), settings.dtype_on(device));
        let config = pretrained.config.clone().weights_dtype(dtype).four_bits(settings.four_bits);
        let batch = settings.batch.unwrap_or_else(|| objective.defaults(Some(&config)).batch);
        let set = Set::whole(objective, all, batch);
        origin.score_reference(&set, pretrained, device, on_event)?;
        let model = Model::new(&set.objective, Some(&config), Some(files), dtype, device)?;
        origin.check_teacher(&model)?;
        Ok(Test { model, set, batch, dtype })
    }
}

/// The task that was `asked` for, or else that of the model's head. Any model of texts can embed.
fn trained_task(config: &ModelConfig, asked: Option<Task>) -> Result<Task> {
    let is_language = config.kind() == ModelKind::CausalLm;
    let problem = match (asked, Task::of_head(config)) {
        (Some(Task::Embed), _) => return Ok(Task::Embed),
        (asked, Some(head)) if asked.is_none_or(|asked| asked == head) => return Ok(head),
        (Some(asked), Some(head)) => {
            format!("the model was trained for --task {head}, not for --task {asked}")
        }
        (asked, _) if is_language && asked.is_none_or(Task::is_of_language) => {
            let is_own = |task: &Task| task.is_of_preferences() || task.takes_any_text();
            return Ok(asked.filter(is_own).unwrap_or(Task::Text));
        }
        _ => "the model has no labels yet; train it on labelled data, and give the run's folder"
            .into(),
    };
    Err(invalid(problem))
}
