//! A language model of one's own, whose blocks attend and feed forward side by side. The trainer
//! takes it like any other, with packing, LoRA, resuming, saving and generation.
//!
//! ```text
//! cargo run --release -p rushlight-train --example own_family -- FOLDER DATA OUT
//! ```
//!
//! FOLDER holds a tokenizer, and a `config.json` such as
//! `{"model_type": "side_by_side", "vocab_size": 50257, "width": 256, "heads": 4, "layers": 4}`.

use rushlight::nn::{Activation, Embedding, Module};
use rushlight::{Device, Result, Tensor};
use rushlight_models::heads::{Head, LanguageHead};
use rushlight_models::layers::{
    Attention, AttentionSettings, GatedMlp, Layers, MlpNames, RmsNorm, Rope, TokenTable,
};
use rushlight_models::{
    Architecture, Backbone, ModelFiles, Network, Pass, Sizes, Tokens, WeightMap,
};
use rushlight_train::{Event, TrainSettings, train};
use serde::{Deserialize, Serialize};

const MODEL_TYPE: &str = "side_by_side";

#[derive(Deserialize, Serialize)]
struct Config {
    vocab_size: usize,
    width: usize,
    heads: usize,
    layers: usize,
}

#[derive(Module)]
struct SideBySide {
    embedding: TokenTable<Embedding>,
    blocks: Vec<Block>,
    norm: RmsNorm,
    #[module(skip)]
    rope: Rope,
}

#[derive(Module)]
struct Block {
    norm: RmsNorm,
    attention: Attention,
    mlp: GatedMlp,
}

impl Backbone for SideBySide {
    fn states(&self, tokens: &Tokens, pass: &mut Pass<'_>) -> Tensor {
        let angles = self.rope.angles(tokens);
        let mut x = self.embedding.embed(&tokens.ids(), None);
        for Block { norm, attention, mlp } in &self.blocks {
            x = pass.block(|pass| {
                let normed = norm.forward(&x);
                &x + attention.forward(&normed, tokens, &angles, pass) + mlp.forward(&normed)
            });
        }
        self.norm.forward(&tokens.scored(&x))
    }

    fn head(&self) -> Head<'_> {
        Head::Language(LanguageHead::new(&self.embedding, None))
    }
}

impl Architecture for Config {
    fn sizes(&self) -> Sizes {
        let &Config { vocab_size: vocabulary, width, layers, .. } = self;
        Sizes { vocabulary, context: 2048, width, layers, image: None }
    }

    fn cache_widths(&self) -> Vec<usize> {
        vec![2 * self.width; self.layers]
    }

    fn weight_map(&self) -> WeightMap {
        WeightMap {
            class: "SideBySideForCausalLM",
            tables: Some(["embedding", "lm_head"]),
            is_tied: true,
            lora_targets: &["q_proj", "v_proj", "down_proj"],
            ..WeightMap::default()
        }
    }

    fn describe(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    fn build(&self, layers: &Layers<'_>) -> Result<Network> {
        let &Config { width, heads, .. } = self;
        let (key_value_heads, head_size) = (heads, width / heads);
        let attention =
            AttentionSettings { width, heads, key_value_heads, head_size, ..Default::default() };
        let block = |_| {
            Ok(Block {
                norm: layers.rms_norm(width, 1e-6)?,
                attention: Attention::new(attention, layers)?,
                mlp: GatedMlp::new(
                    [width, 3 * width],
                    false,
                    Activation::Silu,
                    MlpNames::USUAL,
                    layers,
                )?,
            })
        };
        Ok(Network::Tokens(Box::new(SideBySide {
            embedding: layers.embedding(self.vocab_size, width)?.into(),
            blocks: (0..self.layers).map(block).collect::<Result<_>>()?,
            norm: layers.rms_norm(width, 1e-6)?,
            rope: Rope::new(10_000.0, head_size),
        })))
    }
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let [folder, data, out] = &Vec::from_iter(std::env::args().skip(1))[..] else {
        return Err("give the model's folder, the data and the run's folder".into());
    };
    let files = ModelFiles::folder(folder)?.with_family::<Config>(MODEL_TYPE);
    let mut settings = TrainSettings::new(data, out);
    settings.shaping.from_scratch = true;
    let _ended = train(&files, &settings, &Device::best()?, |event| {
        if let Event::Step { metrics, .. } = event {
            println!("step {}: loss {:.4}", metrics.step, metrics.loss);
        }
    })?;
    Ok(())
}

#[test]
fn it_learns_answers_and_is_tuned_on_with_lora() -> Result<()> {
    use rushlight_models::{GenerateSettings, ModelConfig};
    use rushlight_train::{Ended, EvalSettings, evaluate};
    use serde_json::json;

    let (folder, device) = (tempfile::tempdir().unwrap(), Device::cpu()?);
    let path = |name: &str| folder.path().join(name);
    let open =
        |name: &str| ModelFiles::folder(path(name)).unwrap().with_family::<Config>(MODEL_TYPE);
    rushlight_models::testing::save_tiny_llama(&path("start"), json!({}));
    let vocabulary = ModelConfig::load(&open("start"))?.vocabulary_size();
    let config = json!({
        "model_type": MODEL_TYPE, "vocab_size": vocabulary, "width": 16, "heads": 2, "layers": 1,
    });
    std::fs::write(path("start/config.json"), config.to_string()).unwrap();
    let rows = [("cat:", "purr"), ("big dog:", "woof")];
    let lines =
        rows.map(|(prompt, completion)| json!({"prompt": prompt, "completion": completion}));
    std::fs::write(path("rows.jsonl"), format!("{}\n{}\n", lines[0], lines[1])).unwrap();

    let mut settings = TrainSettings::new(path("rows.jsonl"), path("whole"));
    (settings.conditions.steps, settings.shaping.lr) = (Some(80), Some(3e-2));
    (settings.shaping.from_scratch, settings.val_fraction) = (true, Some(0.0));
    let _whole = train(&open("start"), &settings, &device, |_| {})?;
    (settings.out, settings.shaping.from_scratch, settings.shaping.lr) =
        (Some(path("tuned")), false, None);
    (settings.fitting.lora, settings.conditions.steps) = (Some(2), None);
    let tuned = train(&open("whole/model"), &settings, &device, |_| {})?;

    let loss =
        evaluate(&open("tuned/adapter"), &EvalSettings::new(path("rows.jsonl")), &device, |_| {})?
            .loss;
    assert!(loss < 0.1, "{loss}");
    let (Ended::Finished(tuned), mut greedy) = (tuned, GenerateSettings::default()) else {
        panic!("nothing interrupts it")
    };
    greedy.temperature = 0.0;
    for (prompt, completion) in rows {
        let text = tuned.sample(Some(prompt), &greedy)?.unwrap();
        assert!(text.ends_with(completion), "{text}");
    }
    Ok(())
}
