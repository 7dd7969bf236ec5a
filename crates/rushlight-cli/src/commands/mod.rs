//! A module for each command, with its flags and its output.

pub mod bench;
pub mod devices;
pub mod eval;
pub mod generate;
pub mod train;
