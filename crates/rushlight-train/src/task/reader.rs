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
use crate::data::{Encoding, Layout, Listing, Purpose, Source, images, tokenize};
use crate::errors::invalid;
use crate::{Event, Reading};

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
    /// Rows in one forward pass.
    pub batch: usize,
    /// The most tokens in a row. The first data that is read settles a default.
    pub seq: Option<usize>,
}

impl<'a> Reader<'a> {
    pub fn new(
        files: &ModelFiles,
        reading: &'a Reading,
        batch: Option<usize>,
        seq: Option<usize>,
    ) -> Result<Self> {
        let config = ModelConfig::load(files)?;
        let batch = batch.unwrap_or_else(|| recipe::default_batch(&config));
        let preprocessor = if config.kind() == ModelKind::ImageClassifier {
            if seq.is_some() || !reading.columns.is_empty() {
                return Err(invalid("the model reads images, so it takes no --seq and no column"));
            }
            check_rows(batch, 1)?;
            Preprocessor::Images(ImagePreprocessor::load(files, &config)?)
        } else {
            check_shape(batch, seq, 1, &config)?;
            Preprocessor::Tokenizer(Box::new(Tokenizer::load(files)?))
        };
        Ok(Self { config, preprocessor, reading, batch, seq })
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
        let source = Source::open(files, self.reading, purpose)?;
        on_event(Event::Reading { path, layout: &source.describe() });
        let is_chats = matches!(source.layout(), Some(Layout::Chat { .. }));
        let is_text = purpose == Purpose::Language && !is_chats;
        let default_seq = if is_text { recipe::WINDOW_SEQ } else { recipe::ROW_SEQ };
        let seq = *self.seq.insert(check_shape(self.batch, self.seq, default_seq, &self.config)?);
        let encoding = match tokenizer.eos_token() {
            _ if !is_text => Encoding::Rows { seq },
            Some(end) => Encoding::Documents { end },
            None => {
                return Err(invalid(
                    "the model's tokenizer has no eos_token to end a document with; name one in tokenizer_config.json",
                ));
            }
        };
        let store = tokenize(&source, tokenizer, encoding, on_event)?;
        self.config.check_tokens(&[store.summary.largest_id])?;
        Ok(if is_chats {
            Data::Chats(Box::new(Chats { store, seq }))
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
