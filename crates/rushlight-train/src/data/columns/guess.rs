//! Works out from a table's column names what its rows are.

use serde_json::Value;

use super::usual::{
    BESIDE_MESSAGES, CHAT, CONTEXT, DERIVED, HISTORY, INDEX, ORIGINAL, PROMPT, REASONING, RESPONSE,
    SUBJECT, TEXT, is_one_of,
};
use super::{Asked, Layout, Purpose, Turns};
use crate::data::record::is_list_of_objects;
use crate::data::table::same_name;
use crate::data::{Reading, Task};
use crate::errors::{listed, suggestion};

pub(super) const NO_TEXT: &str = "no column is plainly the text; name it with --text-column";

impl Layout {
    /// `first` holds a value of each of `names`. The error says what is missing, and which columns
    /// there are.
    pub fn guess(
        names: &[&str],
        first: &[Value],
        reading: &Reading,
        asked: &Asked,
    ) -> Result<Self, String> {
        let kept = names.iter().copied().filter(|name| !reading.ignores(name));
        let header = Header { names: kept.collect(), reading };
        let value = |column: &str| first.get(names.iter().position(|name| *name == column)?);
        let layout = match asked.purpose {
            _ if !asked.columns.is_empty() => {
                let found = asked
                    .columns
                    .iter()
                    .filter_map(|name| header.named(&Some(name.clone())).transpose());
                found.collect::<Result<_, _>>().map(Self::Named)
            }
            Purpose::Language if asked.is_answering => header.to_answer(&value),
            Purpose::Language if let Some(found) = header.preference(asked).transpose() => found,
            Purpose::Language => match header.for_language(&value) {
                language @ (Ok(Self::Text { .. }) | Err(_))
                    if asked.may_switch && header.has_other_answers() =>
                {
                    header.with_answers(None, &value).or(language)
                }
                language => language,
            },
            Purpose::Labelled => header.with_answers(asked.task, &value),
            Purpose::Predict => header.without_answers(asked.task, &value),
        };
        let layout =
            layout.map_err(|problem| format!("{problem}. The columns are {}", listed(names)))?;
        let used = layout.columns();
        for name in &used {
            if names.iter().filter(|other| *other == name).count() > 1 {
                return Err(format!("two columns are named {name:?}; rename one"));
            }
            if used.iter().filter(|other| *other == name).count() > 1 {
                return Err(format!("the column {name:?} is named for two uses; give two columns"));
            }
        }
        Ok(layout)
    }
}

pub(super) struct Header<'a> {
    pub names: Vec<&'a str>,
    pub reading: &'a Reading,
}

impl Header<'_> {
    fn for_language<'v>(
        &self,
        first: &dyn Fn(&str) -> Option<&'v Value>,
    ) -> Result<Layout, String> {
        let Reading { task, columns: given, .. } = self.reading;
        let is_labelled = given.label.is_some() && *task != Some(Task::Kto);
        if is_labelled || given.pair.is_some() || given.negative.is_some() {
            return Err("a language model's text takes no --label-column, --pair-column or --negative-column; train \
                        with --task classify, embed or kto, or name the label with --response-column"
                .into());
        }
        let is_pair = given.prompt.is_some() || given.response.is_some();
        if is_pair && (given.text.is_some() || *task == Some(Task::Text)) {
            return Err("--prompt-column and --response-column go with neither --text-column nor --task text".into());
        }
        if *task == Some(Task::Completion) {
            return match self.prompt_and_response()? {
                Some((prompt, completion)) => Ok(Layout::Completion { prompt, completion }),
                None => Err("--task completion needs a prompt and a completion; name them with --prompt-column and --response-column".into()),
            };
        }
        let mut text = self.named(&given.text)?;
        if text.is_none() && *task != Some(Task::Text) {
            if !is_pair && let Some(turns) = self.first_of(CHAT, &[]) {
                return Ok(self.chat(Turns::Listed(turns)));
            }
            if let Some((prompt, response)) = self.prompt_and_response()? {
                return Ok(self.chat(self.pair(prompt, Some(response))));
            }
            if is_pair {
                return Err("name both --prompt-column and --response-column".into());
            }
            if self.find("role").is_some() {
                return Err("each row is a single message; put a chat's messages in a list named \"messages\"".into());
            }
        }
        if text.is_none() {
            text = self.one_of(TEXT, "--text-column", &None)?.or_else(|| self.only_other(&[]));
        }
        let Some(text) = text else {
            if self.find("chosen").and(self.find("rejected")).is_some() {
                return Err("the rows are pairs of answers, which only --task dpo reads; to use the better ones alone, add --response-column chosen".into());
            }
            let mut problem = format!("{NO_TEXT}, or give --prompt-column and --response-column");
            if self.find("chosen").or(self.find("rejected")).is_some() {
                problem += ". Pairs of answers need both \"chosen\" and \"rejected\", or else --response-column and --negative-column";
            }
            return Err(problem);
        };
        // The values decide, since any name may hold chats, and a chat's name may hold prose.
        let is_chats = match first(&text) {
            None | Some(Value::Null) => is_one_of(&text, CHAT),
            // Version 1 learned such text under any other name as it stood.
            Some(Value::String(_)) if self.reading.is_version_1 && !is_one_of(&text, CHAT) => false,
            Some(value) => is_list_of_objects(value),
        };
        match (is_chats, task) {
            (true, Some(Task::Text)) => {
                Err(format!("{text:?} holds chats, not plain text; leave out --task text"))
            }
            (true, _) => Ok(self.chat(Turns::Listed(text))),
            (false, _) => Ok(Layout::Text { text }),
        }
    }

    /// As for training, but a prompt needs no response.
    fn to_answer<'v>(&self, first: &dyn Fn(&str) -> Option<&'v Value>) -> Result<Layout, String> {
        let Reading { task, columns: given, .. } = self.reading;
        let layout = self.for_language(first);
        let has_turns = matches!(layout, Ok(Layout::Chat { .. } | Layout::Completion { .. }));
        if has_turns || given.text.is_some() || given.response.is_some() || given.label.is_some() {
            return layout;
        }
        match (self.named(&given.prompt)?.or_else(|| self.first_of(PROMPT, &[])), task) {
            (None, _) => layout,
            (Some(text), Some(Task::Text | Task::Completion)) => Ok(Layout::Text { text }),
            (Some(prompt), _) => Ok(self.chat(self.pair(prompt, None))),
        }
    }

    fn prompt_and_response(&self) -> Result<Option<(String, String)>, String> {
        let given = &self.reading.columns;
        let (prompt, response) = (self.named(&given.prompt)?, self.named(&given.response)?);
        let is_given = prompt.is_some() || response.is_some();
        let mut prompt = prompt.or_else(|| self.first_of(PROMPT, &[&response]));
        let mut response = response.or_else(|| self.first_of(RESPONSE, &[&prompt]));
        if is_given {
            prompt = prompt.or_else(|| {
                self.first_of(CHAT, &[&response]).or_else(|| self.only_other(&[&response]))
            });
            response = response.or_else(|| self.only_other(&[&prompt]));
        }
        // A run of version 1 learned such a table's text alone, and goes on with that.
        if !self.reading.is_version_1 {
            response = response.or_else(|| self.first_of(DERIVED, &[&prompt]));
            prompt = prompt.or_else(|| self.first_of(&[TEXT, ORIGINAL].concat(), &[&response]));
        }
        Ok(prompt.zip(response))
    }

    pub(super) fn pair(&self, prompt: String, response: Option<String>) -> Turns {
        let is_instruction = same_name(&prompt, "instruction");
        // A run of version 1 goes on without the columns that it began without.
        let takes_all = !self.reading.is_version_1;
        let is_usual = takes_all && self.first_of(PROMPT, &[]).as_ref() == Some(&prompt);
        // A column that the user chose over the usual one is taken as it is.
        let is_alone = self.reading.columns.prompt.is_some() && !is_instruction && !is_usual;
        let mut following = CONTEXT.to_vec();
        if is_instruction && takes_all {
            following.splice(..0, SUBJECT.iter().copied());
        }
        if takes_all && response.iter().any(|it| it.to_lowercase().starts_with("target")) {
            following.extend(ORIGINAL);
        }
        let following = following.iter().filter_map(|name| self.find(name));
        let following = following
            .filter(|name| !is_alone && *name != prompt && Some(name) != response.as_ref());
        let context = following.collect();
        let taken = [&Some(prompt.clone()), &response];
        let history = if is_alone { None } else { self.first_of(HISTORY, &taken) };
        let reasoning = if takes_all { self.first_of(REASONING, &taken) } else { None };
        Turns::Pair { history, prompt, context, reasoning, response }
    }

    pub(super) fn chat(&self, turns: Turns) -> Layout {
        let found = |names: &&'static [&str]| Some((names[0], self.first_of(names, &[])?));
        Layout::Chat { turns, beside: BESIDE_MESSAGES.iter().filter_map(found).collect() }
    }

    fn find(&self, wanted: &str) -> Option<String> {
        let exact = self.names.iter().find(|name| **name == wanted);
        exact
            .or_else(|| self.names.iter().find(|name| same_name(name, wanted)))
            .map(|&name| name.to_owned())
    }

    pub(super) fn named(&self, given: &Option<String>) -> Result<Option<String>, String> {
        let Some(given) = given else { return Ok(None) };
        let missing = || format!("there is no column {given:?}{}", suggestion(given, &self.names));
        self.find(given).map(Some).ok_or_else(missing)
    }

    pub(super) fn first_of(&self, usual: &[&str], taken: &[&Option<String>]) -> Option<String> {
        let mut found = usual.iter().filter_map(|name| self.find(name));
        found.find(|name| taken.iter().all(|taken| taken.as_ref() != Some(name)))
    }

    /// The column with the first of the `usual` names, or else the only one with any of them.
    pub(super) fn one_of(
        &self,
        usual: &[&str],
        flag: &str,
        taken: &Option<String>,
    ) -> Result<Option<String>, String> {
        let found: Vec<_> =
            usual.iter().filter_map(|name| self.first_of(&[name], &[taken])).collect();
        match &found[..] {
            [one, other, ..] if !same_name(one, usual[0]) => Err(format!(
                "both {one:?} and {other:?} could be the {}; choose with {flag}",
                usual[0]
            )),
            _ => Ok(found.into_iter().next()),
        }
    }

    /// The one column that is left beside `taken`, if it has a name rather than a first row's text.
    pub(super) fn only_other(&self, taken: &[&Option<String>]) -> Option<String> {
        let mut others = self.names.iter().filter(|name| {
            taken.iter().all(|taken| taken.as_deref() != Some(name)) && !is_one_of(name, INDEX)
        });
        let is_name =
            |name: &str| name.split_whitespace().count() <= 3 && !name.contains(['.', '?', '!']);
        let only = others.next().filter(|name| others.next().is_none() && is_name(name));
        only.map(|&name| name.to_owned())
    }
}
