//! Works out the columns of the tasks that are not a language model's.

use serde_json::Value;

use super::guess::{Header, NO_TEXT};
use super::usual::{
    ANCHOR, CHAT, CLASS, LABEL, PAIRS, POSITIVE, TAGS, TEXT, VALUE, WORDS, is_one_of,
};
use super::{Layout, Purpose};
use crate::data::record::{self, is_list, is_list_of_objects};
use crate::data::table::conll;
use crate::data::targets;
use crate::{Columns, Reading, Task};

/// The first row's value in a column.
pub(super) type First<'a, 'v> = &'a dyn Fn(&str) -> Option<&'v Value>;

impl Layout {
    /// For a CoNLL file of `width` fields, which has its words and its tags in the `usual` ones, unless
    /// the user gives their numbers.
    pub fn of_conll(
        usual: [Option<usize>; 2],
        width: usize,
        reading: &Reading,
        purpose: Purpose,
    ) -> Result<Self, String> {
        let field = |given: &Option<String>, usual: Option<usize>| match given
            .as_ref()
            .map(|it| it.parse())
        {
            None => Ok(usual.map(|index| conll::column(index + 1))),
            Some(Ok(number)) if (1..=width).contains(&number) => Ok(Some(conll::column(number))),
            Some(_) => {
                Err(format!("the columns of a CoNLL file are named by their numbers, 1 to {width}"))
            }
        };
        let words = field(&reading.columns.text, usual[0])?.expect("it has words");
        match field(&reading.columns.label, usual[1])? {
            _ if purpose == Purpose::Predict => Ok(Self::Words { words, tags: None }),
            None => Err("its words have no tags; put each word's tag after it on its line".into()),
            tags => Ok(Self::Words { words, tags }),
        }
    }
}

impl Header<'_> {
    /// Rows with what a model should say of them, for `task` or for any that they suit.
    pub(super) fn with_answers(
        &self,
        task: Option<Task>,
        first: First<'_, '_>,
    ) -> Result<Layout, String> {
        self.refuse_chat_columns()?;
        let given = &self.reading.columns;
        // A run of version 1 knew only one text with its label.
        let guesses = task.is_none() && !self.reading.is_version_1;
        if task == Some(Task::Tag) || guesses {
            let (words, tags) =
                (self.named_or(&given.text, WORDS)?, self.named_or(&given.label, TAGS)?);
            let holds_list = |column: &String| first(column).is_some_and(is_list);
            match words.zip(tags) {
                Some((words, tags)) if !guesses || (holds_list(&words) && holds_list(&tags)) => {
                    return Ok(Layout::Words { words, tags: Some(tags) });
                }
                _ if guesses => {}
                _ => return Err("--task tag needs lists of words and of tags; name them with --text-column and --label-column".into()),
            }
        }
        // A `positive` may also be a label of 0 or 1.
        let is_text = |column: String| {
            !first(&column).and_then(record::plain).is_some_and(|it| targets::is_value(&it))
        };
        let has_positive =
            given.negative.is_some() || self.first_of(self.positives(), &[]).is_some_and(is_text);
        let has_label = given.label.is_some() || self.first_of(LABEL, &[]).is_some();
        let has_anchor = self.first_of(&ANCHOR[..1], &[]).is_some();
        if task == Some(Task::Embed) || (guesses && has_positive && (has_anchor || !has_label)) {
            return self.similar();
        }
        self.labelled(first)
    }

    /// Whether a table that a language model cannot learn whole is plainly for another task.
    pub(super) fn has_other_answers(&self) -> bool {
        let given = &self.reading.columns;
        // Who names only the text's column has chosen it.
        let is_usual =
            given.text.is_none() && self.first_of(&[CLASS, POSITIVE].concat(), &[]).is_some();
        given.label.is_some() || is_usual
    }

    /// Rows to predict `task` for.
    pub(super) fn without_answers(
        &self,
        task: Option<Task>,
        first: First<'_, '_>,
    ) -> Result<Layout, String> {
        self.refuse_chat_columns()?;
        let given = &self.reading.columns;
        if task == Some(Task::Tag)
            && let Some(words) =
                self.named_or(&given.text, WORDS)?.filter(|it| first(it).is_some_and(is_list))
        {
            return Ok(Layout::Words { words, tags: None });
        }
        // The rows to label need not have the label's column.
        let label = self.named(&given.label).ok().flatten().or_else(|| self.first_of(LABEL, &[]));
        let has_pairs = !matches!(task, Some(Task::Tag | Task::Embed));
        if has_pairs && let Some((text, pair)) = self.pair_of_texts()? {
            return Ok(Layout::Pair { text, pair });
        }
        let anchor = || self.first_of(&ANCHOR[..1], &[]);
        let text = self.usual_text(&None)?.or_else(anchor).or_else(|| self.only_other(&[&label]));
        text.map(|text| Layout::Text { text }).ok_or_else(|| NO_TEXT.into())
    }

    fn labelled(&self, first: First<'_, '_>) -> Result<Layout, String> {
        let label = self.named(&self.reading.columns.label)?;
        let (mut text, pair) = match self.pair_of_texts()? {
            Some((text, pair)) => (Some(text), Some(pair)),
            None => (self.usual_text(&label)?, None),
        };
        let mut label = match label {
            Some(label) => Some(label),
            None => self.one_of(LABEL, "--label-column", &text)?,
        };
        if label.is_none() && text.is_some() {
            label = self.only_other(&[&text, &pair]);
        }
        let label = label.or_else(|| self.first_of(VALUE, &[]));
        if text.is_none() && label.is_some() {
            text = self.only_other(&[&label]);
        }
        let chats = self.first_of(CHAT, &[]).filter(|it| first(it).is_some_and(is_list_of_objects));
        match (text, label) {
            (Some(text), Some(label)) => Ok(Layout::Labelled { text, pair, label }),
            (Some(_), None) if pair.is_some() => Err("no column is plainly the label; name it with --label-column, or give \
                                 --task embed to learn that the two texts go together".into()),
            (Some(_), None) => Err("no column is plainly the label, which a classifier needs; name it with --label-column".into()),
            (None, Some(_)) => Err(NO_TEXT.into()),
            (None, None) if let Some(chats) = chats => Err(format!(
                "{chats:?} holds chats, which a classifier cannot learn; give a language model and no --task, or \
                 name a text and its label with --text-column and --label-column"
            )),
            (None, None) => Err("no columns are plainly the text and the label; name them with --text-column and \
                                 --label-column, or add a header if the file has none"
                .into()),
        }
    }

    fn similar(&self) -> Result<Layout, String> {
        let given = &self.reading.columns;
        if given.label.is_some() {
            return Err("--task embed takes no --label-column".into());
        }
        let (anchor, positive) = match self.named_or(&given.pair, self.positives())? {
            None => self.pair_of_texts()?.unzip(),
            positive => (self.named_or(&given.text, ANCHOR)?, positive),
        };
        let Some((anchor, positive)) = anchor.zip(positive) else {
            return Err("an embedding model learns from an anchor and a positive; name them with --text-column and --pair-column".into());
        };
        let is_negative = |name: &&&str| {
            is_one_of(
                name.trim_end_matches(|c: char| c.is_ascii_digit()),
                &["negative", "negatives", "neg", "hard_negative", "hard_negatives"],
            )
        };
        let negatives = match self.named(&given.negative)? {
            Some(named) => vec![named],
            None => self.names.iter().filter(is_negative).map(|&name| name.to_owned()).collect(),
        };
        Ok(Layout::Similar { anchor, positive, negatives })
    }

    /// Without `neg`, a `pos` is more likely a part of speech.
    fn positives(&self) -> &'static [&'static str] {
        if self.first_of(&["neg"], &[]).is_some() { &["positive", "pos"] } else { POSITIVE }
    }

    /// Two columns that are given, or have the usual names of a pair. Who names only one has chosen it.
    fn pair_of_texts(&self) -> Result<Option<(String, String)>, String> {
        let given = &self.reading.columns;
        if let Some(pair) = self.named(&given.pair)? {
            let text = self.usual_text(&Some(pair.clone()))?.ok_or(NO_TEXT)?;
            return Ok(Some((text, pair)));
        }
        if given.text.is_some() || self.reading.is_version_1 {
            return Ok(None);
        }
        let label = self.named(&given.label).ok().flatten();
        let find = |name| self.first_of(&[name], &[&label]);
        Ok(PAIRS.iter().find_map(|&[text, pair]| find(text).zip(find(pair))))
    }

    /// A classifier's text, if it is given or has a usual name.
    fn usual_text(&self, taken: &Option<String>) -> Result<Option<String>, String> {
        match self.named(&self.reading.columns.text)? {
            None => self.one_of(TEXT, "--text-column", taken),
            text => Ok(text),
        }
    }

    fn named_or(&self, given: &Option<String>, usual: &[&str]) -> Result<Option<String>, String> {
        Ok(self.named(given)?.or_else(|| self.first_of(usual, &[])))
    }

    fn refuse_chat_columns(&self) -> Result<(), String> {
        let Columns { prompt, response, .. } = &self.reading.columns;
        if prompt.is_none() && response.is_none() {
            return Ok(());
        }
        Err("this model is a classifier, which takes --text-column and --label-column; \
             for prompts and responses use a language model"
            .into())
    }
}
