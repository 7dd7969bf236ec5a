//! The fields that say whether a turn is learned.

use serde_json::{Value, json};

use super::{Object, Read};

/// Each is 0 or false on a turn that is not to be learned.
const WEIGHT_FIELDS: [&str; 9] = [
    "weight",
    "learn",
    "loss_weight",
    "train",
    "training",
    "trainable",
    "loss",
    "loss_mask",
    "step_loss_mask",
];
/// This is true on such a turn.
const MASKED: &str = "masked";
/// Axolotl's weights for stretches of a turn.
const PARTIAL_WEIGHT_FIELDS: [&str; 2] = ["train_detail", "training_detail"];

/// Takes the weights out of an assistant's turn, and says whether it is to be learned.
pub(super) fn is_learned(turn: &mut Object) -> Read<bool> {
    let advice = |field| {
        format!("a turn is learned whole or not at all, so mend it or add --ignore {field}")
    };
    for field in PARTIAL_WEIGHT_FIELDS {
        if turn.shift_remove(field).is_some_and(|details| details != json!([])) {
            return Err(format!("has {field:?}; {}", advice(field)));
        }
    }
    let mut is_learned = turn.shift_remove(MASKED).as_ref().and_then(weight) != Some(1.0);
    // A label of another type may be a topic.
    if let Some(&Value::Bool(is_good)) = turn.get("label") {
        turn.shift_remove("label");
        is_learned &= is_good;
    }
    for field in WEIGHT_FIELDS {
        let Some(value) = turn.shift_remove(field) else { continue };
        match weight(&value) {
            Some(0.0) => is_learned = false,
            Some(1.0) => {}
            _ => return Err(format!("has a {field:?} of {value}; {}", advice(field))),
        }
    }
    Ok(is_learned)
}

fn weight(value: &Value) -> Option<f64> {
    let mut value = value.clone();
    while let Value::String(text) = &value {
        value = text.to_lowercase().parse().ok()?;
    }
    match value {
        Value::Bool(is_on) => Some(u8::from(is_on).into()),
        other => other.as_f64(),
    }
}

/// Only the assistant's turns are learned, so these say nothing on another's.
pub(super) fn remove_zero_weights(turn: &mut Object) {
    turn.shift_remove(MASKED);
    turn.retain(|name, value| !WEIGHT_FIELDS.contains(&&**name) || weight(value) != Some(0.0));
}
