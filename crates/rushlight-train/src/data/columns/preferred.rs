//! Works out the columns of preferences.

use super::guess::Header;
use super::usual::{CHAT, JUDGEMENT, PREFERENCES, PROMPT};
use super::{Asked, Layout, Turns};
use crate::{Reading, Task};

impl Header<'_> {
    /// Two answers in each row, if those are asked for or may be taken.
    pub(super) fn preference(&self, asked: &Asked) -> Result<Option<Layout>, String> {
        let given = &self.reading.columns;
        let is_asked = asked.task == Some(Task::Dpo);
        // Who names only the response has chosen to learn that alone.
        let is_open = given.text.is_none()
            && given.label.is_none()
            && given.pair.is_none()
            && given.response.is_some() == given.negative.is_some();
        if !(is_asked || (asked.may_prefer && is_open)) {
            return Ok(None);
        }
        if given.text.is_some() || given.label.is_some() || given.pair.is_some() {
            return Err("--task dpo takes --prompt-column, --response-column and --negative-column, and no other".into());
        }
        let (chosen, rejected) = (self.named(&given.response)?, self.named(&given.negative)?);
        let found = PREFERENCES.iter().find_map(|[better, worse]| {
            let better = chosen.clone().or_else(|| self.first_of(&[better], &[]));
            better.zip(rejected.clone().or_else(|| self.first_of(&[worse], &[])))
        });
        let Some((chosen, rejected)) = found else {
            if is_asked {
                return Err("--task dpo needs a chosen and a rejected answer; name them with --response-column and --negative-column".into());
            }
            return Ok(None);
        };
        let taken = [&Some(chosen.clone()), &Some(rejected.clone())];
        let usual = || self.first_of(&[PROMPT, CHAT].concat(), &taken);
        let turns = match self.named(&given.prompt)?.or_else(usual) {
            Some(prompt) => self.pair(prompt, Some(chosen)).without_reasoning(),
            None => Turns::Listed(chosen),
        };
        Ok(Some(Layout::Preference { chosen: self.chat(turns).into(), rejected }))
    }
}

impl Turns {
    /// A column of reasoning does not say which of two answers it led to.
    fn without_reasoning(mut self) -> Self {
        if let Self::Pair { reasoning, .. } = &mut self {
            *reasoning = None;
        }
        self
    }
}

/// The one of `names` that may say whether an answer is a good one.
pub(crate) fn judgement_among(
    names: &[String],
    reading: &Reading,
) -> Result<Option<String>, String> {
    let names = names.iter().map(String::as_str).filter(|name| !reading.ignores(name));
    let header = Header { names: names.collect(), reading };
    Ok(header.named(&reading.columns.label)?.or_else(|| header.first_of(JUDGEMENT, &[])))
}
