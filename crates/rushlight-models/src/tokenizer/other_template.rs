//! Gives a tokenizer a chat template that is not its model's.

use std::path::Path;

use rushlight::Result;
use serde_json::{Map, Value};

use super::{PROCESSOR_TEMPLATE, Tokenizer};
use crate::ModelFiles;
use crate::chat::Sources;
use crate::errors::invalid;
use crate::file_names::{TEMPLATE_FILE, TOKENIZER_CONFIG, TOOL_TEMPLATE_FILE};
use crate::small_file::{self, SmallFile, pretty};

const SETTING: &str = "chat_template";

impl Tokenizer {
    /// Takes the chat template in the file `from`, or that of the model with that folder or hub id.
    /// It is saved with the tokenizer, in place of the model's own.
    pub fn use_chat_template(&mut self, from: impl AsRef<Path>) -> Result<()> {
        let from = from.as_ref();
        let sources = sources(from)?;
        self.files.retain(|file| {
            ![TEMPLATE_FILE, TOOL_TEMPLATE_FILE, PROCESSOR_TEMPLATE].contains(&file.name)
        });
        self.carried.retain(|(name, _)| !name.contains(SETTING));
        // Some tools prefer the setting to the file.
        if let Some(file) = self.files.iter_mut().find(|file| file.name == TOKENIZER_CONFIG) {
            let mut settings: Map<String, Value> = file.json()?;
            settings.shift_remove(SETTING);
            file.bytes = pretty(&settings.into());
        }
        let texts = [
            (TEMPLATE_FILE, Some(&sources.default)),
            (TOOL_TEMPLATE_FILE, sources.for_tools.as_ref()),
        ];
        for (name, text) in texts {
            let file =
                |text: &String| SmallFile { name, path: from.into(), bytes: text.clone().into() };
            self.files.extend(text.map(file));
        }
        self.chat.replace(from, sources);
        self.known_dialect.take();
        self.dialect().map(drop)
    }
}

fn sources(from: &Path) -> Result<Sources> {
    let is_named_as_file = from.extension().is_some_and(|end| end == "jinja" || end == "json");
    if !from.is_file() && !is_named_as_file {
        let other = Tokenizer::load(&ModelFiles::open(from, |_download| {})?)?;
        return other
            .chat
            .own_sources()
            .ok_or_else(|| invalid(from, "it has no chat template to take"));
    }
    // A tokenizer's config may be far larger than the template in it.
    let bytes = small_file::read(from, small_file::LARGEST)?;
    let file = SmallFile { name: TEMPLATE_FILE, path: from.into(), bytes };
    let default = match file.json::<Map<String, Value>>() {
        Ok(settings) => settings.get(SETTING).and_then(Value::as_str).map(str::to_owned),
        Err(_) => {
            let text = file.text()?;
            (text.contains("{%") || text.contains("{{")).then(|| text.to_owned())
        }
    };
    let problem = "it is neither a Jinja template nor JSON with a \"chat_template\"";
    Ok(Sources { default: default.ok_or_else(|| invalid(from, problem))?, for_tools: None })
}
