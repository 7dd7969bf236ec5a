//! One label for each image. Images are decoded anew for each batch.

use std::path::PathBuf;

use rayon::prelude::*;
use rushlight::data::Rng;
use rushlight::{Device, IGNORED_LABEL, Result, StepOutput, Tensor};
use rushlight_models::random::random;
use rushlight_models::{ImageClassifier, ImagePreprocessor, ModelConfig};
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::classify::{measure_classes, predict_class};
use crate::data::{Entry, images};
use crate::{
    Content, Defaults, Evaluation, Event, Examples, Loss, Objective, PassRows, Reader, Start, Task,
    Unit,
};

/// The task `classify` on images, which are cropped and flipped at random in training.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClassifyImages {
    pub(super) top_k: Option<usize>,
}

/// The files of images, with their classes.
pub struct Images {
    preprocessor: ImagePreprocessor,
    files: Vec<Entry>,
    /// Each file's. Images that are to be labelled have none.
    classes: Vec<usize>,
    names: Vec<String>,
    /// Each file's.
    checksums: Vec<u64>,
}

/// The images of one pass.
pub struct ImageBatch {
    pixels: Pixels,
    /// Each one's class, or `IGNORED_LABEL`.
    labels: Tensor,
}

enum Pixels {
    Given(Tensor),
    /// Of this shape, which the step draws on the device.
    Noise([usize; 4]),
}

impl ImageBatch {
    /// For a benchmark.
    pub(crate) fn of_noise(
        [height, width]: [usize; 2],
        classes: Vec<i64>,
        device: &Device,
    ) -> Self {
        let rows = classes.len();
        Self {
            pixels: Pixels::Noise([rows, 3, height, width]),
            labels: Tensor::from_vec(classes, [rows], device),
        }
    }
}

impl StepOutput for ImageBatch {
    fn tensors<'a>(&'a self, tensors: &mut Vec<&'a Tensor>) {
        if let Pixels::Given(images) = &self.pixels {
            tensors.push(images);
        }
        tensors.push(&self.labels);
    }
}

impl Objective for ClassifyImages {
    type Data = Images;
    type Model = ImageClassifier;
    type Batch = ImageBatch;

    fn read(&mut self, reader: &mut Reader<'_>) -> Result<Images> {
        let preprocessor = reader.image_preprocessor()?.clone();
        let (files, mut classes) = (images::find(&reader.listing, reader.reading)?, Vec::new());
        if reader.has_answers() {
            let (labels, indices) = images::labels(&files)?;
            let layout = &format!("{} images in {} classes", files.len(), labels.len());
            (reader.on_event)(Event::Reading {
                path: &reader.listing.path,
                layout,
                task: Task::Classify,
            });
            let of_labels = reader.classes(&labels, files.len(), Task::Classify)?;
            classes.extend(indices.into_iter().map(|label| of_labels[label]));
        }
        let checksums = images::check(&files, &preprocessor, reader.on_event)?;
        let names = reader.config()?.label_names().to_vec();
        Ok(Images { preprocessor, files, classes, names, checksums })
    }

    fn model(&self, start: &Start<'_>) -> Result<ImageClassifier> {
        start.pretrained()
    }

    /// Filler would enter batch norm's statistics, so a short batch stays short. Batch norm needs
    /// two rows, though: a lone image is doubled, which leaves its statistics as they are, and an
    /// empty share takes two images of the data.
    fn collate(&self, data: &Images, pass: &PassRows, device: &Device) -> Result<ImageBatch> {
        let rows = &Vec::from_iter(pass.rows())[..];
        let shown = match rows {
            [] => &[0, data.count() - 1],
            &[only] => &[only; 2][..],
            _ => rows,
        };
        let read = |&row: &usize| {
            let (preprocessor, path) = (&data.preprocessor, &data.files[row].stored);
            match pass.seed {
                Some(seed) => {
                    preprocessor.read_augmented(path, &mut Rng::new(random(seed, row as u64)))
                }
                None => preprocessor.read(path),
            }
        };
        let pixels = shown.par_iter().map(read).collect::<Result<Vec<_>>>()?.concat();
        let label = |at| {
            rows.get(at).and_then(|&row| data.class(row)).map_or(IGNORED_LABEL, |it| it as i64)
        };
        let [height, width] = data.preprocessor.size();
        Ok(ImageBatch {
            pixels: Pixels::Given(Tensor::from_vec(
                pixels,
                [shown.len(), 3, height, width],
                device,
            )),
            labels: Tensor::from_vec(
                Vec::from_iter((0..shown.len()).map(label)),
                [shown.len()],
                device,
            ),
        })
    }

    fn loss(&self, model: &ImageClassifier, batch: &ImageBatch) -> Loss {
        let logits = match &batch.pixels {
            Pixels::Given(images) => model.forward(images),
            Pixels::Noise(shape) => model.forward(&Tensor::randn(shape, model.device())),
        };
        Loss::of_classes(&logits, &batch.labels, self.top_k.unwrap_or(1))
    }

    fn measure(
        &self,
        data: &Images,
        outputs: &[(usize, Vec<f32>)],
        evaluation: &mut Evaluation,
    ) -> Result<()> {
        measure_classes(data, outputs, evaluation);
        Ok(())
    }

    fn predict(&self, data: &Images, _: usize, outputs: &[f32]) -> Result<Map<String, Value>> {
        Ok(predict_class(&data.names, outputs, self.top_k))
    }

    fn defaults(&self, config: Option<&ModelConfig>) -> Defaults {
        // Batch norm leaves the scale of a ResNet's weights free, and in some it is too large for
        // a ViT's rate to move them.
        let is_resnet = config.is_some_and(|it| it.describe()["model_type"] == "resnet");
        Defaults { lr: if is_resnet { 5e-4 } else { 1e-4 }, ..Defaults::default() }
    }
}

impl Examples for Images {
    fn count(&self) -> usize {
        self.files.len()
    }

    fn unit(&self) -> Unit {
        Unit::Images
    }

    fn label_names(&self) -> &[String] {
        &self.names
    }

    fn class(&self, row: usize) -> Option<usize> {
        self.classes.get(row).copied()
    }

    fn content(&self, row: usize) -> Content {
        Content::Image(self.files[row].path.clone())
    }

    fn inputs(&self, row: usize, _: bool) -> Vec<u64> {
        vec![self.checksums[row]]
    }

    fn path(&self, row: usize) -> Option<PathBuf> {
        Some(self.files[row].path.clone())
    }

    fn fingerprint(&self) -> Option<Value> {
        let classes: Vec<_> =
            self.classes.iter().flat_map(|&class| (class as u32).to_le_bytes()).collect();
        let checksums = Vec::from_iter(self.checksums.iter().flat_map(|sum| sum.to_le_bytes()));
        Some(
            json!({"rows": self.count(), "checksum": xxh3_64(&checksums), "classes": xxh3_64(&classes), "preprocessing": self.preprocessor.describe()}),
        )
    }
}
