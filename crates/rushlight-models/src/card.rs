//! The `README.md` of a saved model, which the hub shows as its card.

use std::fmt::{self, Display, Formatter};

use rushlight::Result;

use crate::{ModelConfig, ModelFiles, ModelKind};

const SEAL: &str = "\n<!-- rushlight card 1 ";

/// It is made to be published, so none of its texts may be a local path or come from the data.
pub struct ModelCard {
    /// Its id on the hub.
    base: Option<String>,
    model_type: String,
    kind: ModelKind,
    /// What it was trained for, if that is known.
    pub task: Option<String>,
    /// The ids of those that are on the hub.
    pub data_sets: Vec<String>,
    /// Each flag and its value.
    pub settings: Vec<[String; 2]>,
    /// Each measure on the validation data, before and after training.
    pub results: Vec<[String; 3]>,
    /// A sentence on how far the training went.
    pub outcome: Option<String>,
}

impl ModelCard {
    /// Its name in a folder.
    pub const FILE: &str = "README.md";

    /// That of a model with `config`, which began with the weights of `start`.
    pub fn new(start: Option<&ModelFiles>, config: &ModelConfig) -> Self {
        Self {
            base: start.and_then(ModelFiles::hub_id),
            model_type: config.describe()["model_type"].as_str().unwrap_or_default().to_owned(),
            kind: config.kind(),
            task: None,
            data_sets: Vec::new(),
            settings: Vec::new(),
            results: Vec::new(),
            outcome: None,
        }
    }

    /// Its text, which ends with a checksum.
    pub fn to_markdown(&self) -> String {
        sealed(&self.to_string())
    }

    /// Whether `text` is a card that nobody has edited, and that a newer one may thus replace.
    pub fn is_untouched(text: &str) -> bool {
        text.rsplit_once(SEAL).is_some_and(|(body, _)| sealed(body) == text)
    }
}

fn sealed(body: &str) -> String {
    format!("{body}{SEAL}{:08x} -->\n", crc32fast::hash(body.as_bytes()))
}

/// The card of `files`, unless it is somebody else's on the hub.
pub(crate) fn stored(files: &ModelFiles) -> Result<Option<String>> {
    if files.adapter().is_some() && !files.adapter_contains(ModelCard::FILE) {
        return Ok(None);
    }
    let file = files.read_optional(ModelCard::FILE)?;
    Ok(file
        .and_then(|file| String::from_utf8(file.bytes).ok())
        .filter(|text| files.name().is_dir() || text.contains(SEAL)))
}

impl Display for ModelCard {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let pipeline = match self.kind {
            ModelKind::CausalLm => "text-generation",
            ModelKind::TextClassifier => "text-classification",
            ModelKind::TokenClassifier => "token-classification",
            ModelKind::ImageClassifier => "image-classification",
            ModelKind::Embedder => "sentence-similarity",
        };
        write!(out, "---\npipeline_tag: {pipeline}\ntags:\n- rushlight\n")?;
        if let Some(base) = &self.base {
            writeln!(out, "base_model: {base:?}")?;
        }
        if !self.data_sets.is_empty() {
            writeln!(out, "datasets: {:?}", self.data_sets)?;
        }
        write!(out, "---\n\n# Model card\n\nThis is a `{}` model", plain(&self.model_type))?;
        if let Some(base) = &self.base {
            write!(out, " that is based on `{base}`")?;
        }
        match &self.task {
            Some(task) => write!(out, ". Rushlight trained it for the task `{task}`.")?,
            None => write!(out, ". Rushlight saved it.")?,
        }
        if let Some(outcome) = &self.outcome {
            write!(out, " {outcome}")?;
        }
        writeln!(out)?;
        table(
            out,
            "Results on the validation data",
            ["Measure", "Before", "After"],
            &self.results,
        )?;
        table(out, "Settings", ["Flag", "Value"], &self.settings)
    }
}

fn table<const N: usize>(
    out: &mut Formatter<'_>,
    title: &str,
    heads: [&str; N],
    rows: &[[String; N]],
) -> fmt::Result {
    if !rows.is_empty() {
        writeln!(out, "\n## {title}\n\n| {} |\n|{}", heads.join(" | "), "---|".repeat(N))?;
    }
    let cells = |row: &[String; N]| row.each_ref().map(|cell| format!("`{}`", plain(cell)));
    rows.iter().try_for_each(|row| writeln!(out, "| {} |", cells(row).join(" | ")))
}

/// Without what could end a span of code or a table's cell.
fn plain(text: &str) -> String {
    text.replace(|character: char| character.is_control() || "`|".contains(character), " ")
}
