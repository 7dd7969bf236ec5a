//! Programs that use what the docs describe in words, and need no optional feature.

pub mod own_model;
pub mod ranks;
