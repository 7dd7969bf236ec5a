//! Reads `adapter_config.json`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rushlight::Result;
use rushlight::nn::Lora;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::checks::refuse_settings;
use crate::errors::{invalid, unsupported};
use crate::small_file::SmallFile;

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
    pub path: PathBuf,
    lora: Lora,
    /// `peft` doubles the rank of `gate_up_proj` where it was asked for `gate_proj` and `up_proj`.
    of_gate_up: Option<Lora>,
    /// Such as `SEQ_CLS`.
    pub task: Option<String>,
    /// The ends of the paths of modules that were copied and trained whole.
    pub(super) copied_modules: Vec<String>,
    pub(super) keeps_ties: bool,
    pub(super) token_indices: Option<TokenIndices>,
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

/// `trainable_token_indices`: the rows that an adapter replaces.
#[derive(Deserialize)]
#[serde(untagged, expecting = "trainable_token_indices must list token ids")]
pub(super) enum TokenIndices {
    OfEmbedding(Vec<u32>),
    ByModule(BTreeMap<String, Vec<u32>>),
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
}
