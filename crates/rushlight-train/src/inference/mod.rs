//! Tries a trained model on data: [`evaluate()`] measures it, and [`predict()`] gives its answers.

mod evaluate;
mod origin;
mod predict;
mod questions;
mod settings;
mod trial;

pub use self::evaluate::evaluate;
pub use self::predict::{Prediction, predict};
pub use self::settings::EvalSettings;
