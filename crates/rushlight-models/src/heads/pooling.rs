//! Which of a row's states stand for it.

use serde::{Deserialize, Serialize};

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
