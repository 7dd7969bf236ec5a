//! Refuses a batch that no model or no device can take.

use rushlight::{Error, ErrorKind, Result};
use rushlight_models::ModelConfig;

use crate::errors::{invalid, require_positive};

/// Past this, even the ids would strain the host before the device could refuse their logits.
const MOST_TOKENS_IN_A_BATCH: usize = 1 << 26;

/// Checks a batch's sizes against the model, and returns `seq`, or else as much of `default_seq` as
/// the context holds.
pub(crate) fn check_shape(
    rows: usize,
    seq: Option<usize>,
    default_seq: usize,
    config: &ModelConfig,
) -> Result<usize> {
    let context = config.context_length();
    let seq = seq.unwrap_or(default_seq.min(context));
    if seq > context {
        return Err(invalid(format_args!(
            "seq is {seq}, but the model's context holds {context} tokens; lower --seq to {context} or less"
        )));
    }
    check_rows(rows, seq)?;
    Ok(seq)
}

pub(crate) fn check_rows(rows: usize, seq: usize) -> Result<()> {
    require_positive(&[("batch", rows), ("seq", seq)])?;
    if rows.saturating_mul(seq) > MOST_TOKENS_IN_A_BATCH {
        let message = format!("a batch of {rows} rows is too large for any device's memory");
        return Err(Error::new(ErrorKind::OutOfMemory, message));
    }
    Ok(())
}
