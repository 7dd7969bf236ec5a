//! The Hugging Face model that data is read for, without its weights.

use rushlight::Result;
use rushlight_models::{
    ImagePreprocessor, InputFiles, ModelConfig, ModelFiles, ModelKind, Tokenizer,
};

use crate::errors::invalid;
use crate::passes::check_shape;
use crate::{Reading, Task};

/// What turns a file's content into a model's input.
pub(crate) enum Preprocessor {
    Tokenizer(Box<Tokenizer>),
    Images(ImagePreprocessor),
}

impl Preprocessor {
    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        if let Self::Tokenizer(tokenizer) = self { Some(tokenizer) } else { None }
    }

    pub fn files(&self) -> InputFiles<'_> {
        match self {
            Self::Tokenizer(tokenizer) => InputFiles::Tokenizer(tokenizer),
            Self::Images(images) => InputFiles::Images(images),
        }
    }
}

pub(crate) struct Pretrained {
    pub config: ModelConfig,
    pub preprocessor: Preprocessor,
    /// The most tokens in a row. The first data that is read settles a default.
    pub seq: Option<usize>,
    pub is_seq_given: bool,
    /// Whether any of the data so far went through the chat template.
    pub is_templated: bool,
}

impl Pretrained {
    pub fn load(files: &ModelFiles, reading: &Reading, seq: Option<usize>) -> Result<Self> {
        let config = ModelConfig::load(files)?;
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
        Ok(Self { config, preprocessor, seq, is_seq_given: seq.is_some(), is_templated: false })
    }

    /// Whether it is to predict tokens, as far as that is known before the data is read.
    pub fn is_for_language(&self, reading: &Reading) -> bool {
        reading.task.map_or(self.config.kind() == ModelKind::CausalLm, Task::is_of_language)
    }
}

fn check_suits(reading: &Reading, config: &ModelConfig) -> Result<()> {
    let kind = config.kind();
    let problem = match reading.task {
        Some(task) if task.is_of_language() && !config.is_decoder() => {
            format!("the model is a classifier, and --task {task} needs a language model")
        }
        Some(task) if kind == ModelKind::ImageClassifier && task != Task::Classify => {
            format!("the model reads images, which only --task classify takes, not --task {task}")
        }
        Some(Task::Tag) if config.is_decoder() => {
            "the model is a language model; --task tag needs an encoder such as BERT".into()
        }
        task if reading.chat_template.is_some()
            && !task.map_or(kind == ModelKind::CausalLm, Task::is_of_language) =>
        {
            "the model is a classifier, and takes no --chat-template".into()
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
