//! Writes GGUF, the file format of llama.cpp and Ollama. It knows nothing of models.

mod blocks;
mod fit;
mod header;

pub use blocks::Format;
pub use header::{ALIGNMENT, TensorInfo, Value, header};
