//! The prompts that GRPO's model answers.

use rushlight::{DType, Result};
use rushlight_models::{GenerateSettings, ModelKind, Room};
use serde_json::{Value, json};
use xxhash_rust::xxh3::Xxh3;

use super::Grpo;
use crate::data::{Picked, Prompt};
use crate::errors::invalid;
use crate::passes::check_rows;
use crate::{Content, Event, Examples, Reader, Sampling, Task, Unit};

/// Each needs the room of its longest possible answers.
pub(crate) struct Prompts {
    pub all: Vec<Prompt>,
    /// The answers to each.
    pub generations: usize,
    /// With the defaults filled in.
    pub sampling: Sampling,
    /// Whether a group that has one reward is trained on too.
    pub keeps_even_groups: bool,
    context: usize,
}

impl Prompts {
    pub(super) fn read(reader: &mut Reader<'_>, grpo: &Grpo) -> Result<Self> {
        reader.use_head(ModelKind::CausalLm)?;
        let (source, context) =
            (reader.source(Some(Task::Grpo))?, reader.config()?.context_length());
        let (seq, _) = reader.seq(context)?;
        let remark = &grpo.grading.describe(&source);
        (reader.on_event)(Event::Remark { path: &source.path, remark });
        let all = source.prompts(reader.tokenizer()?, Picked::Filled, grpo.grading.is_own())?;
        for prompt @ Prompt { tokens, place, .. } in &all {
            if tokens.is_empty() {
                return Err(invalid(format_args!(
                    "{place}: the prompt is empty; fill it in or remove the row"
                )));
            }
            prompt.check_length(seq)?;
            reader.config()?.check_tokens(tokens)?;
        }
        grpo.grading.check_prompts(&all)?;
        reader.note_templated(all.iter().any(|prompt| prompt.is_templated))?;
        let (generations, sampling) = (grpo.generations, grpo.sampling.clone());
        let prompts =
            Self { all, generations, sampling, keeps_even_groups: grpo.beta > 0.0, context };
        check_rows(generations, prompts.max_tokens().min(context))?;
        Ok(prompts)
    }

    fn max_tokens(&self) -> usize {
        self.sampling.max_tokens.expect("the defaults are filled in")
    }

    /// How the answers to train on are written, but for their seeds.
    pub fn writing(&self, dtype: DType) -> GenerateSettings {
        self.sampling.for_answers(0, dtype)
    }
}

impl Examples for Prompts {
    fn count(&self) -> usize {
        self.all.len()
    }

    fn scored_noun(&self) -> &'static str {
        "prompts"
    }

    fn unit(&self) -> Unit {
        Unit::Tokens
    }

    fn even_need(&self) -> Option<Room> {
        None
    }

    fn needs(&self, row: usize) -> Vec<Room> {
        let read = self.all[row].tokens.len();
        // The last new token is never read.
        let scored = self.max_tokens().min(self.context + 1 - read);
        vec![Room { tokens: read + scored - 1, scored }; self.generations]
    }

    fn answer(&self, row: usize) -> Option<String> {
        self.all[row].answer.clone()
    }

    fn content(&self, row: usize) -> Content {
        Content::Tokens(self.all[row].tokens.iter().map(|&id| (id, false)).collect())
    }

    fn fingerprint(&self) -> Option<Value> {
        let mut checksum = Xxh3::new();
        for Prompt { tokens, answer, cells, .. } in &self.all {
            checksum.update(json!([tokens, answer, cells]).to_string().as_bytes());
        }
        Some(json!({"rows": self.count(), "checksum": checksum.digest()}))
    }
}
