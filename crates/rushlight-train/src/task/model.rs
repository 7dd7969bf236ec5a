//! What the trainer needs of a model, whatever its task.

use std::any::Any;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use rushlight::nn::{Module, StateDict, Stateful, Visitor};
use rushlight::{DType, Device, Result, Tensor};
use rushlight_models::{ModelCard, ModelConfig, ModelFiles, Tokenizer};
use serde_json::{Value, json};

use super::Batch;
use crate::errors::cannot;
use crate::objective::Preprocessor;
use crate::objective::erased::AnyObjective;
use crate::run_folder::RunFolder;
use crate::{Content, Loss, Start, Trainable};

/// Where a model of the user's own is saved, in its folder.
const OWN_WEIGHTS: &str = "model.safetensors";

pub(crate) struct Model {
    pub objective: Arc<dyn AnyObjective>,
    pub network: Box<dyn Trainable>,
    device: Device,
    /// Only a Hugging Face model that will be saved needs it.
    pub preprocessor: Option<Preprocessor>,
    /// If it learns answers: the start of a row, up to its first.
    pub first_prompt: Option<Vec<u32>>,
    pub is_chat_tuned: bool,
    /// With LoRA, the parameters that are trained.
    adapter: Option<Box<dyn Stateful + Send + Sync>>,
}

impl Module for Model {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.network.visit(visitor);
    }
}

impl Model {
    /// Without `weights`, they are random.
    pub fn new(
        objective: &Arc<dyn AnyObjective>,
        config: Option<&ModelConfig>,
        weights: Option<&ModelFiles>,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        Ok(Self {
            network: objective.model(&Start { device, config, weights, dtype })?,
            objective: objective.clone(),
            device: device.clone(),
            preprocessor: None,
            first_prompt: None,
            is_chat_tuned: false,
            adapter: None,
        })
    }

    #[cfg(test)]
    pub fn of_language(
        config: &ModelConfig,
        weights: Option<&ModelFiles>,
        device: &Device,
    ) -> Result<Self> {
        let objective = crate::objective::erased::erase(crate::objectives::Language).into();
        Self::new(&objective, Some(config), weights, DType::F32, device)
    }

    /// Leaves the frozen weights out of checkpoints, and saves the adapter beside the merged model.
    pub fn keep_adapter_apart(&mut self) -> Result<()> {
        if let Some(model) = self.network.pretrained() {
            self.adapter = Some(Box::new(model.trainable()?));
        }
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
        } else if let Some(&(end, true)) = tokens.last() {
            tokenizer.mark_tuned_to_end_with(end);
        }
        self.is_chat_tuned = is_templated;
        self.first_prompt =
            Some(tokens.iter().map_while(|&(id, scored)| (!scored).then_some(id)).collect());
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// That of a Hugging Face model.
    pub fn config(&self) -> Option<&ModelConfig> {
        self.network.pretrained().map(rushlight_models::Model::config)
    }

    pub fn tokenizer(&self) -> Option<&Tokenizer> {
        self.preprocessor.as_ref()?.tokenizer()
    }

    /// The objective's own type of model, or the language model in that, if it is `M`.
    pub fn as_own<M: Any>(&self) -> Option<&M> {
        let inner = || (self.network.language()? as &dyn Any).downcast_ref();
        (&*self.network as &dyn Any).downcast_ref().or_else(inner)
    }

    pub fn loss(&self, batch: &Batch) -> Loss {
        self.objective.loss(&*self.network, &*batch.input)
    }

    /// The weight that takes the most memory to compute for saving, if any is computed.
    pub fn largest_saved_work(&self) -> Result<Option<Tensor>> {
        self.network.pretrained().map_or(Ok(None), rushlight_models::Model::largest_saved_work)
    }

    /// How many parameters are not frozen.
    pub fn trainable(&self) -> Result<usize> {
        let trained = self.named_parameters()?.into_iter().filter(|(_, it)| it.is_trainable());
        Ok(trained.map(|(_, parameter)| parameter.shape().iter().product::<usize>()).sum())
    }

    /// The elements of the trained parameters that are not sharded.
    pub fn whole_trainable(&self) -> Result<usize> {
        let all = self.named_parameters()?.into_iter().map(|(_, parameter)| parameter);
        let whole = all.filter(|it| it.is_trainable() && it.sharding().is_none());
        Ok(whole.map(|parameter| parameter.own_range().len()).sum())
    }

    /// The part that training changes, which is what a checkpoint holds.
    pub fn changing(&self) -> &dyn Stateful {
        self.adapter.as_deref().map_or(self, |adapter| adapter)
    }

    /// What tells this starting model and its objective from others.
    pub fn describe(&self) -> Value {
        let mut description = match self.network.pretrained() {
            Some(model) => {
                json!({"config": model.config().describe(), "weights_checksum": model.loaded_checksum()})
            }
            None => json!({}),
        };
        for (name, own) in
            [("objective", self.objective.describe()), ("guide", self.network.describe())]
        {
            if !own.is_null() {
                description[name] = own;
            }
        }
        description
    }

    /// A Hugging Face model, with what is saved beside its weights.
    fn to_save(&self) -> Option<(&rushlight_models::Model, &Preprocessor)> {
        self.network.pretrained().zip(self.preprocessor.as_ref())
    }

    /// Writes the run's results. The model comes last, since it marks the run as finished.
    pub fn save(&self, folder: &RunFolder, no_merge: bool, card: Option<&ModelCard>) -> Result<()> {
        let Some((model, preprocessor)) = self.to_save() else {
            return folder.replace_model(card, |staging| {
                fs::create_dir_all(staging).map_err(|error| cannot("create", staging, error))?;
                self.state_dict()?.save(staging.join(OWN_WEIGHTS))
            });
        };
        if self.adapter.is_some() {
            folder.replace_adapter(card, |staging| {
                model.save_adapter(preprocessor.files(), staging)
            })?;
        }
        if folder.gets_model(no_merge) {
            folder.replace_model(card, |staging| model.save(preprocessor.files(), staging))?;
        }
        Ok(())
    }

    /// Gives rank 0 this rank's shares while that is in [`save`](Self::save), which `merges` or not.
    pub fn attend_save(&self, merges: bool) -> Result<()> {
        let Some((model, preprocessor)) = self.to_save() else {
            return Ok(());
        };
        if self.adapter.is_some() {
            model.save_adapter(preprocessor.files(), "")?;
        }
        if merges { model.save(preprocessor.files(), "") } else { Ok(()) }
    }

    /// Whether each rank holds only a share of it.
    pub fn is_sharded(&self) -> bool {
        self.network.pretrained().is_some_and(|model| model.sharding().is_some())
    }

    /// Writes the files that make a checkpoint a model to `folder`, if it is a Hugging Face model.
    pub fn save_without_weights(&self, folder: &Path) -> Result<()> {
        match self.to_save() {
            Some((model, preprocessor)) => model.save_without_weights(preprocessor.files(), folder),
            None => Ok(()),
        }
    }

    /// Takes the weights that [`save`](Self::save) wrote to the folder `result`.
    pub fn reload(
        &mut self,
        start: Option<&ModelFiles>,
        result: &Path,
        dtype: DType,
    ) -> Result<()> {
        let (Some(start), Some(_)) = (start, self.config()) else {
            return self.load_state_dict(&StateDict::read(result.join(OWN_WEIGHTS))?);
        };
        let files = start.related(result)?;
        let config = ModelConfig::load(&files)?.weights_dtype(dtype);
        self.network =
            Self::new(&self.objective, Some(&config), Some(&files), dtype, &self.device)?.network;
        Ok(())
    }
}
