//! Reads all of a run's data, and settles its objective, its model's config and its defaults.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;

use rushlight::{DType, Result};
use rushlight_models::{ModelConfig, ModelFiles, ModelKind};
use serde_json::json;

use super::subset::Subset;
use super::{Recipe, Set, check_trainable, for_training, fp8_layers, split};
use crate::data::{HubName, Listing, Prompt, Sets, Source, Summing, Use, check_sources};
use crate::errors::{cannot, invalid};
use crate::objective::erased::{AnyObjective, erase};
use crate::objective::{Preprocessor, Pretrained, Role};
use crate::objectives::Grpo;
use crate::passes::check_rows;
use crate::{Content, Event, Examples, Reader, Reading, Task, TrainSettings};

/// A run's data as its files hold it.
pub(crate) struct Unsplit {
    objective: Arc<dyn AnyObjective>,
    /// A built-in objective has one.
    task: Option<Task>,
    pub pretrained: Option<Pretrained>,
    pub data: Subset,
    validation: Option<Subset>,
    /// The files that the validation rows come from, if they are chats or completions.
    chats: Option<Source>,
}

/// The data of a run, and the config of its model. A model of the user's own has none.
pub(crate) struct Setup {
    pub task: Option<Task>,
    pub config: Option<ModelConfig>,
    pub preprocessor: Option<Preprocessor>,
    pub training: Set,
    pub validation: Option<Set>,
    /// The validation prompts that the model answers.
    pub prompts: Vec<Prompt>,
    pub recipe: Recipe,
    pub dtype: DType,
    /// If the model learns answers: whether they are in a chat template.
    pub is_templated: Option<bool>,
}

impl Unsplit {
    /// Without an `objective`, it takes the one that suits the model and the data. It reads no weights.
    pub fn read(
        objective: Option<Box<dyn AnyObjective>>,
        files: Option<&ModelFiles>,
        settings: &TrainSettings,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Self> {
        let reading = &Reading { is_graded: settings.grading.is_on(), ..settings.reading.clone() };
        let batch = settings.conditions.batch;
        check_rows(batch.unwrap_or(1), 1)?;
        let mut pretrained = load_pretrained(files, settings)?;
        let has_classes = pretrained.as_ref().is_some_and(|it| !it.is_for_language(reading));
        let (training, validation) = listings(settings, has_classes, on_event)?;

        let mut reader =
            Reader::new(pretrained.as_mut(), reading, (training, Role::Training), batch, on_event);
        let (mut objective, task) = match objective {
            Some(own) => (own, None),
            None => {
                let files = files.expect("a built-in objective has a Hugging Face model");
                let (task, objective) = built_in(&mut reader, files, settings)?;
                (objective, Some(task))
            }
        };
        let data = read_set(&mut *objective, &mut reader)?;
        let task = reader.task.or(task);
        let validation = match validation {
            Some(listing) => {
                (reader.listing, reader.role) = (listing, Role::Evaluation);
                (reader.checksum, reader.chats) = (None, None);
                Some(read_set(&mut *objective, &mut reader)?)
            }
            None => None,
        };
        let chats = reader.chats;
        Ok(Self { objective: objective.into(), task, pretrained, data, validation, chats })
    }

    /// Holds out the validation rows, for a run in `dtype`.
    pub fn split(
        self,
        settings: &TrainSettings,
        dtype: DType,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Setup> {
        let Self { objective, task, pretrained, data, validation, chats } = self;
        let (training, validation) = split::parts(data, validation, settings)?;
        let defaults = objective.defaults(pretrained.as_ref().map(|it| &it.config));
        let seq = pretrained.as_ref().and_then(|it| it.seq);
        let recipe = Recipe::new(settings, &defaults, seq, training.count());
        if training.preferences().is_some_and(|it| it.crosses())
            && recipe.rows.min(training.count()) < 2
        {
            return Err(invalid(
                "KTO compares each answer with the others of its step, so a step needs two rows; raise --batch, or add rows",
            ));
        }
        let set = |rows| Set {
            objective: objective.clone(),
            rows,
            step_rows: recipe.rows.min(training.count()),
        };
        let (validation, training) = (validation.map(set), set(training.clone()));
        let mut setup = Setup {
            task,
            config: None,
            preprocessor: None,
            training,
            validation,
            prompts: Vec::new(),
            recipe,
            dtype,
            is_templated: None,
        };
        if let Some(Pretrained { config, preprocessor, is_templated, .. }) = pretrained {
            let has_answers = setup.training.rows.chats().is_some() || !setup.training.has_loss();
            setup.config = Some(config_to_train(config, &preprocessor, &setup, settings));
            (setup.preprocessor, setup.is_templated) =
                (Some(preprocessor), has_answers.then_some(is_templated));
        }
        setup.prompts = setup.read_prompts(chats.as_ref(), settings, on_event)?;
        Ok(setup)
    }
}

/// The task that suits the settings, the model and the data, and its objective.
fn built_in(
    reader: &mut Reader<'_>,
    files: &ModelFiles,
    settings: &TrainSettings,
) -> Result<(Task, Box<dyn AnyObjective>)> {
    let guidance = &settings.guidance;
    reader.task = guidance.task(settings.reading.task).filter(|task| task.takes_any_text());
    let task = reader.find_task()?;
    settings.grading.check_task(task)?;
    guidance.check(task)?;
    if task == Task::Grpo {
        return Ok((task, erase(Grpo::new(settings)?)));
    }
    if settings.shaping.generations.is_some() {
        return Err(invalid(format_args!(
            "--generations is for --task grpo, and the task is {task}"
        )));
    }
    Ok((task, task.objective((files, reader.config()?), guidance, None)?))
}

/// Fails at once if the run could not train the model.
fn load_pretrained(
    files: Option<&ModelFiles>,
    settings: &TrainSettings,
) -> Result<Option<Pretrained>> {
    let (fitting, lora) = (&settings.fitting, settings.fitting.adapters());
    if lora.is_none()
        && (fitting.lora_alpha.or(fitting.lora_dropout).is_some()
            || !fitting.lora_targets.is_empty())
    {
        return Err(invalid(
            "--lora-alpha, --lora-dropout and --lora-targets need --lora, or a run with LoRA to resume",
        ));
    }
    if settings.habits.no_merge && lora.is_none() {
        return Err(invalid("--no-merge needs --lora, or the run would save nothing"));
    }
    let Some(files) = files else {
        if lora.is_some() || fitting.bits.is_some() || fitting.recompute {
            return Err(invalid("--lora, --bits and --recompute need a Hugging Face model"));
        }
        return Ok(None);
    };
    if lora.is_some() && files.rests_on_checkpoint() {
        let problem = "an adapter's base would be a checkpoint, which its run may delete and peft cannot load";
        if settings.habits.no_merge {
            return Err(invalid(format_args!(
                "{problem}; leave out --no-merge, or finish that run"
            )));
        }
        log::warn!("{problem}; use this run's model/");
    }
    let pretrained = Pretrained::load(files, &settings.reading, settings.shaping.seq)?;
    // Writing answers would widen each weight for every token, and an earlier adapter may be merged in.
    let holds_fp8 =
        settings.computing.is_fp8() && !settings.grading.is_on() && files.adapter_base().is_none();
    let config =
        pretrained.config.four_bits(fitting.bits.is_some()).fp8_layers(fp8_layers(holds_fp8));
    if settings.shaping.from_scratch && config.is_multimodal() {
        return Err(invalid(
            "--from-scratch would save a multimodal model without its towers; give a folder whose config.json is its text_config",
        ));
    }
    check_trainable(&config, lora.as_ref())?;
    Ok(Some(Pretrained { config, ..pretrained }))
}

/// The files to train on, and any to validate on. With `has_classes`, a folder may be a class.
fn listings(
    settings: &TrainSettings,
    has_classes: bool,
    on_event: &mut dyn FnMut(Event<'_>),
) -> Result<(Listing, Option<Listing>)> {
    if settings.reading.is_version_1 {
        let given =
            settings.val_data.as_deref().map(|path| Listing::of(path, false)).transpose()?;
        return Ok((Listing::of(&settings.data()?, false)?, given));
    }
    let reading = &settings.reading;
    settings.data()?;
    check_sources(settings.data.iter().chain(&settings.val_data), reading)?;
    let mut given = match settings.val_data.as_deref().map(|name| (name, HubName::of(name))) {
        Some((name, Some(hub))) => {
            Some(hub.sets(name, Use::Validation, reading, on_event)?.training)
        }
        Some((path, None)) => Some(Sets::of(&Listing::of(path, true)?, has_classes).into_all()),
        None => None,
    };
    let validates = given.is_none() && settings.val_fraction.is_none();
    let mut sources = Vec::new();
    for name in &settings.data {
        let sets = match HubName::of(name) {
            Some(hub) => hub.sets(name, Use::Training { validates }, reading, on_event)?,
            None => Sets::of(&Listing::of(name, true)?, has_classes),
        };
        sets.require_training()?;
        sources.push(sets);
    }
    // The sets of only some sources would say nothing of the others.
    let has_own = validates && sources.iter().all(|sets| !sets.validation.entries.is_empty());
    for (name, sets) in settings.data.iter().zip(&mut sources) {
        let (was_divided, trained) = (sets.is_divided(), sets.training.entries.len());
        match &mut given {
            Some(given) => sets.validate_on(given),
            None if has_own => {}
            None => sets.validate_on_none(),
        }
        let is_told = HubName::of(name).is_some() && sets.test.entries.is_empty();
        if (was_divided && !is_told) || sets.training.entries.len() < trained {
            on_event(Event::Remark { path: name, remark: &sets.describe("validation on") });
        }
    }
    let (training, own): (Vec<_>, Vec<_>) =
        sources.into_iter().map(|sets| (sets.training, sets.validation)).unzip();
    Ok((Listing::joined(training), given.or_else(|| has_own.then(|| Listing::joined(own)))))
}

fn read_set(objective: &mut dyn AnyObjective, reader: &mut Reader<'_>) -> Result<Subset> {
    let all = objective.read(reader)?;
    if all.count() == 0 {
        return Err(invalid(format_args!("{} has no rows", reader.path().display())));
    }
    let fingerprint = match (all.fingerprint(), reader.checksum) {
        (Some(own), _) => own,
        (None, Some(checksum)) => json!({"rows": all.count(), "checksum": checksum}),
        (None, None) => json!({"rows": all.count(), "checksum": checksum_of_files(reader)?}),
    };
    Ok(Subset::whole(all, fingerprint))
}

fn checksum_of_files(reader: &Reader<'_>) -> Result<u64> {
    let mut sum = Summing::new(io::sink());
    for path in reader.files().filter(|path| path.is_file()) {
        let added = File::open(path).and_then(|mut file| io::copy(&mut file, &mut sum));
        added
            .and_then(|bytes| sum.write_all(&bytes.to_le_bytes()))
            .map_err(|error| cannot("read", path, error))?;
    }
    Ok(sum.checksum.digest())
}

fn config_to_train(
    config: ModelConfig,
    preprocessor: &Preprocessor,
    setup: &Setup,
    settings: &TrainSettings,
) -> ModelConfig {
    let lora = settings.fitting.adapters();
    let mut config = for_training(config, lora.as_ref(), setup.dtype);
    if let Some(probability) = setup.recipe.dropout {
        config = config.dropout(probability);
    }
    // A run of version 1 began without such rows, so its checkpoints have none.
    if let Some(tokenizer) = preprocessor.tokenizer()
        && lora.is_some()
        && config.kind() == ModelKind::CausalLm
        && !settings.reading.is_version_1
    {
        config = config.learn_tokens(tokenizer, tokens(&*setup.training));
    }
    config
}

/// Each id of each row, and whether it is scored.
fn tokens(examples: &dyn Examples) -> impl Iterator<Item = (u32, bool)> {
    (0..examples.count()).flat_map(|row| match examples.content(row) {
        Content::Tokens(tokens) => tokens,
        _ => Vec::new(),
    })
}
