//! Writes a model, an adapter or a checkpoint in a form that other programs run.

mod arranging;
mod gguf;
mod layout;
mod modelfile;
mod quant;
mod vocabulary;

use std::path::{Path, PathBuf};

use rushlight::{DType, Device, Result};

pub use self::layout::GgufLayout;
pub(crate) use self::layout::Ropes;
pub use self::quant::Quant;
use crate::card::{self, ModelCard};
use crate::errors::invalid;
use crate::{ImagePreprocessor, InputFiles, Model, ModelConfig, ModelFiles, ModelKind, Tokenizer};

/// The settings of [`export`].
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ExportSettings {
    /// By default f16 in GGUF, and the model's own type in a folder.
    pub quant: Option<Quant>,
    /// Rounds the linear layers of the model's blocks to NF4 first, for an adapter that was trained on such.
    pub four_bits: bool,
}

/// Writes GGUF if `out` ends in `.gguf`, and returns the path of the `Modelfile` that it puts beside that.
/// Otherwise it writes a Hugging Face folder with any adapter merged in. Either appears whole or not at
/// all, and replaces nothing.
///
/// `on_progress` is told the bytes of a GGUF file so far, and in all. Its error ends the work.
pub fn export(
    files: &ModelFiles,
    out: impl AsRef<Path>,
    settings: ExportSettings,
    mut on_progress: impl FnMut(u64, u64) -> Result<()>,
) -> Result<Option<PathBuf>> {
    let (out, config) = (out.as_ref(), ModelConfig::load(files)?.four_bits(settings.four_bits));
    let is_gguf = out.extension().is_some_and(|end| end.eq_ignore_ascii_case("gguf"));
    let is_empty_folder = out.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    if out.symlink_metadata().is_ok() && (is_gguf || !is_empty_folder) {
        return Err(invalid(out, "it is there already; remove it, or choose another --out"));
    }
    if is_gguf {
        let quant = settings.quant.unwrap_or(Quant::F16);
        return gguf::write(files, &config, out, quant, &mut on_progress).map(Some);
    }
    let dtype = match settings.quant {
        None => config.declared_dtype.unwrap_or(DType::F32),
        Some(Quant::F16) => DType::F16,
        Some(Quant::BF16) => DType::BF16,
        Some(_) => return Err(invalid(out, "only GGUF has that --quant; end --out in .gguf")),
    };
    // An empty folder is replaced, which neither `.` nor a link allows.
    let out = out.canonicalize().unwrap_or_else(|_| out.to_owned());
    write_folder(files, &config.weights_dtype(dtype), &out).map(|()| None)
}

fn write_folder(files: &ModelFiles, config: &ModelConfig, out: &Path) -> Result<()> {
    let (tokenizer, images);
    let input = if config.kind() == ModelKind::ImageClassifier {
        images = ImagePreprocessor::load(files, config)?;
        InputFiles::Images(&images)
    } else {
        tokenizer = Tokenizer::load(files)?;
        InputFiles::Tokenizer(&tokenizer)
    };
    let card =
        card::stored(files)?.unwrap_or_else(|| ModelCard::new(Some(files), config).to_markdown());
    let model = Model::load(config, files, &Device::cpu()?)?;
    model.save_with(input, out, vec![(ModelCard::FILE.to_owned(), card.into_bytes())])
}
