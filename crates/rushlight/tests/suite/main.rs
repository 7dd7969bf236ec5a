//! The tests of tensors, gradients and the engine, on every device that the machine has.

mod library;
