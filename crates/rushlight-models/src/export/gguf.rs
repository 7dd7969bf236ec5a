//! Writes a language model as one GGUF file, a tensor at a time.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use rushlight::nn::Module;
use rushlight::{DType, Device, Result, Tensor};
use rushlight_gguf::{ALIGNMENT, Format, TensorInfo, Value, header};

use super::arranging::{arranged, halves, shape_of};
use super::modelfile::Modelfile;
use super::vocabulary::Vocabulary;
use super::{GgufLayout, Quant};
use crate::errors::{cannot_write, invalid, unsupported};
use crate::formats::weights::{Merged, round_unbiased};
use crate::{ModelConfig, ModelFiles, ModelKind, Tokenizer};

/// About this many values are widened and rounded at once.
const PIECE: usize = 1 << 22;

pub(super) fn write(
    files: &ModelFiles,
    config: &ModelConfig,
    out: &Path,
    quant: Quant,
    on_progress: &mut dyn FnMut(u64, u64) -> Result<()>,
) -> Result<PathBuf> {
    let lacking = |what: String| {
        unsupported(
            files.name(),
            format_args!("llama.cpp cannot run {what}; export it to a folder"),
        )
    };
    if config.kind() != ModelKind::CausalLm {
        return Err(lacking(format!("{} from GGUF", config.kind())));
    }
    let layout =
        config.architecture.gguf().map_err(|what| lacking(format!("a model with {what}")))?;
    if layout.context < config.context_length() {
        log::warn!(
            "llama.cpp lacks this model's windows or positions past {} tokens, so that is the file's context",
            layout.context
        );
    }
    let tokenizer = Tokenizer::load(files)?;
    let vocabulary = Vocabulary::of(&tokenizer, config, layout.architecture).map_err(|problem| {
        unsupported(files.name(), format_args!("llama.cpp would split texts differently, since the tokenizer {problem}; export it to a folder"))
    })?;
    let modelfile = Modelfile::new(out, &tokenizer, &vocabulary)?;

    let device = Device::cpu()?;
    let mut weights = Merged::open(files, config, &device)?;
    let parameters = weights.outline().named_parameters()?;
    let named = |(name, _): &(String, _)| {
        layout.names_of(name).ok_or_else(|| lacking(format!("this family with {name}")))
    };
    let names = parameters.iter().map(named).collect::<Result<Vec<_>>>()?;
    let all_names = Vec::from_iter(names.iter().flatten().map(String::as_str));
    let mut infos = Vec::from_iter(layout.tables.iter().map(|(name, values)| TensorInfo {
        name: format!("{name}.weight"),
        shape: vec![values.len()],
        format: Format::F32,
    }));
    for (parts, (_, parameter)) in names.iter().zip(&parameters) {
        for name in parts {
            let shape = shape_of(name, parameter.shape(), parts.len());
            infos.push(TensorInfo {
                name: name.clone(),
                format: quant.format(name, &shape, &all_names),
                shape,
            });
        }
    }
    let start = header(&keys(&layout, config, quant, vocabulary), &Vec::from_iter(&infos));
    let total =
        start.len() + infos.iter().map(|it| it.bytes().next_multiple_of(ALIGNMENT)).sum::<usize>();

    let failed = |error| cannot_write(out, error);
    let folder = out.parent().unwrap_or(out);
    fs::create_dir_all(folder).map_err(failed)?;
    // The file within gets the usual permissions, which a temporary one would not.
    let staging = tempfile::Builder::new().prefix(".saving-").tempdir_in(folder).map_err(failed)?;
    let staged = staging.path().join("model");
    let (mut file, mut done) = (fs::File::create(&staged).map_err(failed)?, 0);
    let mut put = |bytes: &[u8]| {
        done += bytes.len();
        file.write_all(bytes).map_err(failed)?;
        on_progress(done as u64, total as u64)
    };
    put(&start)?;
    let padding =
        |info: &TensorInfo| vec![0; info.bytes().next_multiple_of(ALIGNMENT) - info.bytes()];
    let mut infos = infos.iter();
    for ((_, values), info) in layout.tables.iter().zip(&mut infos) {
        put(&[info.format.encode(values), padding(info)].concat())?;
    }
    for (parts, (name, _)) in names.iter().zip(&parameters) {
        let (value, is_changed) = weights.take(name)?;
        let values = if parts.len() > 1 { halves(&value, &layout) } else { vec![value] };
        for (value, info) in values.into_iter().zip(&mut infos) {
            let value = match info.format {
                Format::F16 if is_changed => round_unbiased(&value, DType::F16, name),
                Format::BF16 if is_changed => round_unbiased(&value, DType::BF16, name),
                _ => value,
            };
            for values in pieces(&arranged(value, info, &layout)) {
                let values = values?;
                check_range(&values, info.format)
                    .map_err(|it| invalid(files.name(), format_args!("{name} {it}")))?;
                put(&info.format.encode(&values))?;
            }
            put(&padding(info))?;
        }
    }
    weights.finish(files)?;
    file.sync_all().and_then(|()| fs::rename(staged, out)).map_err(failed)?;
    modelfile.write()
}

fn check_range(values: &[f32], format: Format) -> std::result::Result<(), String> {
    let Some(value) = values.iter().find(|&&value| !format.holds(value)) else { return Ok(()) };
    let advice = if value.is_finite() {
        "use --quant bf16"
    } else {
        "the weights are damaged, or need --quant bf16"
    };
    Err(format!("holds {value}, which {format:?} cannot; {advice}"))
}

fn keys(
    layout: &GgufLayout,
    config: &ModelConfig,
    quant: Quant,
    vocabulary: Vocabulary,
) -> Vec<(String, Value)> {
    let general = [
        ("general.architecture", layout.architecture.into()),
        ("general.type", "model".into()),
        ("general.file_type", quant.file_type().into()),
        ("general.quantization_version", 2.into()),
    ];
    let sizes = [
        ("context_length", layout.context.into()),
        ("embedding_length", config.hidden_size().into()),
        ("block_count", config.blocks().into()),
        ("vocab_size", config.vocabulary_size().into()),
    ];
    let own = sizes.into_iter().chain(layout.keys.clone());
    let own = own.map(|(key, value)| (format!("{}.{key}", layout.architecture), value));
    let owned = |(key, value): (&str, Value)| (key.to_owned(), value);
    general
        .into_iter()
        .map(owned)
        .chain(own)
        .chain(vocabulary.keys.into_iter().map(owned))
        .collect()
}

/// Whole rows of `value`, in their order.
fn pieces(value: &Tensor) -> impl Iterator<Item = Result<Vec<f32>>> {
    let rows = value.size(0);
    let at_once = PIECE.div_ceil(value.numel() / rows);
    (0..rows)
        .step_by(at_once)
        .map(move |first| value.narrow(0, first, at_once.min(rows - first)).to(DType::F32).to_vec())
}
