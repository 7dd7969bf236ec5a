//! Two texts as one row, as a cross-encoder reads them.

use rushlight::Result;
use tokenizers::{Encoding, Token};

use super::Tokenizer;

/// Stands for a text among special tokens.
const TEXT: u32 = u32::MAX;

/// The special tokens of a pair.
pub(super) struct PairFrame {
    /// Those before, between and after the texts.
    pub ids: [Vec<u32>; 3],
    /// If the model is told which text a token is of: how many of those between count to the first.
    pub first_type: Option<usize>,
}

/// A pair of texts as a model reads it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct EncodedPair {
    /// With the special tokens.
    pub ids: Vec<u32>,
    /// Where the tokens of type 1 start, if the model has token types.
    pub second_start: Option<usize>,
    /// Whether a text was cut to fit.
    pub was_cut: bool,
}

impl PairFrame {
    /// What the post-processor of `tokenizer.json` does.
    pub fn of(tokenizer: &tokenizers::Tokenizer) -> tokenizers::Result<Self> {
        let text =
            |kind| Encoding::from_tokens(vec![Token::new(TEXT, String::new(), (0, 0))], kind);
        let framed = tokenizer.post_process(text(0), Some(text(1)), true)?;
        let mut parts = framed.get_ids().split(|&id| id == TEXT).map(<[u32]>::to_vec);
        let ids = [(); 3].map(|()| parts.next().unwrap_or_default());
        let second_start = framed.get_type_ids().iter().position(|&kind| kind == 1);
        Ok(Self { first_type: second_start.and_then(|at| at.checked_sub(ids[0].len() + 1)), ids })
    }

    /// For a tokenizer that has only a vocabulary, and puts `before` and `after` around one text.
    pub fn usual([before, after]: &[Vec<u32>; 2], model_type: &str) -> Self {
        let between = match model_type {
            "bert" | "distilbert" => after.clone(),
            "roberta" | "mpnet" => after.repeat(2),
            _ => [&after[..], before].concat(),
        };
        Self { first_type: Some(between.len()), ids: [before.clone(), between, after.clone()] }
    }
}

impl Tokenizer {
    /// At most `most` ids of two texts. As in `transformers`, the longer text is cut first, and the
    /// special tokens always stay.
    pub fn encode_pair(&self, first: &str, second: &str, most: usize) -> Result<EncodedPair> {
        let [before, between, after] = &self.pair.ids;
        let frame = before.len() + between.len() + after.len();
        let room = most.checked_sub(frame).filter(|&room| room >= 2).ok_or_else(|| {
            let problem = format!("a pair needs at least {} tokens; raise --seq", frame + 2);
            rushlight::Error::new(rushlight::ErrorKind::Invalid, problem)
        })?;
        let (mut first, mut second) = (self.encode_bare(first)?, self.encode_bare(second)?);
        let was_cut = first.len() + second.len() > room;
        if was_cut {
            let is_first_longer = first.len() > second.len();
            let (longer, shorter) =
                if is_first_longer { (&mut first, &mut second) } else { (&mut second, &mut first) };
            shorter.truncate(room / 2);
            longer.truncate(room - shorter.len());
        }
        let second_start = self.pair.first_type.map(|count| before.len() + first.len() + count);
        let ids = [&before[..], &first, between, &second, after].concat();
        Ok(EncodedPair { ids, second_start, was_cut })
    }
}
