//! The files of a LoRA adapter, as `peft` reads and writes them.

mod tables;

use std::path::PathBuf;

use rushlight::Result;
use rushlight::nn::{Lora, Module};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

pub(crate) use self::tables::TableChanges;
use self::tables::TokenIndices;
use crate::config::Packing;
use crate::config::checks::refuse_settings;
use crate::errors::{invalid, unsupported};
use crate::files::{SmallFile, pretty};
use crate::formats::expert_names::is_stack;
use crate::formats::weight_map::ends_in;
use crate::formats::weights::Origin;
use crate::model::SavedFiles;
use crate::{Model, ModelConfig, ModelFiles, Problem};

pub(crate) const CONFIG: &str = "adapter_config.json";
pub(crate) const WEIGHTS: &str = "adapter_model.safetensors";
/// What `peft` puts before each parameter's name.
pub(crate) const PREFIX: &str = "base_model.model.";
/// `peft` has no place for a classifier's labels, and a `config.json` would make `transformers`
/// take the folder for a whole model.
const LABELS: &str = "labels.json";
/// What the base model was like. `peft` would warn of an entry of ours in its config.
const BASE: &str = "base_model.json";
/// Of both these files.
const VERSION: u32 = 1;
/// Of labels with a `problem_type`, which a reader of the first version would pass over.
const VERSION_WITH_PROBLEM: u32 = 2;

const GATE_UP_PATTERN: &str = r".*\.gate_up_proj";

/// Settings that change what an adapter computes, when they are on.
const LACKING: [&str; 11] = [
    "use_dora",
    "use_qalora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "use_bdlora",
    "kasa_config",
    "monteclora_config",
];

/// What `adapter_config.json` says. The adapted layers are those that the weights have factors for.
pub(crate) struct AdapterConfig {
    pub base: String,
    /// Of a base on the hub, unless it is `main`.
    pub revision: Option<String>,
    path: PathBuf,
    lora: Lora,
    /// `peft` doubles the rank of `gate_up_proj` where it was asked for `gate_proj` and `up_proj`.
    of_gate_up: Option<Lora>,
    /// Such as `SEQ_CLS`.
    pub task: Option<String>,
    /// The ends of the paths of modules that were copied and trained whole.
    copied_modules: Vec<String>,
    keeps_ties: bool,
    token_indices: Option<TokenIndices>,
}

#[derive(Deserialize)]
struct Stored {
    base_model_name_or_path: Option<String>,
    task_type: Option<String>,
    r: usize,
    lora_alpha: f64,
    #[serde(default)]
    use_rslora: bool,
    revision: Option<String>,
    modules_to_save: Option<Vec<String>>,
    ensure_weight_tying: Option<bool>,
    trainable_token_indices: Option<TokenIndices>,
}

#[derive(Deserialize)]
pub(crate) struct Labels {
    pub labels: Vec<String>,
    #[serde(default)]
    pub problem_type: Problem,
    pub reads_pairs: Option<bool>,
}

#[derive(Deserialize)]
struct Base {
    weights_checksum: u32,
    /// 4 if those weights were rounded as they loaded.
    bits: Option<u8>,
}

impl AdapterConfig {
    pub fn parse(file: &SmallFile) -> Result<Self> {
        let all: Map<String, Value> = file.json()?;
        let is_on = |key: &str| match all.get(key) {
            None | Some(Value::Null | Value::Bool(false)) => false,
            Some(Value::Object(entries)) => !entries.is_empty(),
            Some(_) => true,
        };
        let text = |key: &str| all.get(key).and_then(Value::as_str);
        let (method, start) = (text("peft_type").unwrap_or("LORA"), text("init_lora_weights"));
        let changes_the_base =
            start.is_some_and(|start| !["gaussian", "eva", "orthogonal"].contains(&start));
        refuse_settings(
            file,
            &[
                (&format!("peft_type: {method}"), method != "LORA"),
                (&format!("init_lora_weights: {}", start.unwrap_or_default()), changes_the_base),
            ],
        )?;
        let of_gate_up =
            |key| all.get(key)?.as_object().filter(|it| it.len() == 1)?.get(GATE_UP_PATTERN);
        let gate_up_rank =
            of_gate_up("rank_pattern").and_then(Value::as_u64).filter(|&rank| rank > 0);
        let gate_up = gate_up_rank.zip(of_gate_up("alpha_pattern").and_then(Value::as_f64));
        let is_known = |key: &str| gate_up.is_some() && key.ends_with("_pattern");
        refuse_settings(file, &LACKING.map(|key| (key, is_on(key) && !is_known(key))))?;

        let stored: Stored = file.json()?;
        let Some(base) = stored.base_model_name_or_path.filter(|base| !base.is_empty()) else {
            let problem =
                "it names no base model; set base_model_name_or_path to a folder or a hub id";
            return Err(invalid(&file.path, problem));
        };
        let (rank, alpha) = (stored.r, stored.lora_alpha);
        if rank == 0 {
            return Err(invalid(&file.path, "r is 0, but must be at least 1"));
        }
        let lora = |rank: usize, alpha: f64| {
            Lora::new(rank).alpha(if stored.use_rslora {
                alpha * (rank as f64).sqrt()
            } else {
                alpha
            })
        };
        Ok(Self {
            base,
            revision: stored.revision.filter(|revision| revision != "main"),
            path: file.path.clone(),
            lora: lora(rank, alpha),
            of_gate_up: gate_up.map(|(rank, alpha)| lora(rank as usize, alpha)),
            task: stored.task_type,
            copied_modules: stored.modules_to_save.unwrap_or_default(),
            keeps_ties: stored.ensure_weight_tying == Some(true),
            token_indices: stored.trainable_token_indices,
        })
    }

    /// The rank and the factor on the product, of most layers and of those named `gate_up_proj`.
    pub fn ranks_and_scales(&self) -> [(usize, f64); 2] {
        [&self.lora, self.of_gate_up.as_ref().unwrap_or(&self.lora)]
            .map(|it| (it.rank, it.alpha / it.rank as f64))
    }

    /// Its settings, for factors that stay apart from their weights.
    pub fn apart(&self) -> Result<&Lora> {
        let problem = "rank_pattern gives gate_up_proj another rank, so the adapter can only be merged; \
                       export it to a folder, and start from that";
        if self.of_gate_up.is_some() {
            Err(unsupported(&self.path, problem))
        } else {
            Ok(&self.lora)
        }
    }

    /// The settings with which this adapter trains on, given the `layers` that it has factors for.
    /// Fails if the config of `model` asks for others.
    pub fn continued(&self, model: &Model, layers: Vec<String>) -> Result<Lora> {
        let config = model.config();
        let (own, asked) = (self.apart()?, config.lora.as_ref().expect("LoRA was asked for"));
        // rsLoRA's alpha is irrational, and may come back from JSON a digit off.
        let differs = |alpha: &f64| (alpha / own.alpha - 1.0).abs() > 1e-9;
        let difference = if asked.rank != own.rank {
            format!("the rank {}, not {}; continue it with that rank", own.rank, asked.rank)
        } else if let Some(alpha) = asked.chosen_alpha().filter(differs) {
            format!("the alpha {}, not {alpha}; continue it without setting one", own.alpha)
        } else if config.has_chosen_targets && !selects(&asked.targets, model, &layers)? {
            let targets = asked.targets.join(",");
            format!("other targets than {targets}; continue it without setting any")
        } else {
            return Ok(own.clone().dropout(asked.dropout).targets(layers));
        };
        let problem =
            format_args!("the adapter has {difference}, or start a new one from the merged model");
        Err(invalid(&self.path, problem))
    }
}

/// Whether `targets` name all of `layers` and no other layer of `model`.
fn selects(targets: &[String], model: &Model, layers: &[String]) -> Result<bool> {
    let map = model.config().architecture.weight_map();
    let is_named = |path: &str| targets.iter().any(|it| ends_in(path, it));
    let parameters = model.named_parameters()?;
    let paths = parameters.iter().filter_map(|(name, _)| name.strip_suffix(".weight"));
    let named = paths.filter(|path| is_named(path) && !map.is_in_head(&format!("{path}.")));
    Ok(layers.iter().all(|layer| is_named(layer)) && named.count() == layers.len())
}

/// A file that Rushlight adds to those of `peft`.
fn read_own<T: DeserializeOwned>(files: &ModelFiles, name: &'static str) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }

    if !files.adapter_contains(name) {
        return Ok(None);
    }
    let file = files.read(name)?;
    let newest = if name == LABELS { VERSION_WITH_PROBLEM } else { VERSION };
    match file.json()? {
        Versioned { version } if (VERSION..=newest).contains(&version) => file.json().map(Some),
        Versioned { version } => Err(unsupported(
            &file.path,
            format_args!("its version is {version}, not {newest}; use a newer Rushlight"),
        )),
    }
}

/// The labels that an adapter's head was trained for.
pub(crate) fn labels(files: &ModelFiles) -> Result<Option<Labels>> {
    read_own(files, LABELS)
}

/// Whether an adapter records that its base was rounded to four bits.
pub(crate) fn has_rounded_base(files: &ModelFiles) -> Result<bool> {
    match read_own::<Base>(files, BASE)?.and_then(|base| base.bits) {
        None => Ok(false),
        Some(4) => Ok(true),
        Some(bits) => {
            Err(unsupported(&files.name().join(BASE), format_args!("bits is {bits}, not 4")))
        }
    }
}

/// Fails if an adapter records that it was trained on other weights than were loaded.
pub(crate) fn check_base(files: &ModelFiles, origin: &Origin) -> Result<()> {
    match read_own(files, BASE)? {
        Some(Base { weights_checksum, .. }) if weights_checksum != origin.base_checksum => {
            let problem = format_args!(
                "its base model {} has other weights than the adapter was trained on; set \
                 base_model_name_or_path in {CONFIG} to a copy of those, or use the merged model. \
                 To put the adapter on other weights on purpose, delete its {BASE}",
                origin.base
            );
            Err(invalid(files.name(), problem))
        }
        _ => Ok(()),
    }
}

pub(crate) fn saved_files(
    config: &ModelConfig,
    lora: &Lora,
    origin: Option<&Origin>,
) -> SavedFiles {
    let map = config.architecture.weight_map();
    let head: Vec<_> = map.head.iter().filter_map(|path| path.rsplit('.').next()).collect();
    let is_whole = lora.alpha.fract() == 0.0;
    // `transformers` has neither experts nor most routers as linear layers.
    let (mut parameters, mut layers) = (Vec::new(), Vec::new());
    for target in &lora.targets {
        let weight = format!("{target}.weight");
        if is_stack(&weight) {
            parameters.push(target.clone());
        } else if map.experts.is_some()
            && ["router", "mlp.gate"].iter().any(|it| ends_in(target, it))
        {
            parameters.push(weight);
        } else {
            layers.push(target);
        }
    }
    let mut settings = json!({
        "peft_type": "LORA",
        "task_type": config.kind().peft_task(),
        "base_model_name_or_path": origin.map(|origin| &origin.base),
        "r": lora.rank,
        "lora_alpha": if is_whole { json!(lora.alpha as u64) } else { json!(lora.alpha) },
        "lora_dropout": lora.dropout,
        "target_modules": layers,
        "modules_to_save": (!head.is_empty()).then_some(head),
        "fan_in_fan_out": !map.transposed.is_empty() && map.experts.is_none(),
        "bias": "none",
        "inference_mode": true,
    });
    if !parameters.is_empty() {
        // `peft` has no dropout for these, and refuses a config with one.
        (settings["target_parameters"], settings["lora_dropout"]) = (json!(parameters), json!(0.0));
    }
    if let Some(rows) = config.rows_by_table() {
        settings["trainable_token_indices"] = rows;
    }
    let mut files = vec![(CONFIG, settings)];
    if let Some(origin) = origin {
        let mut base = json!({"version": VERSION, "weights_checksum": origin.base_checksum});
        if config.packing == Packing::Rounded {
            base["bits"] = 4.into();
        }
        files.push((BASE, base));
    }
    if config.kind().has_labels() {
        let mut labels = json!({"version": VERSION, "labels": config.label_names()});
        if config.label_problem() != Problem::OneLabel {
            labels["version"] = VERSION_WITH_PROBLEM.into();
            labels["problem_type"] = json!(config.label_problem());
        }
        if let Some(reads_pairs) = config.reads_pairs() {
            labels["reads_pairs"] = reads_pairs.into();
        }
        files.push((LABELS, labels));
    }
    files.into_iter().map(|(name, contents)| (name.to_owned(), pretty(&contents))).collect()
}
