//! The data as the model would see it.

use std::num::NonZeroUsize;

use rushlight::{DType, Device, Result};
use rushlight_models::{ModelFiles, Tokenizer};

use crate::task::{Setup, Unsplit};
use crate::trainer::plan_ahead;
use crate::{Content, Event, MemoryPlan, TrainSettings};

/// A long chat can have hundreds, each with all that came before.
const MOST_PARTS: usize = 12;

/// What [`preview`] found in the files to train on, before any of it is held out for validation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Preview {
    /// Windows of text, chats or labelled examples.
    pub rows: usize,
    /// What is scored: `tokens`, `words` or `examples`.
    pub scored_noun: &'static str,
    /// How many of those there are.
    pub scored: usize,
    /// How many of those are trained on.
    pub train_scored: usize,
    /// The same count for the validation data.
    pub validation_scored: usize,
    /// A classifier's labels.
    pub labels: Vec<String>,
    /// The first rows.
    pub examples: Vec<Example>,
}

/// One row of the data, or one of the sequences of a chat.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Example {
    /// Its number, from 1.
    pub row: usize,
    /// Which of the row's sequences it is, from 1, and how many there are. A chat has several where
    /// the template rewrites earlier turns, and an anchor has its positive and its negatives.
    pub part: (usize, usize),
    /// The ids of its tokens. An image has none.
    pub tokens: Vec<u32>,
    /// Their text, or an image's path.
    pub spans: Vec<Span>,
    /// What the model should say of the row, unless it predicts tokens or embeds.
    pub label: Option<String>,
}

/// Neighbouring tokens that are all scored, or all not.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Span {
    /// With special tokens spelled out.
    pub text: String,
    /// Whether the model is trained to predict them.
    pub scored: bool,
}

/// Reads and checks all data as [`train`](crate::train) would, and returns the first `count` rows.
/// It needs no weights and no device, and does not touch the run's folder.
pub fn preview(
    model: &ModelFiles,
    settings: &TrainSettings,
    count: usize,
    mut on_event: impl FnMut(Event<'_>),
) -> Result<Preview> {
    read(model, settings, count, DType::F32, &mut on_event).map(|(preview, ..)| preview)
}

/// [`preview`], with the plan that the run would have on `device`, or else why it would not fit.
pub fn preview_on(
    device: &Device,
    model: &ModelFiles,
    settings: &TrainSettings,
    count: usize,
    on_event: impl FnMut(Event<'_>),
) -> Result<(Preview, Result<MemoryPlan>)> {
    preview_among(NonZeroUsize::MIN, device, model, settings, count, on_event)
}

/// The same for the first of so many `ranks`, each with a device like this one.
pub fn preview_among(
    ranks: NonZeroUsize,
    device: &Device,
    model: &ModelFiles,
    settings: &TrainSettings,
    count: usize,
    mut on_event: impl FnMut(Event<'_>),
) -> Result<(Preview, Result<MemoryPlan>)> {
    let ranks = ranks.get();
    settings.check_sharding(ranks)?;
    let (preview, setup) =
        read(model, settings, count, settings.computing.dtype_on(device), &mut on_event)?;
    Ok((preview, plan_ahead(&setup, settings, ranks, device)))
}

fn read(
    model: &ModelFiles,
    settings: &TrainSettings,
    count: usize,
    dtype: DType,
    on_event: &mut dyn FnMut(Event<'_>),
) -> Result<(Preview, Setup)> {
    settings.check()?;
    let unsplit = Unsplit::read(None, Some(model), settings, on_event)?;
    let (data, labels) = (&*unsplit.data.all, unsplit.data.all.label_names().to_vec());
    let tokenizer = unsplit.pretrained.as_ref().and_then(|it| it.preprocessor.tokenizer());
    let example = |row, part: (usize, usize), content| {
        let (tokens, spans) = match content {
            Content::Tokens(tokens) => spans(&tokens, tokenizer.expect("it gave the tokens"))?,
            Content::Image(path) => {
                (Vec::new(), vec![Span { text: path.display().to_string(), scored: false }])
            }
            Content::Other => Default::default(),
        };
        Ok(Example {
            row: row + 1,
            part,
            tokens,
            spans,
            label: data.answer_of_part(row, part.0 - 1),
        })
    };
    let examples = (0..count.min(data.count())).flat_map(|row| {
        let parts = data.parts(row);
        let all = parts.len();
        (1..=MOST_PARTS).zip(parts).map(move |(part, content)| example(row, (part, all), content))
    });
    let examples = examples.collect::<Result<_>>()?;
    let (rows, scored, scored_noun) = (data.count(), data.scored(), data.scored_noun());
    let setup = unsplit.split(settings, dtype, on_event)?;
    let (train_scored, validation_scored) =
        (setup.training.scored(), setup.validation.as_ref().map_or(0, |it| it.scored()));
    Ok((
        Preview { rows, scored_noun, scored, train_scored, validation_scored, labels, examples },
        setup,
    ))
}

fn spans(tokens: &[(u32, bool)], tokenizer: &Tokenizer) -> Result<(Vec<u32>, Vec<Span>)> {
    // Decoded alone, a span could lose its first space, or half a character.
    let (mut stream, mut spans) = (tokenizer.text_stream(), Vec::new());
    for run in tokens.chunk_by(|one, other| one.1 == other.1) {
        let text = run.iter().map(|&(id, _)| stream.push(id)).collect::<Result<_>>()?;
        spans.push(Span { text, scored: run[0].1 });
    }
    if let Some(last) = spans.last_mut() {
        last.text += &stream.finish()?;
    }
    Ok((tokens.iter().map(|&(id, _)| id).collect(), spans))
}
