//! Rushlight's trainer: data set files, evaluation, prediction and run folders.
//!
//! Nothing here prints. Progress arrives as [`Event`]s, and warnings go through the `log` crate.
//!
//! ```no_run
//! use rushlight::Device;
//! use rushlight_models::ModelFiles;
//! use rushlight_train::{Ended, Event, TrainSettings, train};
//!
//! let model = ModelFiles::open("distilbert/distilgpt2", |_download| {})?;
//! let mut settings = TrainSettings::new("notes.txt", "run");
//! settings.conditions.steps = Some(100);
//! let ended = train(&model, &settings, &Device::best()?, |event| {
//!     if let Event::Step { metrics, .. } = event {
//!         println!("{}: {}", metrics.step, metrics.loss);
//!     }
//! })?;
//! if let Ended::Finished(trained) = ended {
//!     println!("saved in {}", trained.folder.display());
//! }
//! # Ok::<(), rushlight::Error>(())
//! ```

mod answer;
mod bench;
mod data;
mod errors;
mod events;
mod examples;
mod feed;
mod grading;
mod inference;
mod measures;
mod memory;
mod memory_plan;
mod objective;
pub mod objectives;
mod order;
#[doc(hidden)]
pub mod parse;
mod passes;
mod preview;
mod report;
mod run_folder;
mod sample;
mod scorer;
mod settings;
mod speed;
mod step;
mod task;
mod task_kind;
mod trace_file;
mod trainer;

pub use bench::{BenchReport, BenchSettings, bench_train};
// These measure Rushlight itself, for the command.
#[doc(hidden)]
pub use bench::{SaveReport, TimerReport, bench_save, bench_timer};
pub use data::{Columns, Reading, Record};
pub use events::{Event, Metrics};
pub use examples::{Content, Examples, PassRows, Piece, Unit};
pub use inference::{EvalSettings, Prediction, evaluate, predict};
pub use measures::{Confusion, Evaluation, LabelFigures, Measure};
pub use memory_plan::MemoryPlan;
pub use objective::{Defaults, Loss, Objective, Reader, Start, Trainable, WholeStep};
pub use preview::{Example, Preview, Span, preview, preview_among, preview_on};
pub use report::{
    AnsweredPrompt, GradedAnswer, MemoryFigures, SpeedFigures, Status, Summary, compare_runs,
};
pub use settings::{
    Bits, Computing, Conditions, Decay, Fitting, Grader, GraderFunction, Grading, Guidance, Habits,
    Precision, Sampling, Select, Shaping, TrainSettings, Warmup,
};
pub use speed::Speed;
pub use task_kind::Task;
pub use trainer::{Ended, StoredRun, Trained, train, train_among, train_with};
