//! What an objective reads its data through.

use std::path::Path;

use rushlight::Result;
use rushlight_models::{ImagePreprocessor, ModelConfig, ModelKind, Problem, Tokenizer};

use super::{Preprocessor, Pretrained};
use crate::data::labels::{self, Label};
use crate::data::{Asked, Encoding, Listing, Purpose, Source, Store, tokenize};
use crate::errors::invalid;
use crate::{Event, Reading, Record, Task};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// The data decides the model's head.
    Training,
    Evaluation,
    /// The data has no labels.
    Prediction,
}

/// The files of one data set, and the model that they are read for.
pub struct Reader<'a> {
    pub(crate) pretrained: Option<&'a mut Pretrained>,
    pub(crate) reading: &'a Reading,
    pub(crate) listing: Listing,
    pub(crate) on_event: &'a mut dyn FnMut(Event<'_>),
    /// Rows in a batch, if that is given.
    pub(crate) batch: Option<usize>,
    pub(crate) role: Role,
    /// What was opened to find the task. A pipe can be opened only once.
    pub(crate) opened: Option<Source>,
    /// The chats or completions that were read, whose prompts a run may answer.
    pub(crate) chats: Option<Source>,
    /// That of the training data, once it is known.
    pub(crate) task: Option<Task>,
    /// Of the tables that were read as they stand.
    pub(crate) checksum: Option<u64>,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(
        pretrained: Option<&'a mut Pretrained>,
        reading: &'a Reading,
        (listing, role): (Listing, Role),
        batch: Option<usize>,
        on_event: &'a mut dyn FnMut(Event<'_>),
    ) -> Self {
        Self {
            pretrained,
            reading,
            listing,
            on_event,
            batch,
            role,
            opened: None,
            chats: None,
            task: None,
            checksum: None,
        }
    }

    /// The file or the folder that the user gave.
    pub fn path(&self) -> &Path {
        &self.listing.path
    }

    /// The files to read of it, without those of other sets, and with archives unpacked.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.listing.entries.iter().map(|entry| &*entry.stored)
    }

    /// Whether this is the data to train on, which is read first.
    pub fn is_training(&self) -> bool {
        self.role == Role::Training
    }

    /// What `parse` makes of each row of the tables, in any format that the command reads. Each table
    /// must have `columns`.
    pub fn rows<T>(
        &mut self,
        columns: &[&str],
        parse: impl FnMut(&Record<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let columns = columns.iter().map(|&name| name.to_owned()).collect();
        let source = Source::open(
            &self.listing,
            self.reading,
            Asked { columns, ..Purpose::Labelled.into() },
        )?;
        self.checksum = Some(source.checksum());
        source.rows(parse)
    }

    /// The config of the run's Hugging Face model.
    pub fn config(&self) -> Result<&ModelConfig> {
        Ok(&self.pretrained()?.config)
    }

    /// Its tokenizer.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.pretrained()?.preprocessor.tokenizer().ok_or_else(reads_images)
    }

    /// Gives it [the head of another kind](ModelConfig::with_kind).
    pub fn use_head(&mut self, kind: ModelKind) -> Result<()> {
        let config = &mut self.pretrained_mut()?.config;
        *config = config.clone().with_kind(kind)?;
        Ok(())
    }

    /// Gives its head these [labels](ModelConfig::labels).
    pub fn use_labels(&mut self, names: Vec<String>, problem: Problem) -> Result<()> {
        let config = &mut self.pretrained_mut()?.config;
        *config = config.clone().labels(names).problem(problem);
        Ok(())
    }

    fn pretrained(&self) -> Result<&Pretrained> {
        self.pretrained.as_deref().ok_or_else(needs_pretrained)
    }

    fn pretrained_mut(&mut self) -> Result<&mut Pretrained> {
        self.pretrained.as_deref_mut().ok_or_else(needs_pretrained)
    }

    pub(crate) fn tokenizer_mut(&mut self) -> Result<&mut Tokenizer> {
        match &mut self.pretrained_mut()?.preprocessor {
            Preprocessor::Tokenizer(tokenizer) => Ok(tokenizer),
            Preprocessor::Images(_) => Err(reads_images()),
        }
    }

    pub(crate) fn image_preprocessor(&self) -> Result<&ImagePreprocessor> {
        match &self.pretrained()?.preprocessor {
            Preprocessor::Images(preprocessor) => Ok(preprocessor),
            Preprocessor::Tokenizer(_) => Err(invalid("the model reads texts, not images")),
        }
    }

    pub(crate) fn has_answers(&self) -> bool {
        self.role != Role::Prediction
    }

    /// The most tokens in a row, and whether the user gave that. The first data settles the default.
    pub(crate) fn seq(&mut self, default: usize) -> Result<(usize, bool)> {
        let pretrained = self.pretrained_mut()?;
        Ok((*pretrained.seq.get_or_insert(default), pretrained.is_seq_given))
    }

    /// The task that follows from the settings, the model and the columns of the training data.
    pub(crate) fn find_task(&mut self) -> Result<Task> {
        if let Some(task) = self.task {
            return Ok(task);
        }
        let (config, task) = (self.config()?, self.reading.task);
        if config.kind() == ModelKind::ImageClassifier {
            return Ok(Task::Classify);
        }
        let is_language = self.pretrained()?.is_for_language(self.reading);
        let purpose = if is_language { Purpose::Language } else { Purpose::Labelled };
        let may_switch = task.is_none() && !self.reading.is_version_1;
        let (head, may_prefer) = (Task::of_head(config), may_switch && is_language);
        let asked = Asked { task, head, may_switch, may_prefer, ..purpose.into() };
        Ok(self.opened.insert(Source::open(&self.listing, self.reading, asked)?).task())
    }

    /// The files as rows for `task`, or with `None` for any task of a language model.
    pub(crate) fn source(&mut self, task: Option<Task>) -> Result<Source> {
        let purpose = match (task, self.role) {
            _ if task.is_none_or(Task::is_of_language) => Purpose::Language,
            (_, Role::Prediction) => Purpose::Predict,
            _ => Purpose::Labelled,
        };
        let mut source = match self.opened.take() {
            Some(source) => source,
            None => {
                let asked =
                    Asked { task, is_answering: task == Some(Task::Grpo), ..purpose.into() };
                Source::open(&self.listing, self.reading, asked)?
            }
        };
        if purpose == Purpose::Language && task != Some(Task::Grpo) {
            source.notice_rendered(self.tokenizer()?)?;
        }
        let (found, layout, path) = (source.task(), source.describe(), &*self.listing.path);
        let asked = task.or(self.reading.task).filter(|asked| !asked.takes_any_text());
        if let Some(asked) = asked.filter(|&asked| asked != found) {
            let path = path.display();
            return Err(invalid(format_args!(
                "{path} holds {layout}, which does not suit --task {asked}"
            )));
        }
        let task = self.task.filter(|task| task.takes_any_text()).unwrap_or(found);
        (self.on_event)(Event::Reading { path, layout: &layout, task });
        self.task.get_or_insert(found);
        if matches!(found, Task::Classify | Task::MultiLabel | Task::Regress) {
            self.settle_pairs(source.has_pairs(), &layout)?;
        }
        Ok(source)
    }

    /// A model that learned from pairs gets pairs, and no other does, unless the user names the columns.
    fn settle_pairs(&mut self, has_pairs: bool, layout: &str) -> Result<()> {
        let is_named = self.reading.columns.text.is_some() || self.reading.columns.pair.is_some();
        if self.is_training() {
            let config = &mut self.pretrained_mut()?.config;
            *config = config.clone().pairs(has_pairs);
        } else if self.config()?.reads_pairs() == Some(!has_pairs) && !is_named {
            let (path, learned) =
                (self.path().display(), if has_pairs { "single texts" } else { "pairs" });
            return Err(invalid(format_args!(
                "{path} holds {layout}, but the model learned from {learned}; say what it should read with --text-column, and any second text with --pair-column"
            )));
        }
        Ok(())
    }

    pub(crate) fn tokenize(&mut self, source: &Source, encoding: Encoding) -> Result<Store> {
        let pretrained = self.pretrained.as_deref_mut().ok_or_else(needs_pretrained)?;
        let tokenizer = pretrained.preprocessor.tokenizer().ok_or_else(reads_images)?;
        let store = tokenize(source, tokenizer, encoding, self.on_event)?;
        pretrained.is_templated |= store.summary.is_templated;
        pretrained.config.check_tokens(&[store.summary.largest_id])?;
        Ok(store)
    }

    /// Notes whether prompts that were read without a store went through the chat template.
    pub(crate) fn note_templated(&mut self, is_templated: bool) -> Result<()> {
        self.pretrained_mut()?.is_templated |= is_templated;
        Ok(())
    }

    /// The model's class for each of the `labels` that so many `rows` have.
    pub(crate) fn classes(
        &mut self,
        labels: &[Label],
        rows: usize,
        task: Task,
    ) -> Result<Vec<usize>> {
        if self.is_training() {
            let (config, path) = (self.config()?, self.path());
            // A little data often lacks some of the labels of a head that it is to improve.
            let has_all = task != Task::Classify
                && Task::of_head(config) == Some(task)
                && labels::indices(labels, config.label_names()).is_ok();
            let names = if has_all {
                config.label_names().to_vec()
            } else {
                labels::classes(labels, path, self.reading, task)?
            };
            if task == Task::Classify && names.len() > rows / 2 {
                let (path, labels) = (path.display(), names.len());
                log::warn!(
                    "{path} has {labels} labels for only {rows} examples, which is too few to learn them from"
                );
            }
            self.use_labels(
                names,
                if task == Task::MultiLabel { Problem::SeveralLabels } else { Problem::OneLabel },
            )?;
        }
        labels::indices(labels, self.config()?.label_names())
    }
}

fn needs_pretrained() -> rushlight::Error {
    invalid("the objective needs a Hugging Face model")
}

fn reads_images() -> rushlight::Error {
    invalid("the model reads images, not texts")
}
