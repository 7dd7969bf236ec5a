use std::fs;
use std::path::{Path, PathBuf};

use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder, Luma, Rgb, RgbImage, Rgba, RgbaImage};
use rushlight::Result;
use rushlight::nn::Lora;
use rushlight::prelude::*;
use rushlight::testing::{dry_run, last_plan};
use rushlight_models::testing::{edit_json, save_png, save_tiny_resnet, save_tiny_vit};
use rushlight_models::{ImageClassifier, ImagePreprocessor, ModelConfig, ModelFiles};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

fn open(folder: &Path) -> Result<(ImageClassifier, ImagePreprocessor)> {
    let files = ModelFiles::folder(folder)?;
    let config = ModelConfig::load(&files)?;
    let preprocessor = ImagePreprocessor::load(&files, &config)?;
    Ok((ImageClassifier::load(&config, &files, &Device::cpu()?)?, preprocessor))
}

fn images(device: &Device) -> Tensor {
    device.seed(3);
    Tensor::randn([4, 3, 32, 32], device)
}

#[test]
fn a_trained_model_learns_and_is_the_same_when_saved_and_loaded() -> Result<()> {
    for (save_tiny, batch_norms) in [(save_tiny_resnet as fn(&Path), 8), (save_tiny_vit, 0)] {
        let root = tempdir().unwrap();
        let (first, second) = (root.path().join("first"), root.path().join("second"));
        save_tiny(&first);
        let (model, preprocessor) = open(&first)?;
        let (device, mut optimizer) = (model.device(), AdamW::new(&model)?.lr(0.01));
        let (batch, labels) = (images(device), Tensor::from_vec(vec![0i64, 1, 1, 0], [4], device));
        model.train();
        let mut step = || {
            let loss = model.forward(&batch).cross_entropy(&labels);
            optimizer.step(loss.backward());
            loss
        };
        let losses =
            (0..20).map(|_| device.step(&mut step)?.item::<f32>()).collect::<Result<Vec<_>>>()?;
        assert!(losses[19] < 0.5 * losses[0], "{losses:?}");

        model.save(&preprocessor, &second)?;
        let (loaded, _) = open(&second)?;
        let logits = |model: &ImageClassifier| {
            model.inference(DType::F32, || model.forward(&images(model.device()))).to_vec::<f32>()
        };
        assert_eq!(logits(&loaded)?, logits(&model)?);
        let counts = Vec::from_iter(loaded.tree()?.counters().iter().map(|(_, it)| it.get()));
        assert_eq!(counts, vec![20; batch_norms]);
        let state = |model: &dyn Module| {
            model.tree().map(|tree| tree.buffers().len() + tree.counters().len())
        };
        assert_eq!(state(&loaded.trainable()?)?, state(&model)?);
    }
    Ok(())
}

#[test]
fn a_vits_adapter_has_the_names_that_peft_expects_and_loads_again() -> Result<()> {
    let root = tempdir().unwrap();
    let (base, adapter) = (root.path().join("base"), root.path().join("adapter"));
    save_tiny_vit(&base);
    let with_lora = |folder: &Path| {
        let files = ModelFiles::folder(folder)?;
        ImageClassifier::load(
            &ModelConfig::load(&files)?.lora(Lora::new(2)),
            &files,
            &Device::cpu()?,
        )
    };
    let model = with_lora(&base)?;
    for (_, parameter) in model.trainable()?.named_parameters()? {
        parameter.assign(&Tensor::rand(parameter.shape(), model.device()));
    }
    model.save_adapter(&open(&base)?.1, &adapter)?;
    for file in ["adapter_config.json", "adapter_model.safetensors"] {
        let text = String::from_utf8_lossy(&fs::read(adapter.join(file)).unwrap()).into_owned();
        let has = |name| text.contains(&format!("vit.layers.1.{name}"));
        assert!(["attention.q_proj", "attention.o_proj", "mlp.fc2"].into_iter().all(has), "{file}");
    }
    let logits = |model: &ImageClassifier| model.forward(&images(model.device())).to_vec::<f32>();
    for loaded in [with_lora(&adapter)?, open(&adapter)?.0] {
        assert!(crate::largest_difference(&logits(&loaded)?, &logits(&model)?) < 1e-4);
    }
    Ok(())
}

#[test]
fn lora_is_refused_where_no_layer_takes_it() -> Result<()> {
    let config = ModelConfig::preset("resnet50")?.lora(Lora::new(4));
    let error = ImageClassifier::new(&config, &dry_run()).err().expect("an error").to_string();
    assert!(error.contains("no linear layers for LoRA"), "{error}");
    Ok(())
}

#[test]
fn the_resnet50_step_is_one_lean_plan() -> Result<()> {
    let device = dry_run();
    let model = ImageClassifier::new(&ModelConfig::preset("resnet50")?, &device)?;
    assert_eq!(model.num_parameters()?, 25_557_032);
    let mut optimizer = AdamW::new(&model)?.clip(1.0);
    let images = device.step(|| Tensor::zeros([256, 3, 224, 224], DType::F32, &device))?;
    let labels = device.step(|| Tensor::zeros([256], DType::I64, &device))?;
    device.step(|| {
        let loss = autocast(DType::BF16, || model.forward(&images).cross_entropy(&labels));
        optimizer.step(loss.backward());
    })?;
    let plan = last_plan(&device);
    // Three passes of 53 convolutions and the head, but no gradient of the images.
    assert_eq!(plan.convolutions + plan.matmuls, 3 * 54 - 1);
    assert_eq!((plan.state_copies, plan.fallbacks.len()), (0, 0));
    // Each batch norm stores one tensor in each direction, and each block one more backward.
    let large_stores: usize = (plan.text.lines().filter_map(|line| line.strip_prefix("kernel ")))
        .filter(|line| {
            line.split([',', 'x']).take(2).flat_map(str::parse::<u64>).product::<u64>() > 1 << 22
        })
        .map(|line| {
            line.split(' ').filter(|word| ["bf16", "f32", "bool", "u8"].contains(word)).count()
        })
        .sum();
    assert!(large_stores <= 127, "{large_stores} activations are stored by kernels");
    assert!(plan.kernels <= 565, "{} kernels", plan.kernels);
    assert!(plan.arena_bytes <= 10_900_000_000, "an arena of {} bytes", plan.arena_bytes);
    Ok(())
}

/// A folder with a ResNet's config, and a preprocessor's that leaves the values as they are.
struct Reader(TempDir);

impl Reader {
    fn new(settings: Value) -> Reader {
        let reader = Reader(tempdir().unwrap());
        fs::write(reader.path("config.json"), json!({"model_type": "resnet"}).to_string()).unwrap();
        let plain = json!({
            "image_processor_type": "ViTImageProcessor", "size": {"height": 1, "width": 2},
            "do_rescale": false, "do_normalize": false,
        });
        fs::write(reader.path("preprocessor_config.json"), plain.to_string()).unwrap();
        edit_json(&reader.path("preprocessor_config.json"), settings);
        reader
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> Result<Vec<f32>> {
        let files = ModelFiles::folder(self.0.path())?;
        ImagePreprocessor::load(&files, &ModelConfig::load(&files)?)?.read(self.path(name))
    }

    #[track_caller]
    fn assert_refused(&self, name: &str, pieces: [&str; 2]) {
        let error = self.read(name).expect_err(name).to_string();
        assert!(pieces.iter().all(|piece| error.contains(piece)), "{error}");
    }
}

#[test]
fn images_are_read_as_a_viewer_shows_them() -> Result<()> {
    let reader = Reader::new(json!({}));
    let deep = image::ImageBuffer::from_fn(2, 1, |x, _| Luma([[257 * 100u16, 65535][x as usize]]));
    deep.save(reader.path("deep.png")).unwrap();
    assert_eq!(reader.read("deep.png")?, [100.0, 255.0].repeat(3));

    let glass = RgbaImage::from_fn(2, 1, |x, _| Rgba([0, 55, 255, [0, 51][x as usize]]));
    glass.save(reader.path("glass.webp")).unwrap();
    fs::rename(reader.path("glass.webp"), reader.path("misnamed.jpg")).unwrap();
    assert_eq!(reader.read("misnamed.jpg")?, [255.0, 204.0, 255.0, 215.0, 255.0, 255.0]);

    // One entry: the orientation 6, a quarter turn clockwise.
    let exif = b"MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let mut encoder = PngEncoder::new(fs::File::create(reader.path("turned.png")).unwrap());
    encoder.set_exif_metadata(exif.to_vec()).unwrap();
    encoder.write_image(&[10, 20], 1, 2, ExtendedColorType::L8).unwrap();
    assert_eq!(reader.read("turned.png")?, [20.0, 10.0].repeat(3));
    Ok(())
}

/// One flat block in four channels, which `image` cannot write. They hold 64, 192, 192 and 200.
fn four_channel_jpeg(adobe_transform: u8) -> Vec<u8> {
    let segment = |marker, data: &[u8]| [&[0xff, marker, 0, 2 + data.len() as u8], data].concat();
    let table_of_one_code = |class, bits: usize, symbol| {
        let mut table = [0; 18];
        (table[0], table[bits], table[17]) = (class, 1, symbol);
        segment(0xc4, &table)
    };
    [
        vec![0xff, 0xd8],
        segment(0xee, &[&b"Adobe\0\x64\0\0\0\0"[..], &[adobe_transform]].concat()),
        segment(0xdb, &[&[0][..], &[8; 64]].concat()),
        segment(0xc0, &[8, 0, 8, 0, 8, 4, 1, 0x11, 0, 2, 0x11, 0, 3, 0x11, 0, 4, 0x11, 0]),
        // With these codes, a channel's block is a byte for its mean and one for its end.
        table_of_one_code(0x00, 1, 7),
        table_of_one_code(0x10, 8, 0),
        segment(0xda, &[4, 1, 0, 2, 0, 3, 0, 4, 0, 0, 63, 0]),
        vec![63, 0, 64, 0, 64, 0, 72, 0, 0xff, 0xd9],
    ]
    .concat()
}

/// The values are Pillow's.
#[test]
fn inks_become_the_colour_that_they_print() -> Result<()> {
    let reader = Reader::new(json!({"size": 1}));
    let (cmyk, ycck) = ((0, [50.0, 151.0, 151.0]), (2, [79.0, 200.0, 61.0]));
    for (transform, colour) in [cmyk, ycck] {
        fs::write(reader.path("print.jpg"), four_channel_jpeg(transform)).unwrap();
        let values = reader.read("print.jpg")?;
        assert!(crate::largest_difference(&values, &colour) <= 1.0, "{transform}: {values:?}");
    }
    Ok(())
}

#[test]
fn a_turn_is_found_wherever_its_format_allows() -> Result<()> {
    let reader = Reader::new(json!({}));
    let short = b"MM\0\x2a\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let long = b"Exif\0\0II\x2a\0\x08\0\0\0\x01\0\x12\x01\x04\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
    let [mut jpeg, mut png, mut webp] = [(); 3].map(|()| Vec::new());
    let (pixels, grey) = ([0, 255], ExtendedColorType::L8);
    JpegEncoder::new_with_quality(&mut jpeg, 100).write_image(&pixels, 1, 2, grey).unwrap();
    let segment = |data: &[u8]| [&[0xff, 0xe1, 0, 2 + data.len() as u8], data].concat();
    jpeg.splice(2..2, [segment(long), segment(b"Exif\0\0MM")].concat());

    PngEncoder::new(&mut png).write_image(&pixels, 1, 2, grey).unwrap();
    let chunk = [&b"eXIf"[..], short].concat();
    let [size, sum] = [short.len() as u32, crc32fast::hash(&chunk)].map(u32::to_be_bytes);
    png.splice(png.len() - 12..png.len() - 12, [&size, &chunk[..], &sum].concat());

    let mut encoder = image::codecs::webp::WebPEncoder::new_lossless(&mut webp);
    encoder.set_exif_metadata(long.to_vec()).unwrap();
    encoder.write_image(&pixels, 1, 2, grey).unwrap();
    for (name, bytes) in [("a.jpg", jpeg), ("a.png", png), ("a.webp", webp)] {
        fs::write(reader.path(name), bytes).unwrap();
        assert!(crate::largest_difference(&reader.read(name)?[..2], &[255.0, 0.0]) < 3.0, "{name}");
    }
    Ok(())
}

#[test]
fn the_centre_is_cropped_and_normalized() -> Result<()> {
    let reader = Reader::new(json!({
        "image_processor_type": "ConvNextImageProcessorFast", "size": 1, "crop_pct": 0.3,
        "do_rescale": true, "do_normalize": true, "image_mean": [0, 0.2, 1], "image_std": 0.5,
    }));
    for width in [7, 4001] {
        save_png(&reader.path("a.png"), width, 3, |x, y| {
            [if (x, y) == (width / 2, 1) { 255 } else { 0 }; 3]
        });
        let values = reader.read("a.png")?;
        assert!(crate::largest_difference(&values, &[2.0, 1.6, 0.0]) < 1e-6, "{values:?}");
    }
    Ok(())
}

/// The values are Pillow's.
#[test]
fn each_filter_shrinks_across_and_stretches_down() -> Result<()> {
    let expected: [[u8; 6]; 4] = [
        [53, 221, 143, 55, 143, 55],
        [78, 185, 87, 135, 96, 85],
        [80, 166, 90, 130, 100, 94],
        [76, 177, 88, 133, 99, 89],
    ];
    for (filter, expected) in expected.into_iter().enumerate() {
        let reader = Reader::new(json!({"size": [3, 2], "resample": filter}));
        save_png(&reader.path("a.png"), 5, 2, |x, y| [((x * x * 53 + y * 90) % 256) as u8; 3]);
        assert_eq!(reader.read("a.png")?[..6], expected.map(f32::from), "filter {filter}");
    }
    Ok(())
}

#[test]
fn a_bad_image_is_named_with_its_fault() {
    let reader = Reader::new(json!({}));
    let mut jpeg = Vec::new();
    let image = RgbImage::from_fn(40, 40, |x, y| Rgb([(x * y) as u8, x as u8, 0]));
    JpegEncoder::new(&mut jpeg).encode_image(&image).unwrap();
    image.save(reader.path("whole.png")).unwrap();
    let png = fs::read(reader.path("whole.png")).unwrap();
    let mut huge = jpeg.clone();
    let frame = huge.windows(2).position(|pair| pair == [0xff, 0xc0]).unwrap();
    huge[frame + 5..frame + 9].fill(0xf0);
    let files: [(&str, &[u8], &str); 5] = [
        ("cut.jpg", &jpeg[..jpeg.len() - 40], "cut off"),
        ("cut.png", &png[..png.len() / 2], "damaged"),
        ("huge.jpg", &huge, "61680 x 61680 pixels"),
        ("page.jpg", b"<html>", "no JPEG, PNG or WebP"),
        ("empty.png", b"", "no JPEG, PNG or WebP"),
    ];
    for (name, bytes, fault) in files {
        fs::write(reader.path(name), bytes).unwrap();
        reader.assert_refused(name, [name, fault]);
    }
    fs::write(reader.path("whole.jpg"), [&jpeg[..], b"a trailer"].concat()).unwrap();
    assert_eq!(reader.read("whole.jpg").unwrap().len(), 6);
    let names = ["a/b.JPG", "b.webp", ".DS_Store", "a/._b.jpg", "Thumbs.db", "b.gif"];
    assert_eq!(
        names.map(ImagePreprocessor::is_image_name),
        [true, true, false, false, false, false]
    );
}

#[test]
fn preprocessing_that_cannot_be_followed_is_refused() {
    let cases = [
        (json!({"do_resize": false}), "do_resize"),
        (json!({"image_processor_type": "FlavaImageProcessor"}), "Flava"),
        (json!({"size": {"shortest_edge": 8}}), "one size"),
        (json!({"size": 1_000_000}), "8192"),
        (json!({"do_normalize": true, "image_std": 0}), "image_std"),
    ];
    for (settings, fault) in cases {
        Reader::new(settings).assert_refused("a.png", ["preprocessor_config.json", fault]);
    }
}
