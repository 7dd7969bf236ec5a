//! What the trainer needs of a model, whatever its task.

use std::path::Path;

use rushlight::nn::{Module, Stateful, Visitor};
use rushlight::{DType, Device, Result, Tensor};
use rushlight_models::{
    CausalLm, ImageClassifier, ModelConfig, ModelFiles, ModelKind, TextClassifier,
};
use serde_json::{Value, json};

use super::batch::{Input, Pixels};
use super::{Batch, Content, Preprocessor};
use crate::run_folder::RunFolder;

pub(crate) enum Network {
    Language(CausalLm),
    Texts(TextClassifier),
    Images(ImageClassifier),
}

pub(crate) struct Model {
    pub network: Network,
    /// Only a model that will be saved needs it.
    pub preprocessor: Option<Preprocessor>,
    /// If it learns answers: the start of a row, up to its first.
    pub first_prompt: Option<Vec<u32>>,
    pub is_chat_tuned: bool,
    /// With LoRA, the parameters that are trained.
    adapter: Option<Box<dyn Stateful + Send + Sync>>,
}

impl Module for Model {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.base().visit(visitor);
    }
}

impl Network {
    fn new(config: &ModelConfig, weights: Option<&ModelFiles>, device: &Device) -> Result<Self> {
        Ok(match (config.kind(), weights) {
            (ModelKind::CausalLm, Some(files)) => {
                Self::Language(CausalLm::load(config, files, device)?)
            }
            (ModelKind::CausalLm, None) => Self::Language(CausalLm::new(config, device)?),
            (ModelKind::ImageClassifier, Some(files)) => {
                Self::Images(ImageClassifier::load(config, files, device)?)
            }
            (ModelKind::ImageClassifier, None) => {
                Self::Images(ImageClassifier::new(config, device)?)
            }
            (_, Some(files)) => Self::Texts(TextClassifier::load(config, files, device)?),
            (_, None) => Self::Texts(TextClassifier::new(config, device)?),
        })
    }
}

impl Model {
    /// Without `weights`, they are random.
    pub fn new(
        config: &ModelConfig,
        weights: Option<&ModelFiles>,
        device: &Device,
    ) -> Result<Self> {
        let network = Network::new(config, weights, device)?;
        Ok(Self {
            network,
            preprocessor: None,
            first_prompt: None,
            is_chat_tuned: false,
            adapter: None,
        })
    }

    /// Leaves the frozen weights out of checkpoints, and saves the adapter beside the merged model.
    pub fn keep_adapter_apart(&mut self) -> Result<()> {
        self.adapter = Some(Box::new(self.base().trainable()?));
        Ok(())
    }

    /// Has the model saved so that it ends its answers as `example` does, and with the chat
    /// template if the data `is_templated`.
    pub fn learn_answers(&mut self, example: Content, is_templated: bool) {
        let (Some(Preprocessor::Tokenizer(tokenizer)), Content::Tokens(tokens)) =
            (&mut self.preprocessor, example)
        else {
            return;
        };
        if is_templated {
            tokenizer.mark_chat_tuned();
        } else if let Some(&(end, _)) = tokens.last() {
            tokenizer.mark_tuned_to_end_with(end);
        }
        self.is_chat_tuned = is_templated;
        self.first_prompt =
            Some(tokens.iter().map_while(|&(id, scored)| (!scored).then_some(id)).collect());
    }

    fn base(&self) -> &rushlight_models::Model {
        match &self.network {
            Network::Language(model) => model,
            Network::Texts(model) => model,
            Network::Images(model) => model,
        }
    }

    pub fn device(&self) -> &Device {
        self.base().device()
    }

    pub fn config(&self) -> &ModelConfig {
        self.base().config()
    }

    /// The logits of each of the batch's labels.
    pub fn logits(&self, batch: &Batch) -> Tensor {
        match (&self.network, &batch.input) {
            (Network::Language(model), Input::Tokens(tokens)) => model.logits(tokens),
            (Network::Texts(model), Input::Tokens(tokens)) => model.forward(tokens),
            (Network::Images(model), Input::Images(Pixels::Given(images), _)) => {
                model.forward(images)
            }
            (Network::Images(model), Input::Images(Pixels::Noise(shape), _)) => {
                model.forward(&Tensor::randn(shape, self.device()))
            }
            _ => unreachable!("the data was read for this model"),
        }
    }

    /// The sum of the losses of a batch's scored items.
    pub fn summed_loss(&self, batch: &Batch) -> Tensor {
        match (&self.network, &batch.input) {
            (Network::Language(model), Input::Tokens(tokens)) => model.summed_loss(tokens),
            _ => self.logits(batch).cross_entropy_per_label(&batch.labels()).sum(),
        }
    }

    /// The weight that takes the most memory to compute for saving, if any is computed.
    pub fn largest_saved_work(&self) -> Result<Option<Tensor>> {
        self.base().largest_saved_work()
    }

    /// A classifier's labels.
    pub fn classes(&self) -> Option<&[String]> {
        super::recipe::is_classifier(self.config()).then(|| self.config().label_names())
    }

    /// How many parameters are not frozen.
    pub fn trainable(&self) -> Result<usize> {
        self.base().trainable()?.num_parameters()
    }

    /// The part that training changes, which is what a checkpoint holds.
    pub fn changing(&self) -> &dyn Stateful {
        self.adapter.as_deref().map_or(self, |adapter| adapter)
    }

    /// What tells this starting model from others.
    pub fn describe(&self) -> Value {
        json!({"config": self.config().describe(), "weights_checksum": self.base().loaded_checksum()})
    }

    /// Writes the run's results. The model comes last, since it marks the run as finished.
    pub fn save(&self, folder: &RunFolder, no_merge: bool) -> Result<()> {
        let save = |is_adapter, staging: &Path| match (&self.network, &self.preprocessor) {
            (Network::Images(model), Some(Preprocessor::Images(preprocessor))) if is_adapter => {
                model.save_adapter(preprocessor, staging)
            }
            (Network::Images(model), Some(Preprocessor::Images(preprocessor))) => {
                model.save(preprocessor, staging)
            }
            (_, Some(Preprocessor::Tokenizer(tokenizer))) if is_adapter => {
                self.base().save_adapter(tokenizer, staging)
            }
            (_, Some(Preprocessor::Tokenizer(tokenizer))) => self.base().save(tokenizer, staging),
            _ => unreachable!("a run's model has its own kind of preprocessor"),
        };
        if self.adapter.is_some() {
            folder.replace_adapter(|staging| save(true, staging))?;
        }
        if folder.gets_model(no_merge) {
            folder.replace_model(|staging| save(false, staging))?;
        }
        Ok(())
    }

    /// Takes the weights that [`save`](Self::save) wrote to the folder `result`.
    pub fn reload(&mut self, start: &ModelFiles, result: &Path, dtype: DType) -> Result<()> {
        let files = start.related(result)?;
        let config = ModelConfig::load(&files)?.weights_dtype(dtype);
        self.network = Network::new(&config, Some(&files), self.device())?;
        Ok(())
    }
}
