//! ResNet, with basic or bottleneck blocks.

use std::sync::Arc;

use rushlight::nn::{BatchNorm, Conv2d, Linear, Module, Visitor};
use rushlight::{ConvOptions, PoolOptions, Result, Tensor};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::checks::{self, refuse_settings};
use crate::errors::invalid;
use crate::layers::paths::Paths;
use crate::layers::{Layers, Recompute};
use crate::small_file::SmallFile;
use crate::vision::CHANNELS;
use crate::{Architecture, ImageNetwork, ModelKind, Network, Sizes, WeightMap};

/// How many times narrower a bottleneck is than its block.
const REDUCTION: usize = 4;

/// Fields have the names and defaults of `config.json`, which are those of ResNet-50.
#[derive(Deserialize, Serialize)]
#[serde(default)]
struct ResNetConfig {
    num_channels: usize,
    embedding_size: usize,
    hidden_sizes: Vec<usize>,
    depths: Vec<usize>,
    layer_type: LayerType,
    hidden_act: String,
    downsample_in_first_stage: bool,
    downsample_in_bottleneck: bool,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
enum LayerType {
    Basic,
    Bottleneck,
}

impl Default for ResNetConfig {
    fn default() -> Self {
        Self {
            num_channels: CHANNELS,
            embedding_size: 64,
            hidden_sizes: vec![256, 512, 1024, 2048],
            depths: vec![3, 4, 6, 3],
            layer_type: LayerType::Bottleneck,
            hidden_act: "relu".into(),
            downsample_in_first_stage: false,
            downsample_in_bottleneck: false,
        }
    }
}

/// The path and sizes of a convolution with its batch norm.
struct Outline {
    path: String,
    inputs: usize,
    outputs: usize,
    kernel: usize,
    stride: usize,
}

/// A residual block, of outlines or of layers.
struct Block<T> {
    shortcut: Option<T>,
    branch: Vec<T>,
}

pub(super) fn parse(file: &SmallFile) -> Result<Arc<dyn Architecture>> {
    Ok(Arc::new(ResNetConfig::checked(file)?))
}

impl ResNetConfig {
    fn checked(file: &SmallFile) -> Result<Self> {
        let config: Self = file.json()?;
        refuse_settings(
            file,
            &[
                (
                    &format!("num_channels: {}", config.num_channels),
                    config.num_channels != CHANNELS,
                ),
                (&format!("hidden_act: {}", config.hidden_act), config.hidden_act != "relu"),
            ],
        )?;
        if config.depths.len() != config.hidden_sizes.len() {
            return Err(invalid(&file.path, "depths and hidden_sizes must be equally long"));
        }
        let all = config.depths.iter().fold(0, |all: usize, depth| all.saturating_add(*depth));
        checks::check_layers(file, ("the sum of depths", all))?;
        checks::check_sizes(file, &[("embedding_size", config.embedding_size)])?;
        for (&depth, &width) in config.depths.iter().zip(&config.hidden_sizes) {
            let quarter = ("a quarter of one of hidden_sizes", width / REDUCTION);
            checks::check_sizes(file, &[("one of depths", depth), quarter])?;
        }
        Ok(config)
    }

    fn stem(&self) -> Outline {
        let path = "resnet.embedder.embedder".into();
        Outline { path, inputs: CHANNELS, outputs: self.embedding_size, kernel: 7, stride: 2 }
    }

    fn blocks(&self) -> Vec<Block<Outline>> {
        let (mut blocks, mut inputs) = (Vec::new(), self.embedding_size);
        for (stage, (&depth, &outputs)) in self.depths.iter().zip(&self.hidden_sizes).enumerate() {
            for number in 0..depth {
                let shrinks = number == 0 && (stage > 0 || self.downsample_in_first_stage);
                let path = format!("resnet.encoder.stages.{stage}.layers.{number}");
                blocks.push(self.block(&path, inputs, outputs, 1 + usize::from(shrinks)));
                inputs = outputs;
            }
        }
        blocks
    }

    fn block(&self, path: &str, inputs: usize, outputs: usize, stride: usize) -> Block<Outline> {
        let narrow = outputs / REDUCTION;
        let [early, late] = if self.downsample_in_bottleneck { [stride, 1] } else { [1, stride] };
        let branch = match self.layer_type {
            LayerType::Basic => vec![[inputs, outputs, 3, stride], [outputs, outputs, 3, 1]],
            LayerType::Bottleneck => {
                vec![[inputs, narrow, 1, early], [narrow, narrow, 3, late], [narrow, outputs, 1, 1]]
            }
        };
        let outline = |name: &str, [inputs, outputs, kernel, stride]: [usize; 4]| Outline {
            path: format!("{path}.{name}"),
            inputs,
            outputs,
            kernel,
            stride,
        };
        let in_branch = |(number, sizes)| outline(&format!("layer.{number}"), sizes);
        Block {
            shortcut: (inputs != outputs || stride > 1)
                .then(|| outline("shortcut", [inputs, outputs, 1, stride])),
            branch: branch.into_iter().enumerate().map(in_branch).collect(),
        }
    }
}

impl Outline {
    fn weight_shape(&self) -> [usize; 4] {
        [self.outputs, self.inputs, self.kernel, self.kernel]
    }
}

impl Architecture for ResNetConfig {
    fn kind(&self) -> ModelKind {
        ModelKind::ImageClassifier
    }

    fn sizes(&self) -> Sizes {
        Sizes { width: self.hidden_sizes[self.hidden_sizes.len() - 1], ..Sizes::default() }
    }

    fn weight_map(&self) -> WeightMap {
        WeightMap {
            class: "ResNetForImageClassification",
            prefix: "resnet.",
            head: &["classifier"],
            output: "classifier.1",
            ..WeightMap::default()
        }
    }

    fn describe(&self) -> Value {
        serde_json::json!(self)
    }

    fn parameter_estimate(&self) -> f64 {
        let count = |shape: Vec<usize>| shape.into_iter().map(|size| size as f64).product::<f64>();
        self.defining_shapes().into_iter().map(|(_, shape)| count(shape)).sum()
    }

    fn defining_shapes(&self) -> Vec<(String, Vec<usize>)> {
        let in_blocks =
            self.blocks().into_iter().flat_map(|it| it.branch.into_iter().chain(it.shortcut));
        let stored =
            |it: Outline| (format!("{}.convolution.weight", it.path), it.weight_shape().into());
        [self.stem()].into_iter().chain(in_blocks).map(stored).collect()
    }

    /// He's for the convolutions, by their outputs, and that of a new linear layer for the head.
    fn initial_spread(&self, name: &str) -> f64 {
        match self.defining_shapes().into_iter().find(|(stored, _)| stored == name) {
            Some((_, shape)) => (2.0 / (shape[0] * shape[2] * shape[3]) as f64).sqrt(),
            None => (3.0 * self.sizes().width as f64).sqrt().recip(),
        }
    }

    fn build(&self, layers: &Layers<'_>) -> Result<Network> {
        let mut paths = Paths::default();
        let mut unit = |outline| Unit::new(&outline, layers, &mut paths);
        let stem = unit(self.stem())?;
        let mut blocks = Vec::new();
        for Block { shortcut, branch } in self.blocks() {
            let shortcut = shortcut.map(&mut unit).transpose()?;
            let branch = branch.into_iter().map(&mut unit).collect::<Result<_>>()?;
            blocks.push(Block { shortcut, branch });
        }
        let head = layers.linear(self.sizes().width, layers.labels, true)?;
        let (head, recompute) = (paths.name(self.weight_map().output, head), layers.recompute);
        Ok(Network::Images(Box::new(ResNet { paths, stem, blocks, head, recompute })))
    }
}

struct ResNet {
    /// Every layer below, under its name in `transformers`.
    paths: Paths,
    stem: Unit,
    blocks: Vec<Block<Unit>>,
    head: Linear,
    recompute: Recompute,
}

struct Unit {
    convolution: Conv2d,
    norm: BatchNorm,
}

impl Module for ResNet {
    fn visit<'a>(&'a self, visitor: &mut Visitor<'a>) {
        self.paths.visit(visitor);
    }
}

impl ImageNetwork for ResNet {
    fn logits(&self, images: &Tensor) -> Tensor {
        let pooling = PoolOptions::new(3).stride(2).padding(1);
        let mut x = self.stem.forward(images).relu().max_pool2d(&pooling);
        for block in &self.blocks {
            x = self.recompute.block(|| block.forward(&x));
        }
        self.head.forward(&x.adaptive_avg_pool2d(1).flatten(1, 3))
    }
}

impl Block<Unit> {
    fn forward(&self, x: &Tensor) -> Tensor {
        let first = self.branch[0].forward(x);
        let change = self.branch[1..].iter().fold(first, |x, unit| unit.forward(&x.relu()));
        let shortcut = self.shortcut.as_ref().map(|unit| unit.forward(x));
        (change + shortcut.as_ref().unwrap_or(x)).relu()
    }
}

impl Unit {
    fn new(outline: &Outline, layers: &Layers<'_>, paths: &mut Paths) -> Result<Unit> {
        let Outline { path, outputs, kernel, stride, .. } = outline;
        let options = ConvOptions::new().stride(*stride).padding(kernel / 2);
        let convolution =
            Conv2d::from_parameters(layers.zeros(&outline.weight_shape())?, None, options)?;
        let norm = BatchNorm::new(*outputs, layers.device)?;
        Ok(Unit {
            convolution: paths.name(&format!("{path}.convolution"), convolution),
            norm: paths.name(&format!("{path}.normalization"), norm),
        })
    }

    fn forward(&self, x: &Tensor) -> Tensor {
        self.norm.forward(&self.convolution.forward(x))
    }
}
