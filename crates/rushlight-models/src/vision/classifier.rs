//! A model that gives an image one of a list of labels.

use std::path::Path;

use rushlight::nn::Module;
use rushlight::{Device, Result, Tensor};

use super::CHANNELS;
use crate::architecture::Network;
use crate::model::wraps_model;
use crate::{ImagePreprocessor, Model, ModelConfig, ModelFiles, ModelKind};

/// The network of an [`ImageClassifier`].
pub trait ImageNetwork: Module + Send + Sync {
    /// The logits `[images, labels]`.
    fn logits(&self, images: &Tensor) -> Tensor;
}

/// ResNet or ViT, with a classification head.
///
/// ```no_run
/// use rushlight::{Device, Tensor};
/// use rushlight_models::{ImageClassifier, ImagePreprocessor, ModelConfig, ModelFiles};
///
/// let device = Device::best()?;
/// let files = ModelFiles::open("microsoft/resnet-50", |_download| {})?;
/// let config = ModelConfig::load(&files)?;
/// let preprocessor = ImagePreprocessor::load(&files, &config)?;
/// let model = ImageClassifier::load(&config, &files, &device)?;
///
/// let [height, width] = preprocessor.size();
/// let image = Tensor::from_vec(preprocessor.read("cat.jpg")?, [1, 3, height, width], &device);
/// let label = model.forward(&image).argmax(1, false).item::<i64>()?;
/// println!("{}", config.label_names()[label as usize]);
/// # Ok::<(), rushlight::Error>(())
/// ```
pub struct ImageClassifier {
    model: Model,
}

wraps_model!(ImageClassifier);

impl ImageClassifier {
    /// Builds a model in training mode, with random weights of the spread that `transformers` uses.
    pub fn new(config: &ModelConfig, device: &Device) -> Result<Self> {
        Ok(Self { model: Model::random(ModelKind::ImageClassifier, config, device)? })
    }

    /// Loads a model and leaves it in eval mode. If the config has been given
    /// [`labels`](ModelConfig::labels) that the files have no head for, the head is random.
    pub fn load(config: &ModelConfig, files: &ModelFiles, device: &Device) -> Result<Self> {
        Ok(Self { model: Model::pretrained(ModelKind::ImageClassifier, config, files, device)? })
    }

    /// The logits `[images, labels]` of `[images, 3, height, width]`, in the order of
    /// [`ModelConfig::label_names`].
    ///
    /// # Panics
    ///
    /// If the images have another shape, or a size that a ViT was not made for.
    #[track_caller]
    pub fn forward(&self, images: &Tensor) -> Tensor {
        let (shape, size) = (images.shape(), self.config().image_size());
        assert!(
            matches!(shape, [_, CHANNELS, _, _]),
            "images have the shape [count, {CHANNELS}, height, width], not {shape:?}"
        );
        if let Some(size) = size {
            assert!(shape[2..] == size, "the images are {shape:?}, but the model reads {size:?}");
        }
        let Network::Images(network) = &self.network else { unreachable!("its kind was checked") };
        self.compute(|| network.logits(images))
    }

    /// As [`Model::save`], with the preprocessor in the place of a tokenizer.
    pub fn save(&self, preprocessor: &ImagePreprocessor, folder: impl AsRef<Path>) -> Result<()> {
        let mut files = self.config().saved_files(None);
        files.push(preprocessor.saved_file());
        self.save_with(files, folder.as_ref())
    }

    /// As [`Model::save_adapter`], with the preprocessor in the place of a tokenizer.
    pub fn save_adapter(
        &self,
        preprocessor: &ImagePreprocessor,
        folder: impl AsRef<Path>,
    ) -> Result<()> {
        self.save_adapter_with(vec![preprocessor.saved_file()], folder.as_ref())
    }
}
