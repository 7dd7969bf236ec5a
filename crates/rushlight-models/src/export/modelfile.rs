//! The file from which `ollama create` makes a model of a GGUF file.

use std::fs;
use std::path::{Path, PathBuf};

use rushlight::Result;

use super::vocabulary::Vocabulary;
use crate::Tokenizer;
use crate::chat::Frame;
use crate::errors::{cannot_write, invalid};

const NAME: &str = "Modelfile";

pub(super) struct Modelfile {
    path: PathBuf,
    text: String,
}

impl Modelfile {
    /// Where another model has the usual name, it is named after `gguf`.
    pub fn new(gguf: &Path, tokenizer: &Tokenizer, vocabulary: &Vocabulary) -> Result<Self> {
        let name = gguf.file_name().and_then(|name| name.to_str()).filter(|name| fits_quotes(name));
        let name = name
            .ok_or_else(|| invalid(gguf, "a Modelfile cannot name it; choose a plainer --out"))?;
        let mut text = format!("FROM \"./{name}\"\n");
        if tokenizer.has_chat_template() {
            match tokenizer.template_frame()? {
                Some(frame) => {
                    text += &format!(
                        "TEMPLATE \"\"\"{}\"\"\"\n",
                        template(&frame, vocabulary.start.as_deref())
                    )
                }
                None => log::warn!(
                    "the chat template has no simple form for the Modelfile, so Ollama will choose one from the GGUF file's"
                ),
            }
        }
        for stop in vocabulary.stops.iter().filter(|stop| fits_quotes(stop)) {
            text += &format!("PARAMETER stop \"{stop}\"\n");
        }
        let [usual, own] = [gguf.with_file_name(NAME), gguf.with_extension(NAME)];
        let is_free = |path: &PathBuf| {
            path.symlink_metadata().is_err() || fs::read(path).is_ok_and(|it| it == text.as_bytes())
        };
        match [usual, own.clone()].into_iter().find(is_free) {
            Some(path) => Ok(Self { path, text }),
            None => Err(invalid(&own, "it is there already; remove it, or choose another --out")),
        }
    }

    pub fn write(self) -> Result<PathBuf> {
        fs::write(&self.path, self.text).map_err(|error| cannot_write(&self.path, error))?;
        Ok(self.path)
    }
}

/// A Modelfile has no escapes.
fn fits_quotes(text: &str) -> bool {
    !text.contains(|character: char| character == '"' || character.is_control())
}

/// `frame` in Go's templates. Ollama puts the token `start` before it.
fn template(
    Frame { opening, around_system, between, handover }: &Frame,
    start: Option<&str>,
) -> String {
    let first =
        |text: &str| literal(start.and_then(|start| text.strip_prefix(start)).unwrap_or(text));
    let [opening, before_system] = [opening, &around_system[0]].map(|text| first(text));
    let [after_system, after_question, after_answer, handover] =
        [&around_system[1], &between[0], &between[1], handover].map(|text| literal(text));
    let lines = [
        &format!(
            "{{{{- if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{opening}{{{{ end }}}}"
        ),
        "{{- range $at, $message := .Messages }}",
        "{{- $last := eq (len (slice $.Messages $at)) 1 }}",
        "{{- if eq .Role \"assistant\" }}{{ .Content }}",
        &format!("{{{{- if not $last }}}}{after_answer}{{{{ end }}}}"),
        "{{- else if ne .Role \"system\" }}{{ .Content }}",
        &format!("{{{{- if $last }}}}{handover}{{{{ else }}}}{after_question}{{{{ end }}}}"),
        "{{- end }}{{ end }}",
    ];
    lines.join("\n")
}

/// An action that writes `text`, in which nothing is then taken for syntax.
fn literal(text: &str) -> String {
    let escaped = text.chars().map(|character| match character {
        '\n' => r"\n".to_owned(),
        _ if character.is_control() || "\"\\".contains(character) => {
            format!(r"\u{:04x}", u32::from(character))
        }
        _ => character.to_string(),
    });
    format!("{{{{ \"{}\" }}}}", String::from_iter(escaped))
}
