//! Rushlight's half of `check_models.py` and `check_generation.py` in `benchmarks`.
//!
//! Reads a job from each line of standard input, and answers it with a line of JSON. Tensors go
//! into the job's `out` folder, as files of little-endian f32.

use std::error::Error;
use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;

use rushlight::nn::{Lora, Module};
use rushlight::{DType, Device, Tensor};
use rushlight_models::{
    CausalLm, Chat, GenerateSettings, Generated, Model, ModelConfig, ModelFiles, ModelKind, Room,
    Row, TextBatch, TextClassifier, Tokenizer, Tokens,
};
use serde::Deserialize;
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Job {
    model: PathBuf,
    out: PathBuf,
    /// Ids to compute logits for. A language model's rows have one length, unless they are packed.
    rows: Vec<Vec<u32>>,
    /// The class of each logit row. With them, every gradient is written too.
    targets: Vec<i64>,
    labels: Option<Vec<String>>,
    lora: Option<usize>,
    recompute: bool,
    /// Packs rows of any lengths, and computes logits only at the even positions of each.
    packed: bool,
    /// Also reads the first row through the cache: two tokens, and then one at a time.
    cached: bool,
    /// Moves every trainable weight at random, and then saves.
    tune: bool,
    /// Saves `model`, and with LoRA `adapter`, in `out`.
    save: bool,
    four_bits: bool,
    texts: Vec<String>,
    chats: Vec<Chat>,
    /// Ids to continue side by side, up to `batch` at once.
    prompts: Vec<Vec<u32>>,
    batch: usize,
    /// Continues each chat and prompt greedily for this many tokens.
    generate: usize,
}

fn main() -> Result<()> {
    let device = Device::open(&std::env::args().nth(1).unwrap_or("cpu".into()))?;
    for line in std::io::stdin().lines() {
        let answer = serde_json::from_str::<Job>(&line?)?.run(&device);
        println!("{}", answer.unwrap_or_else(|error| json!({"error": error.to_string()})));
    }
    Ok(())
}

impl Job {
    fn run(&self, device: &Device) -> Result<Value> {
        let files = ModelFiles::open(&self.model, |_| {})?;
        if self.rows.is_empty() {
            return self.tokens(&files, device);
        }
        let mut config = ModelConfig::load(&files)?.dropout(0.0).recompute(self.recompute);
        config = config.four_bits(self.four_bits);
        if let Some(labels) = &self.labels {
            config = config.with_kind(ModelKind::TextClassifier)?.labels(labels);
        }
        if let Some(rank) = self.lora {
            let data = self.rows.concat().into_iter().map(|id| (id, true));
            config = config.lora(Lora::new(rank)).learn_tokens(&Tokenizer::load(&files)?, data);
        }
        if config.kind() == ModelKind::TextClassifier {
            let model = TextClassifier::load(&config, &files, device)?;
            return self
                .numbers(&model, &files, || model.forward(&TextBatch::new(&self.rows, device)));
        }
        let model = CausalLm::load(&config, &files, device)?;
        if self.packed {
            let rows = Vec::from_iter(self.rows.iter().map(|ids| {
                let scored = (0..ids.len()).step_by(2).map(|position| (position, 0));
                Row { ids: ids.clone(), scored: scored.collect() }
            }));
            let Room { tokens, scored } = Room::of(&rows);
            let tokens = Tokens::pack(&rows, Room { tokens: tokens + 7, scored }, device);
            return self.numbers(&model, &files, || model.logits(&tokens));
        }
        let ids = |ids: &[u32], rows: usize| {
            let wide = ids.iter().map(|&id| i64::from(id)).collect();
            Tensor::from_vec(wide, [rows, ids.len() / rows], device)
        };
        if self.cached {
            let (start, rest) = self.rows[0].split_at(2);
            let mut cache = model.kv_cache(self.rows[0].len(), DType::F32)?;
            let mut logits = Vec::new();
            for piece in [start].into_iter().chain(rest.chunks(1)) {
                let next = || model.next_logits(piece, &mut cache);
                logits.push(device.step(|| model.inference(DType::F32, next))?);
            }
            self.write("cached", &Tensor::cat(&logits, 0))?;
        }
        let all = ids(&self.rows.concat(), self.rows.len());
        self.numbers(&model, &files, || model.forward(&all).flatten(0, 1))
    }

    fn numbers(
        &self,
        model: &Model,
        files: &ModelFiles,
        logits: impl Fn() -> Tensor,
    ) -> Result<Value> {
        let (device, trainable) = (model.device(), model.trainable()?.named_parameters()?);
        if self.tune {
            for (_, parameter) in &trainable {
                parameter.assign(
                    &(parameter.tensor() + Tensor::randn(parameter.shape(), device) * 0.02),
                );
            }
        }
        if self.tune || self.save {
            let tokenizer = Tokenizer::load(files)?;
            model.save(&tokenizer, self.out.join("model"))?;
            if self.lora.is_some() {
                model.save_adapter(&tokenizer, self.out.join("adapter"))?;
            }
        }
        let (logits, gradients) = device.step(|| {
            let logits = logits();
            if self.targets.is_empty() {
                return (logits, Vec::new());
            }
            let targets = Tensor::from_vec(self.targets.clone(), [self.targets.len()], device);
            let all = logits.cross_entropy(&targets).backward();
            (logits, trainable.iter().map(|(_, it)| all.get(it).cloned()).collect())
        })?;
        self.write("logits", &logits)?;
        for ((name, _), gradient) in trainable.iter().zip(gradients) {
            self.write(name, &gradient.ok_or(format!("{name} has no gradient"))?)?;
        }
        Ok(json!({"parameters": trainable.iter().map(|(name, _)| name).collect::<Vec<_>>()}))
    }

    fn tokens(&self, files: &ModelFiles, device: &Device) -> Result<Value> {
        let tokenizer = Tokenizer::load(files)?;
        let load = || CausalLm::load(&ModelConfig::load(files)?, files, device);
        let model = (self.generate > 0).then(load).transpose()?;
        let mut settings = GenerateSettings::default();
        (settings.max_tokens, settings.temperature) = (self.generate, 0.0);
        (settings.dtype, settings.batch) = (Some(DType::F32), self.batch);
        let mut replies = Vec::new();
        if let Some(model) = &model {
            let take = |_, reply: Generated| {
                replies.push(reply.tokens);
                Ok(())
            };
            model.generate_all(&self.prompts, &settings, |_, _| ControlFlow::Continue(()), take)?;
        }
        let mut chats = Vec::new();
        for chat in &self.chats {
            let whole = tokenizer.encode_chat(chat)?;
            let prompt = tokenizer.encode_chat_prompt(chat)?;
            let reply =
                model.as_ref().map(|model| model.generate(&prompt, &settings)).transpose()?;
            let reply = reply.map(|reply| reply.tokens);
            chats.push(
                json!({"ids": whole.ids, "scored": whole.scored, "prompt": prompt, "reply": reply}),
            );
        }
        let texts = self.texts.iter().map(|text| tokenizer.encode(text));
        let texts = texts.collect::<rushlight::Result<Vec<_>>>()?;
        Ok(json!({"chats": chats, "replies": replies, "texts": texts}))
    }

    fn write(&self, name: &str, tensor: &Tensor) -> Result<()> {
        fs::create_dir_all(&self.out)?;
        Ok(fs::write(self.out.join(name), tensor.to_bytes()?)?)
    }
}
