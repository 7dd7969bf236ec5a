//! The page's WebAssembly: a small network that learns to tell three spirals apart.
#![cfg(target_family = "wasm")]

use rushlight::prelude::*;
use wasm_bindgen::prelude::*;

const SPIRALS: usize = 3;
const POINTS: usize = 192;
const WIDTH: usize = 64;

#[derive(Module)]
struct Classifier {
    input: Linear,
    hidden: Linear,
    output: Linear,
}

impl Classifier {
    fn new(device: &Device) -> rushlight::Result<Classifier> {
        Ok(Classifier {
            input: Linear::new(2, WIDTH, device)?,
            hidden: Linear::new(WIDTH, WIDTH, device)?,
            output: Linear::new(WIDTH, SPIRALS, device)?,
        })
    }

    fn forward(&self, points: &Tensor) -> Tensor {
        let features = self.input.forward(points).gelu();
        self.output.forward(&self.hidden.forward(&features).gelu())
    }
}

/// A model with its optimizer and its data.
#[wasm_bindgen]
pub struct Trainer {
    device: Device,
    model: Classifier,
    optimizer: AdamW,
    points: Tensor,
    labels: Tensor,
}

#[wasm_bindgen]
impl Trainer {
    /// Starts from random weights on the device `id`, such as `webgpu` or `cpu`.
    pub async fn open(id: &str) -> Result<Trainer, JsError> {
        console_error_panic_hook::set_once();
        let device = Device::open_async(id).await?;
        let model = Classifier::new(&device)?;
        let optimizer = AdamW::new(&model)?.lr(0.01);
        let points = Tensor::from_vec(points(), [POINTS, 2], &device);
        let labels = (0..POINTS).map(|point| (point % SPIRALS) as i32).collect();
        let labels = Tensor::from_vec::<i32>(labels, [POINTS], &device);
        Ok(Trainer { device, model, optimizer, points, labels })
    }

    /// What it trains on.
    pub fn device(&self) -> String {
        match self.device.info().kind() {
            "software" => format!("{}, a software adapter", self.device),
            _ => self.device.to_string(),
        }
    }

    /// Takes one step on all the points, and gives the loss before it.
    pub async fn step(&mut self) -> Result<f32, JsError> {
        let loss = self.device.step(|| {
            let loss = self.model.forward(&self.points).cross_entropy(&self.labels);
            self.optimizer.step(loss.backward());
            loss
        })?;
        Ok(loss.read()?.ready().await?.item()?)
    }

    /// Each spiral's probability at each (x, y) of `places`.
    pub async fn predict(&self, places: Vec<f32>) -> Result<Vec<f32>, JsError> {
        let shape = [places.len() / 2, 2];
        let places = Tensor::from_vec(places, shape, &self.device);
        let chances = self.device.step(|| no_grad(|| self.model.forward(&places).softmax(-1)))?;
        Ok(chances.read()?.ready().await?.to_vec()?)
    }
}

/// The (x, y) of each point, between -1 and 1. The spirals take turns.
#[wasm_bindgen]
pub fn points() -> Vec<f32> {
    let place = |point: usize| {
        let radius = 0.08 + 0.87 * point as f32 / POINTS as f32;
        let turns = radius + (point % SPIRALS) as f32 / SPIRALS as f32;
        let (sin, cos) = (turns * std::f32::consts::TAU).sin_cos();
        [radius * cos, radius * sin]
    };
    (0..POINTS).flat_map(place).collect()
}
