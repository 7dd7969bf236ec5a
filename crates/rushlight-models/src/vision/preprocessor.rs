//! What a model's `preprocessor_config.json` has done to each image.

use std::path::Path;

use image::{RgbImage, imageops};
use rushlight::Result;
use rushlight::data::Rng;
use serde::Deserialize;
use serde_json::{Value, json};

use super::resample::{Filter, resample};
use super::{CHANNELS, decode};
use crate::checks::{lacking, refuse_settings};
use crate::errors::invalid;
use crate::small_file::{SmallFile, pretty};
use crate::{ModelConfig, ModelFiles, ModelKind};

const FILE: &str = "preprocessor_config.json";
const LONGEST_SIDE: u32 = 8192;
/// From this size on, ConvNeXt's preprocessor squeezes an image instead of cropping it.
const UNCROPPED_SIDE: u32 = 384;
/// Bounds on a random crop, which are mild, since a fine-tuning run sees each image only a few times.
const LEAST_AREA: f32 = 0.6;
const MOST_STRETCH: f32 = 4.0 / 3.0;

/// Reads image files, then resizes, crops and normalizes them for an
/// [`ImageClassifier`](crate::ImageClassifier).
///
/// It reads JPEG, PNG and WebP as a viewer shows them: grey, CMYK and 16-bit images become 8-bit
/// colour, what is transparent becomes white, and an EXIF rotation is applied.
#[derive(Clone)]
pub struct ImagePreprocessor {
    resize: Resize,
    filter: Filter,
    /// The height and width that are cut from the centre after that.
    crop: [u32; 2],
    /// For each channel, the factor on a byte's value and the term that is added.
    scaling: [[f32; 2]; CHANNELS],
    file: SmallFile,
}

#[derive(Clone, Copy, Debug)]
enum Resize {
    Exactly([u32; 2]),
    ShortestSide(u32),
}

#[derive(Deserialize)]
struct Settings {
    image_processor_type: Option<String>,
    feature_extractor_type: Option<String>,
    do_resize: Option<bool>,
    size: Option<Size>,
    resample: Option<u8>,
    crop_pct: Option<f64>,
    do_center_crop: Option<bool>,
    crop_size: Option<Size>,
    do_rescale: Option<bool>,
    rescale_factor: Option<f32>,
    do_normalize: Option<bool>,
    image_mean: Option<PerChannel>,
    image_std: Option<PerChannel>,
    do_pad: Option<bool>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(
    untagged,
    expecting = "a size is a number, or has a height and a width, or a shortest_edge"
)]
enum Size {
    Side(u32),
    Pair([u32; 2]),
    Named { height: u32, width: u32 },
    Shortest { shortest_edge: u32 },
}

impl Size {
    fn sides(self) -> [u32; 2] {
        match self {
            Size::Side(side) | Size::Shortest { shortest_edge: side } => [side; 2],
            Size::Pair(sides) => sides,
            Size::Named { height, width } => [height, width],
        }
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "image_mean and image_std are one number or three")]
enum PerChannel {
    All(f32),
    Each([f32; CHANNELS]),
}

/// The classes of `transformers`, which differ in their defaults.
#[derive(Clone, Copy, PartialEq)]
enum Family {
    ConvNext,
    Vit,
    Deit,
}

impl Settings {
    fn family(&self, file: &SmallFile, default: Family) -> Result<Family> {
        let families =
            [("ConvNext", Family::ConvNext), ("ViT", Family::Vit), ("DeiT", Family::Deit)];
        let Some(class) =
            self.image_processor_type.as_ref().or(self.feature_extractor_type.as_ref())
        else {
            return Ok(default);
        };
        let name = class.split("ImageProcessor").flat_map(|it| it.split("FeatureExtractor")).next();
        let known = families.into_iter().find(|(known, _)| Some(*known) == name);
        known.map(|it| it.1).ok_or_else(|| lacking(file, &format!("image_processor_type: {class}")))
    }

    fn geometry(&self, file: &SmallFile, family: Family) -> Result<(Resize, [u32; 2])> {
        let size = self.size.unwrap_or(Size::Side(match family {
            Family::ConvNext => UNCROPPED_SIDE,
            Family::Vit => 224,
            Family::Deit => 256,
        }));
        let (sides @ [side, _], share) = (size.sides(), self.crop_pct.unwrap_or(0.875));
        let (resize, mut crop) = match (family, size) {
            (Family::ConvNext, _) if side < UNCROPPED_SIDE => {
                (Resize::ShortestSide((f64::from(side) / share) as u32), sides)
            }
            (Family::Vit | Family::Deit, Size::Shortest { .. }) => {
                (Resize::ShortestSide(side), [0; 2])
            }
            _ => (Resize::Exactly(sides), sides),
        };
        if self.do_center_crop.unwrap_or(family == Family::Deit) {
            crop = self.crop_size.map_or([224; 2], Size::sides);
        }
        let least = match resize {
            Resize::Exactly(sides) => sides,
            Resize::ShortestSide(side) => [side; 2],
        };
        if (0..2).all(|axis| (1..=least[axis]).contains(&crop[axis]) && least[axis] <= LONGEST_SIDE)
        {
            return Ok((resize, crop));
        }
        let problem = format_args!(
            "size, crop_size and crop_pct must bring all images to one size of 1 to {LONGEST_SIDE} \
             pixels a side, but they scale to {least:?} and crop to {crop:?}"
        );
        Err(invalid(&file.path, problem))
    }

    fn filter(&self, file: &SmallFile, family: Family) -> Result<Filter> {
        match self.resample.unwrap_or(if family == Family::Vit { 2 } else { 3 }) {
            0 => Ok(Filter::Nearest),
            1 => Ok(Filter::Lanczos),
            2 => Ok(Filter::Linear),
            3 => Ok(Filter::Cubic),
            other => Err(lacking(file, &format!("resample: {other}"))),
        }
    }

    fn scaling(&self, file: &SmallFile) -> Result<[[f32; 2]; CHANNELS]> {
        let factor = match self.do_rescale {
            Some(false) => 1.0,
            _ => self.rescale_factor.unwrap_or(1.0 / 255.0),
        };
        let of = |values: Option<PerChannel>, neutral: f32, channel: usize| match values {
            _ if self.do_normalize == Some(false) => neutral,
            None => 0.5,
            Some(PerChannel::All(value)) => value,
            Some(PerChannel::Each(values)) => values[channel],
        };
        let scaling = std::array::from_fn(|channel| {
            let spread = of(self.image_std, 1.0, channel);
            [factor / spread, -of(self.image_mean, 0.0, channel) / spread]
        });
        let is_finite = scaling.as_flattened().iter().all(|value| value.is_finite());
        let problem = "image_std must not be 0, and image_mean and rescale_factor must be finite";
        if is_finite { Ok(scaling) } else { Err(invalid(&file.path, problem)) }
    }
}

impl ImagePreprocessor {
    /// Reads the model's `preprocessor_config.json`. Without one, it is [`ImagePreprocessor::of`].
    pub fn load(files: &ModelFiles, config: &ModelConfig) -> Result<Self> {
        match files.read_optional(FILE)? {
            Some(file) => Self::parse(file, config),
            None => Self::of(config),
        }
    }

    /// The usual preprocessing for a model's architecture: for a ResNet that of ImageNet, at 224
    /// pixels, and for a ViT scaling to its size and to `-1..=1`.
    pub fn of(config: &ModelConfig) -> Result<Self> {
        let settings = match config.image_size() {
            Some([height, width]) => json!({
                "image_processor_type": "ViTImageProcessor",
                "size": {"height": height, "width": width},
            }),
            None => json!({
                "image_processor_type": "ConvNextImageProcessor",
                "size": {"shortest_edge": 224},
                "image_mean": [0.485, 0.456, 0.406],
                "image_std": [0.229, 0.224, 0.225],
            }),
        };
        Self::parse(SmallFile { name: FILE, path: FILE.into(), bytes: pretty(&settings) }, config)
    }

    fn parse(file: SmallFile, config: &ModelConfig) -> Result<Self> {
        config.require_kind(ModelKind::ImageClassifier)?;
        let (settings, fixed): (Settings, _) = (file.json()?, config.image_size());
        refuse_settings(
            &file,
            &[
                ("do_resize: false", settings.do_resize == Some(false)),
                ("do_pad", settings.do_pad == Some(true)),
            ],
        )?;
        let usual = if fixed.is_some() { Family::Vit } else { Family::ConvNext };
        let family = settings.family(&file, usual)?;
        let (resize, crop) = settings.geometry(&file, family)?;
        if let Some(fixed) = fixed.filter(|&fixed| fixed != crop.map(|side| side as usize)) {
            let problem = format_args!(
                "it gives images of {crop:?}, but the model's image_size is {fixed:?}; use the \
                 file that was saved with the model"
            );
            return Err(invalid(&file.path, problem));
        }
        let (filter, scaling) = (settings.filter(&file, family)?, settings.scaling(&file)?);
        Ok(Self { resize, filter, crop, scaling, file })
    }

    /// The height and width of what it gives.
    pub fn size(&self) -> [usize; 2] {
        self.crop.map(|side| side as usize)
    }

    /// What it does, by which two preprocessors can be compared.
    #[doc(hidden)]
    pub fn describe(&self) -> Value {
        let (resize, filter) = (format!("{:?}", self.resize), format!("{:?}", self.filter));
        json!({"resize": resize, "filter": filter, "crop": self.crop, "scaling": self.scaling})
    }

    /// Whether `path` is named like an image that this reads, and is not hidden.
    #[doc(hidden)]
    pub fn is_image_name(path: impl AsRef<Path>) -> bool {
        let is_hidden = |name: &std::ffi::OsStr| name.as_encoded_bytes().starts_with(b".");
        decode::has_known_extension(path.as_ref())
            && !path.as_ref().file_name().is_some_and(is_hidden)
    }

    /// Fails if [`ImagePreprocessor::read`] would, in less time.
    pub fn check(&self, path: impl AsRef<Path>) -> Result<()> {
        decode::decode(path.as_ref()).map(drop)
    }

    /// The values `[3, height, width]` for an image file. One that is damaged or claims over 2²⁷
    /// pixels is an error that names it.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Vec<f32>> {
        Ok(self.prepare(&decode::decode(path.as_ref())?))
    }

    /// As [`read`](Self::read), of a random part of the image, which is mirrored half of the time.
    /// The part has 60% to 100% of the area, and its shape is stretched by up to 4 to 3.
    pub fn read_augmented(&self, path: impl AsRef<Path>, rng: &mut Rng) -> Result<Vec<f32>> {
        let image = decode::decode(path.as_ref())?;
        let area = LEAST_AREA + (1.0 - LEAST_AREA) * rng.uniform();
        let stretch = MOST_STRETCH.powf(2.0 * rng.uniform() - 1.0);
        let mut span = |side: u32, share: f32| {
            let length = ((side as f32 * share.sqrt()).round() as u32).clamp(1, side);
            (rng.below((side - length + 1) as usize) as u32, length)
        };
        let (left, width) = span(image.width(), area * stretch);
        let (top, height) = span(image.height(), area / stretch);
        let mut part = imageops::crop_imm(&image, left, top, width, height).to_image();
        if rng.chance(0.5) {
            imageops::flip_horizontal_in_place(&mut part);
        }
        Ok(self.prepare(&part))
    }

    fn prepare(&self, image: &RgbImage) -> Vec<f32> {
        let own = [image.height(), image.width()].map(u64::from);
        let size = match self.resize {
            Resize::Exactly(sides) => sides.map(u64::from),
            Resize::ShortestSide(side) => own.map(|it| it * u64::from(side) / own[0].min(own[1])),
        };
        let bytes = resample(image, self.filter, size, self.crop);
        let mut values = Vec::with_capacity(bytes.len());
        for (channel, [factor, term]) in self.scaling.into_iter().enumerate() {
            let pixels = bytes.as_chunks::<CHANNELS>().0.iter();
            values.extend(pixels.map(|pixel| f32::from(pixel[channel]) * factor + term));
        }
        values
    }

    pub(crate) fn saved_file(&self) -> (String, Vec<u8>) {
        (self.file.name.to_owned(), self.file.bytes.clone())
    }
}
