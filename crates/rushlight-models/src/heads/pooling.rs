//! One state for each packed row.

use rushlight::Tensor;
use serde::{Deserialize, Serialize};

use crate::{Model, Tokens};

/// The names are those of configs.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) enum Pooling {
    #[serde(rename = "cls")]
    First,
    #[serde(rename = "mean")]
    Mean,
    #[serde(rename = "lasttoken")]
    Last,
}

impl Model {
    /// `[rows, width]`, of rows that are each scored at their first token. The last token of a row
    /// is the last that is not `padding`.
    #[track_caller]
    pub(crate) fn pooled(&self, tokens: &Tokens, pooling: Pooling, padding: Option<u32>) -> Tensor {
        self.check_rows(tokens);
        match pooling {
            Pooling::First => self.states(tokens, None),
            Pooling::Mean => tokens.row_means(&self.states(&tokens.all_scored(), None)),
            Pooling::Last => {
                let last = |ids: &[u32]| ids.iter().rposition(|&id| Some(id) != padding);
                self.states(&tokens.scored_at(|ids| last(ids).unwrap_or(0)), None)
            }
        }
    }

    #[track_caller]
    pub(crate) fn check_rows(&self, tokens: &Tokens) {
        let rows = tokens.packed_rows().expect("the model reads packed rows");
        let longest = rows.iter().map(Vec::len).max().unwrap_or(0);
        let context = self.config().context_length();
        assert!(longest <= context, "a row has {longest} tokens, but the model reads {context}");
    }
}
