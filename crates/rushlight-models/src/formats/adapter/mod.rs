//! The files of a LoRA adapter, as `peft` reads and writes them.

mod config;
mod tables;

use rushlight::Result;
use rushlight::nn::Lora;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

pub(crate) use self::config::AdapterConfig;
pub(crate) use self::tables::TableChanges;
use crate::config::Packing;
use crate::errors::{invalid, unsupported};
use crate::file_names::ADAPTER_CONFIG;
use crate::formats::expert_names::is_stack;
use crate::formats::weight_map::ends_in;
use crate::small_file::{SavedFiles, pretty};
use crate::{ModelConfig, ModelFiles, Problem};

/// `peft` has no place for a classifier's labels, and a `config.json` would make `transformers`
/// take the folder for a whole model.
const LABELS: &str = "labels.json";
/// What the base model was like. `peft` would warn of an entry of ours in its config.
const BASE: &str = "base_model.json";
/// Of both these files.
const VERSION: u32 = 1;
/// Of labels with a `problem_type`, which a reader of the first version would pass over.
const VERSION_WITH_PROBLEM: u32 = 2;

/// The model that an adapter was trained on.
pub(crate) struct BaseModel {
    /// For the adapter to find it by.
    pub name: String,
    /// For the adapter to recognize it by. It leaves out a classifier's head.
    pub checksum: u32,
}

#[derive(Deserialize)]
pub(crate) struct Labels {
    pub labels: Vec<String>,
    #[serde(default)]
    pub problem_type: Problem,
    pub reads_pairs: Option<bool>,
}

#[derive(Deserialize)]
struct StoredBase {
    weights_checksum: u32,
    /// 4 if those weights were rounded as they loaded.
    bits: Option<u8>,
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
    match read_own::<StoredBase>(files, BASE)?.and_then(|base| base.bits) {
        None => Ok(false),
        Some(4) => Ok(true),
        Some(bits) => {
            Err(unsupported(&files.name().join(BASE), format_args!("bits is {bits}, not 4")))
        }
    }
}

/// Fails if an adapter records that it was trained on other weights than were loaded.
pub(crate) fn check_base(files: &ModelFiles, loaded: &BaseModel) -> Result<()> {
    match read_own(files, BASE)? {
        Some(StoredBase { weights_checksum, .. }) if weights_checksum != loaded.checksum => {
            let problem = format_args!(
                "its base model {} has other weights than the adapter was trained on; set \
                 base_model_name_or_path in {ADAPTER_CONFIG} to a copy of those, or use the merged model. \
                 To put the adapter on other weights on purpose, delete its {BASE}",
                loaded.name
            );
            Err(invalid(files.name(), problem))
        }
        _ => Ok(()),
    }
}

pub(crate) fn saved_files(
    config: &ModelConfig,
    lora: &Lora,
    base: Option<&BaseModel>,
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
        "base_model_name_or_path": base.map(|base| &base.name),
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
    let mut files = vec![(ADAPTER_CONFIG, settings)];
    if let Some(base) = base {
        let mut stored = json!({"version": VERSION, "weights_checksum": base.checksum});
        if config.packing == Packing::Rounded {
            stored["bits"] = 4.into();
        }
        files.push((BASE, stored));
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
