//! A module for each command, with its flags and its output.

pub mod bench;
pub mod bench_pipeline;
pub mod chat;
pub mod completions;
pub mod devices;
mod dry_run;
pub mod eval;
pub mod export;
pub mod generate;
pub mod predict;
pub mod report;
pub mod train;
pub mod train_flags;
