//! How a text becomes one vector: the files that `sentence-transformers` keeps beside a model.

use rushlight::Result;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::checks::{lacking, refuse_settings};
use crate::errors::invalid;
use crate::file_names::TOKENIZER_CONFIG;
use crate::files::ModelFiles;
use crate::heads::Pooling;
use crate::small_file::{SavedFiles, SmallFile, pretty};

pub(super) const MODULES: &str = "modules.json";
const POOLING: &str = "1_Pooling/config.json";
const NORMALIZE: &str = "2_Normalize/config.json";
const TRANSFORMER: &str = "sentence_bert_config.json";
const GENERAL: &str = "config_sentence_transformers.json";
/// Each way of pooling that is supported, with its switch in older files.
const SWITCHES: [(Pooling, &str); 3] = [
    (Pooling::First, "pooling_mode_cls_token"),
    (Pooling::Mean, "pooling_mode_mean_tokens"),
    (Pooling::Last, "pooling_mode_lasttoken"),
];

#[derive(Clone)]
pub(crate) struct Embedding {
    pub pooling: Pooling,
    pub normalizes: bool,
    /// The tokens to which a text is cut.
    pub longest: Option<usize>,
    /// To be saved again as they are.
    pub files: SavedFiles,
}

#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

impl Embedding {
    /// For a model that has no such files. Every version of `sentence-transformers` reads these.
    pub fn new(pooling: Pooling, width: usize) -> Self {
        let modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")];
        let modules = modules.iter().enumerate().map(|(number, (path, class))| {
            let class = format!("sentence_transformers.models.{class}");
            json!({"idx": number, "name": number.to_string(), "path": path, "type": class})
        });
        let mut settings = json!({"word_embedding_dimension": width});
        for (other, switch) in SWITCHES {
            settings[switch] = (other == pooling).into();
        }
        let files = [(MODULES, modules.collect()), (POOLING, settings)];
        let files = files.map(|(name, contents)| (name.to_owned(), pretty(&contents))).into();
        Self { pooling, normalizes: true, longest: None, files }
    }

    /// Refuses what would make the vectors differ from those of `sentence-transformers`.
    pub fn read(files: &ModelFiles) -> Result<Self> {
        let file = files.read(MODULES)?;
        let modules: Vec<Module> = file.json()?;
        let class = |module: &Module| module.class.rsplit('.').next().unwrap_or("").to_owned();
        let known = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")];
        for (number, module) in modules.iter().enumerate() {
            if known.get(number) != Some(&(&class(module), &module.path)) {
                return Err(lacking(&file, &format!("{} in {:?}", module.class, module.path)));
            }
        }
        if modules.len() < 2 {
            return Err(invalid(&file.path, "it lists no module that pools the tokens"));
        }
        let pooling = pooling(&files.read(POOLING)?)?;
        if let Some(file) = files.read_optional(GENERAL)? {
            let settings: Value = file.json()?;
            let name = settings["default_prompt_name"].as_str().unwrap_or_default();
            let has_prompt = settings["prompts"][name].as_str().is_some_and(|it| !it.is_empty());
            let truncates = !settings["truncate_dim"].is_null();
            refuse_settings(
                &file,
                &[("default_prompt_name", has_prompt), ("truncate_dim", truncates)],
            )?;
        }
        let mut saved = Vec::new();
        for name in [MODULES, POOLING, NORMALIZE, TRANSFORMER, GENERAL] {
            saved.extend(files.read_optional(name)?.map(|file| (name.to_owned(), file.bytes)));
        }
        Ok(Self { pooling, normalizes: modules.len() == 3, longest: longest(files)?, files: saved })
    }
}

fn pooling(file: &SmallFile) -> Result<Pooling> {
    let settings: Map<String, Value> = file.json()?;
    if let Some(mode) = settings.get("pooling_mode") {
        return Pooling::deserialize(mode)
            .map_err(|_| lacking(file, &format!("pooling_mode: {mode}")));
    }
    let is_on =
        |(key, value): &(&String, &Value)| key.starts_with("pooling_mode_") && **value == true;
    let modes = Vec::from_iter(settings.iter().filter(is_on).map(|(key, _)| key.as_str()));
    match SWITCHES.iter().find(|(_, switch)| modes == [*switch]) {
        Some(&(pooling, _)) => Ok(pooling),
        None if modes.is_empty() => Ok(Pooling::Mean),
        None => Err(lacking(file, &modes.join(" with "))),
    }
}

/// Newer versions of `sentence-transformers` keep it with the tokenizer.
fn longest(files: &ModelFiles) -> Result<Option<usize>> {
    let mut longest = None;
    if let Some(file) = files.read_optional(TRANSFORMER)? {
        let settings: Value = file.json()?;
        refuse_settings(&file, &[("do_lower_case", settings["do_lower_case"] == true)])?;
        longest = settings["max_seq_length"].as_u64();
    }
    if let (None, Some(file)) = (longest, files.read_optional(TOKENIZER_CONFIG)?) {
        longest = file.json::<Value>()?["model_max_length"].as_u64();
    }
    Ok(longest.filter(|&count| count > 0).and_then(|count| count.try_into().ok()))
}
