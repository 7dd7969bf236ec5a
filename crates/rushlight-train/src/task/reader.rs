//! Reads data as the rows that a given model takes.

use std::path::Path;

use rushlight::Result;
use rushlight_models::{ImagePreprocessor, ModelConfig, ModelFiles, ModelKind, Tokenizer};

use super::Examples;
use super::chats::Chats;
use super::images::Images;
use super::recipe::{self, check_rows, check_shape, is_classifier};
use super::texts::Texts;
use super::windows::Windows;
use crate::data::labels::{self, Label};
use crate::data::{Encoding, Listing, Purpose, Source, images, tokenize};
use crate::errors::invalid;
use crate::{Event, Reading, Task, TrainSettings};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// The data decides a classifier's labels.
    Training,
    Evaluation,
    /// The data has no labels.
    Prediction,
}

pub(crate) enum Data {
    Text(Windows),
    Chats(Box<dyn Examples>),
    Labelled(Box<dyn Examples>),
}

impl Data {
    pub fn examples(&self) -> &dyn Examples {
        match self {
            Self::Text(windows) => windows,
            Self::Chats(rows) | Self::Labelled(rows) => &**rows,
        }
    }

    pub fn whole(self) -> Box<dyn Examples> {
        match self {
            Self::Text(windows) => Box::new(windows),
            Self::Chats(rows) | Self::Labelled(rows) => rows,
        }
    }
}

/// What turns a file's content into a model's input.
pub(crate) enum Preprocessor {
    Tokenizer(Box<Tokenizer>),
    Images(ImagePreprocessor),
}

impl Preprocessor {
    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        if let Self::Tokenizer(tokenizer) = self { Some(tokenizer) } else { None }
    }
}

pub(crate) struct Reader<'a> {
    pub config: ModelConfig,
    pub preprocessor: Preprocessor,
    reading: &'a Reading,
    /// Rows in a batch.
    pub batch: usize,
    /// The most tokens in a row. The first data that is read settles a default.
    pub seq: Option<usize>,
    is_seq_given: bool,
    /// Whether any of the data so far went through the chat template.
    pub is_templated: bool,
}

impl<'a> Reader<'a> {
    /// Fails at once if the run could not train the model.
    pub fn for_run(files: &ModelFiles, settings: &'a TrainSettings) -> Result<Self> {
        let mut reader = Self::new(files, &settings.reading, settings.batch, settings.seq)?;
        reader.config = reader.config.four_bits(settings.four_bits);
        super::check_trainable(&reader.config, settings.lora.as_ref())?;
        if settings.no_merge() && settings.lora.is_none() {
            return Err(invalid("--no-merge needs --lora, or the run would save nothing"));
        }
        Ok(reader)
    }

    pub fn new(
        files: &ModelFiles,
        reading: &'a Reading,
        batch: Option<usize>,
        seq: Option<usize>,
    ) -> Result<Self> {
        let config = ModelConfig::load(files)?;
        let batch = batch.unwrap_or_else(|| recipe::default_batch(&config));
        check_rows(batch, 1)?;
        check_suits(reading, &config)?;
        let preprocessor = if config.kind() == ModelKind::ImageClassifier {
            if seq.is_some() || !reading.columns.is_empty() {
                return Err(invalid("the model reads images, so it takes no --seq and no column"));
            }
            Preprocessor::Images(ImagePreprocessor::load(files, &config)?)
        } else {
            check_shape(1, seq, 1, &config)?;
            Preprocessor::Tokenizer(Box::new(tokenizer(files, reading)?))
        };
        Ok(Self {
            config,
            preprocessor,
            reading,
            batch,
            seq,
            is_seq_given: seq.is_some(),
            is_templated: false,
        })
    }

    pub fn is_classifier(&self) -> bool {
        is_classifier(&self.config)
    }

    pub fn is_version_1(&self) -> bool {
        self.reading.is_version_1
    }

    pub fn list(&self, path: &Path) -> Result<Listing> {
        Listing::of(path, !self.is_version_1())
    }

    pub fn read(
        &mut self,
        files: &Listing,
        role: Role,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Data> {
        let path = &*files.path;
        let tokenizer = match &self.preprocessor {
            Preprocessor::Tokenizer(tokenizer) => tokenizer,
            Preprocessor::Images(images) => {
                return self.read_images(images.clone(), files, role, on_event);
            }
        };
        let purpose = match role {
            _ if !is_classifier(&self.config) => Purpose::Language,
            Role::Prediction => Purpose::Predict,
            _ => Purpose::Classify,
        };
        let mut source = Source::open(files, self.reading, purpose)?;
        if purpose == Purpose::Language {
            source.notice_rendered(tokenizer)?;
        }
        let (task, layout) = (source.task(), source.describe());
        if let Some(asked) = self.reading.task.filter(|&asked| asked != task) {
            return Err(invalid(format_args!(
                "{} holds {layout}, which does not suit --task {asked}",
                path.display()
            )));
        }
        on_event(Event::Reading { path, layout: &layout, task });
        let (context, is_chats) =
            (self.config.context_length(), matches!(task, Task::Chat | Task::Completion));
        let default_seq =
            if task == Task::Text { recipe::WINDOW_SEQ.min(context) } else { context };
        let seq = *self.seq.get_or_insert(default_seq);
        check_rows(self.batch, if task == Task::Text { seq } else { 1 })?;
        // A classifier gives every text a label, if only from its start.
        let may_cut = self.is_seq_given || seq < context || !is_chats;
        let encoding = match tokenizer.eos_token() {
            _ if task != Task::Text => Encoding::Rows { seq, may_cut },
            Some(end) => Encoding::Documents { end },
            None => {
                return Err(invalid(
                    "the model's tokenizer has no eos_token to end a document with; name one in tokenizer_config.json",
                ));
            }
        };
        let store = tokenize(&source, tokenizer, encoding, on_event)?;
        self.is_templated |= store.summary.is_templated;
        self.config.check_tokens(&[store.summary.largest_id])?;
        Ok(if is_chats {
            Data::Chats(Box::new(Chats { store }))
        } else if let Encoding::Documents { end } = encoding {
            if store.summary.tokens < 2 {
                let path = path.display();
                return Err(invalid(format_args!(
                    "the model's tokenizer finds no tokens in {path}; give other text"
                )));
            }
            Data::Text(Windows::new(store, seq, end))
        } else {
            let classes = self.classes(&store.summary.labels, store.summary.rows, path, role)?;
            Data::Labelled(Box::new(Texts { store, classes, files: source.text_files() }))
        })
    }

    fn read_images(
        &mut self,
        preprocessor: ImagePreprocessor,
        listing: &Listing,
        role: Role,
        on_event: &mut dyn FnMut(Event<'_>),
    ) -> Result<Data> {
        let (files, mut classes) = (images::find(listing, self.reading)?, Vec::new());
        if role != Role::Prediction {
            let (path, (labels, indices)) = (&listing.path, images::labels(&files)?);
            on_event(Event::Reading {
                path,
                layout: &format!("{} images in {} classes", files.len(), labels.len()),
                task: Task::Classify,
            });
            let of_labels = self.classes(&labels, files.len(), path, role)?;
            classes.extend(indices.into_iter().map(|label| of_labels[label]));
        }
        let checksums = images::check(&files, &preprocessor, on_event)?;
        Ok(Data::Labelled(Box::new(Images { preprocessor, files, classes, checksums })))
    }

    /// The model's class for each of the data's labels.
    fn classes(
        &mut self,
        labels: &[Label],
        rows: usize,
        path: &Path,
        role: Role,
    ) -> Result<Vec<usize>> {
        if role == Role::Training {
            self.config = self.config.clone().labels(labels::classes(labels, path, self.reading)?);
            let (path, labels) = (path.display(), self.config.label_names().len());
            if labels > rows / 2 {
                log::warn!(
                    "{path} has {labels} labels for only {rows} examples, which is too few to learn them from"
                );
            }
        }
        labels::indices(labels, self.config.label_names())
    }
}

fn check_suits(reading: &Reading, config: &ModelConfig) -> Result<()> {
    let problem = match (is_classifier(config), reading.task) {
        (true, Some(task)) if task != Task::Classify => {
            format!("the model is a classifier, and --task {task} needs a language model")
        }
        (true, _) if reading.chat_template.is_some() => {
            "the model is a classifier, and takes no --chat-template".into()
        }
        (false, Some(Task::Classify)) => {
            "the model is a language model; --task classify needs an encoder such as BERT".into()
        }
        _ => return Ok(()),
    };
    Err(invalid(problem))
}

fn tokenizer(files: &ModelFiles, reading: &Reading) -> Result<Tokenizer> {
    let mut tokenizer = Tokenizer::load(files)?;
    if let Some(template) = &reading.chat_template {
        tokenizer.use_chat_template(template)?;
    }
    if let Some(day) = &reading.date {
        tokenizer.set_chat_date(day);
    }
    Ok(tokenizer)
}
