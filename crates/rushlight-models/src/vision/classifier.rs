//! A model that gives an image one of a list of labels.

use rushlight::{Device, Result, Tensor};

use super::CHANNELS;
use crate::architecture::Network;
use crate::model::wraps_model;
use crate::{Model, ModelConfig, ModelFiles, ModelKind};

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

wraps_model!(ImageClassifier, ModelKind::ImageClassifier);

impl ImageClassifier {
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
}
