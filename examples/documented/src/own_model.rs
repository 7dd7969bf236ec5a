//! A model, a data set and an update rule of one's own, in a loop that resumes.

use std::path::Path;

use rushlight::checkpoint::{Checkpoints, json};
use rushlight::data::{DataLoader, Dataset, Rng};
use rushlight::nn::{Activation, Sequential};
use rushlight::optim::{Optimizer, StepSettings, UpdateRule};
use rushlight::prelude::*;
use rushlight::{Result, custom_gradient};

/// Points in the plane, labelled by the side of the diagonal that they are on.
struct Sides;

impl Dataset for Sides {
    type Item = ([f32; 2], i64);

    fn len(&self) -> usize {
        1 << 16
    }

    fn sample(&self, _: usize, rng: &mut Rng) -> Result<Self::Item> {
        let point = [rng.normal(), rng.normal()];
        Ok((point, i64::from(point[0] > point[1])))
    }
}

#[derive(Module)]
struct Classifier {
    body: Sequential,
    head: Linear,
}

impl Classifier {
    fn new(device: &Device) -> Result<Classifier> {
        let body = Sequential::new()
            .then(Linear::new(2, 16, device)?)
            .then(LayerNorm::new(16, device)?)
            .then(Activation::Gelu)
            .then(Dropout::new(0.1));
        Ok(Classifier { body, head: Linear::new(16, 2, device)? })
    }

    fn forward(&self, points: &Tensor) -> Tensor {
        let features = recompute(|| self.body.forward(points));
        let clipped = custom_gradient(
            [&features],
            |[x]| x.clamp(-4.0, 4.0),
            |_, _, gradient| [Some(gradient.clone())],
        );
        self.head.forward(&clipped)
    }
}

/// Moves each weight by the rate, against the sign of its gradient.
struct SignDescent;

impl UpdateRule for SignDescent {
    type Coefficients = f64;

    fn state_names(&self, _: &Parameter) -> &[&str] {
        &[]
    }

    fn coefficients(&self, settings: &StepSettings) -> f64 {
        settings.lr()
    }

    fn update(&self, lr: &f64, value: &Tensor, grad: &Tensor, _: &mut [Tensor]) -> Tensor {
        value - grad.sign() * *lr
    }
}

/// Trains up to step `last`, from the newest checkpoint in `folder`, and returns the last loss.
pub fn train_until(last: usize, folder: &Path, device: &Device) -> Result<f32> {
    device.seed(1);
    let model = Classifier::new(device)?;
    let mut optimizer = Optimizer::with_rule(&model, SignDescent)?.clip(1.0);
    let schedule = Schedule::cosine(0.02, 60).warmup(5);
    let mut loader = DataLoader::new(Sides, 64, device).shuffle(true).seed(2).workers(1);
    let mut checkpoints =
        Checkpoints::new(folder, device)?.schedule(&schedule).settings(json!({"batch": 64}));
    let mut first = 0;
    if let Some(resumed) = checkpoints.resume(&[("model", &model), ("optimizer", &optimizer)])? {
        first = resumed.step();
        loader.seek(resumed.position())?;
    }
    let mut loss = Tensor::full([], f32::NAN, DType::F32, device);
    for (step, batch) in (first..last).zip(&mut loader) {
        let (points, labels) = batch?;
        optimizer.set_lr(schedule.lr(step));
        loss = device.step(|| {
            let dtype = device.info().preferred_dtype();
            let loss = autocast(dtype, || model.forward(&points)).cross_entropy(&labels);
            optimizer.step(loss.backward());
            loss
        })?;
    }
    checkpoints.save(last, &[("model", &model), ("optimizer", &optimizer)], loader.tell())?;
    checkpoints.wait()?;
    loss.item()
}

#[test]
fn it_learns_and_resumes_exactly() -> Result<()> {
    let (folder, device) = (tempfile::tempdir().unwrap(), Device::cpu()?);
    let [whole, broken] = ["whole", "broken"].map(|name| folder.path().join(name));
    let loss = train_until(60, &whole, &device)?;
    assert!(loss < 0.2, "{loss}");
    train_until(25, &broken, &device)?;
    assert_eq!(train_until(60, &broken, &device)?, loss);
    Ok(())
}
