//! Predicting the next token of plain text, or of the answers in chats.

use rushlight::{Device, Result};
use rushlight_models::{CausalLm, ModelConfig, ModelKind, Room, Tokens};
use serde_json::Value;

use super::chats::Chats;
use super::windows::Windows;
use crate::data::Encoding;
use crate::errors::invalid;
use crate::passes::check_rows;
use crate::{Content, Defaults, Examples, Loss, Objective, PassRows, Reader, Start, Task, Unit};

/// Long enough for a few paragraphs, and short enough for quick steps on a CPU.
const WINDOW_SEQ: usize = 256;
const BATCH: usize = 8;

/// The tasks `text`, `chat` and `completion`: the cross-entropy of each scored token.
#[derive(Clone, Copy, Debug, Default)]
pub struct Language;

/// Windows of plain text, or chats.
pub struct LanguageRows(Kind);

enum Kind {
    Text(Windows),
    Chats(Box<Chats>),
}

impl Objective for Language {
    type Data = LanguageRows;
    type Model = CausalLm;
    type Batch = Tokens;

    fn read(&mut self, reader: &mut Reader<'_>) -> Result<LanguageRows> {
        reader.use_head(ModelKind::CausalLm)?;
        let (source, context) = (reader.source(None)?, reader.config()?.context_length());
        if source.task() != Task::Text {
            return Ok(Chats::read(reader, source)?.0.into());
        }
        let (seq, _) = reader.seq(WINDOW_SEQ.min(context))?;
        check_rows(reader.batch.unwrap_or(BATCH), seq)?;
        let Some(end) = reader.tokenizer()?.eos_token() else {
            return Err(invalid(
                "the model's tokenizer has no eos_token to end a document with; name one in tokenizer_config.json",
            ));
        };
        let store = reader.tokenize(&source, Encoding::Documents { end })?;
        if store.summary.tokens < 2 {
            let path = reader.path().display();
            return Err(invalid(format_args!(
                "the model's tokenizer finds no tokens in {path}; give other text"
            )));
        }
        Ok(Windows::new(store, seq, end).into())
    }

    fn model(&self, start: &Start<'_>) -> Result<CausalLm> {
        start.pretrained()
    }

    fn collate(&self, data: &LanguageRows, pass: &PassRows, device: &Device) -> Result<Tokens> {
        Ok(match &data.0 {
            Kind::Text(windows) => windows.tokens_of(pass, device),
            Kind::Chats(chats) => chats.tokens_of(pass, device),
        })
    }

    fn loss(&self, model: &CausalLm, tokens: &Tokens) -> Loss {
        model.summed_loss(tokens).into()
    }

    fn defaults(&self, _: Option<&ModelConfig>) -> Defaults {
        Defaults { batch: BATCH, lr: 1e-4, lora_lr: 2e-4, epochs: 1..=1, dropout: None }
    }
}

impl From<Windows> for LanguageRows {
    fn from(windows: Windows) -> Self {
        Self(Kind::Text(windows))
    }
}

impl From<Chats> for LanguageRows {
    fn from(chats: Chats) -> Self {
        Self(Kind::Chats(chats.into()))
    }
}

impl LanguageRows {
    pub(crate) fn windows(&self) -> Option<&Windows> {
        if let Kind::Text(windows) = &self.0 { Some(windows) } else { None }
    }

    pub(crate) fn chats(&self) -> Option<&Chats> {
        if let Kind::Chats(chats) = &self.0 { Some(chats) } else { None }
    }

    fn rows(&self) -> &dyn Examples {
        match &self.0 {
            Kind::Text(windows) => windows,
            Kind::Chats(chats) => &**chats,
        }
    }
}

impl Examples for LanguageRows {
    fn count(&self) -> usize {
        self.rows().count()
    }

    fn scored_in(&self, row: usize) -> usize {
        self.rows().scored_in(row)
    }

    fn scored_noun(&self) -> &'static str {
        "tokens"
    }

    fn unit(&self) -> Unit {
        Unit::Tokens
    }

    fn even_need(&self) -> Option<Room> {
        self.rows().even_need()
    }

    fn needs(&self, row: usize) -> Vec<Room> {
        self.rows().needs(row)
    }

    fn content(&self, row: usize) -> Content {
        self.rows().content(row)
    }

    fn parts(&self, row: usize) -> Vec<Content> {
        self.rows().parts(row)
    }

    fn fingerprint(&self) -> Option<Value> {
        self.rows().fingerprint()
    }

    fn scored(&self) -> usize {
        self.rows().scored()
    }
}
