//! Image classifiers: what their families share, and the reading of images for them.

mod classifier;
mod decode;
mod orientation;
mod preprocessor;
mod resample;

pub use classifier::ImageClassifier;
pub use preprocessor::ImagePreprocessor;

/// Red, green and blue.
pub(crate) const CHANNELS: usize = 3;
