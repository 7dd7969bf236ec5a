//! Writes a language model as one GGUF file, a tensor at a time.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use rushlight::nn::Module;
use rushlight::{DType, Device, Result, Tensor};
use rushlight_gguf::{ALIGNMENT, Format, TensorInfo, Value, header};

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
        layout.name(name).ok_or_else(|| lacking(format!("this family with {name}")))
    };
    let names = parameters.iter().map(named).collect::<Result<Vec<_>>>()?;
    let all_names = Vec::from_iter(names.iter().map(String::as_str));
    let mut infos = Vec::from_iter(layout.tables.iter().map(|(name, values)| TensorInfo {
        name: format!("{name}.weight"),
        shape: vec![values.len()],
        format: Format::F32,
    }));
    for (name, (_, parameter)) in names.iter().zip(&parameters) {
        let mut shape = parameter.shape();
        if let [channels, 1, taps] = shape[..] {
            shape = vec![channels, taps];
        }
        infos.push(TensorInfo {
            name: name.clone(),
            format: quant.format(name, &shape, &all_names),
            shape,
        });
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
    for (number, info) in infos.iter().enumerate() {
        match number.checked_sub(layout.tables.len()).map(|number| &parameters[number].0) {
            None => put(&info.format.encode(&layout.tables[number].1))?,
            Some(name) => {
                let (value, is_changed) = weights.take(name)?;
                let value = match info.format {
                    Format::F16 if is_changed => round_unbiased(&value, DType::F16, name),
                    Format::BF16 if is_changed => round_unbiased(&value, DType::BF16, name),
                    _ => value,
                };
                for values in pieces(&arranged(value, info, &layout)) {
                    let values = values?;
                    if let Some(value) = values.iter().find(|&&value| !info.format.holds(value)) {
                        let advice = if value.is_finite() {
                            "use --quant bf16"
                        } else {
                            "the weights are damaged, or need --quant bf16"
                        };
                        return Err(invalid(
                            files.name(),
                            format_args!(
                                "{name} holds {value}, which {:?} cannot; {advice}",
                                info.format
                            ),
                        ));
                    }
                    put(&info.format.encode(&values))?;
                }
            }
        }
        put(&vec![0; info.bytes().next_multiple_of(ALIGNMENT) - info.bytes()])?;
    }
    weights.finish(files)?;
    file.sync_all().and_then(|()| fs::rename(staged, out)).map_err(failed)?;
    modelfile.write()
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

/// A parameter's `value` as llama.cpp computes with it.
fn arranged(
    value: Tensor,
    TensorInfo { name, shape, .. }: &TensorInfo,
    layout: &GgufLayout,
) -> Tensor {
    let mut value = value.reshape(&shape[..]);
    if let Some(size) =
        layout.interleaved_heads.filter(|_| name.contains(".attn_q.") || name.contains(".attn_k."))
    {
        let halves = value.reshape([shape[0] / size, 2, size / 2, value.numel() / shape[0]]);
        value = halves.transpose(1, 2).reshape(&shape[..]);
    }
    if layout.norms_add_one && name.ends_with("norm.weight") {
        value = value.to(DType::F32) + 1.0;
    }
    match layout.query_factor.filter(|_| name.contains(".attn_q_norm.")) {
        Some(factor) => value.to(DType::F32) * f64::from(factor),
        None => value,
    }
}

/// Whole rows of `value`, in their order.
fn pieces(value: &Tensor) -> impl Iterator<Item = Result<Vec<f32>>> {
    let rows = value.size(0);
    let at_once = PIECE.div_ceil(value.numel() / rows);
    (0..rows)
        .step_by(at_once)
        .map(move |first| value.narrow(0, first, at_once.min(rows - first)).to(DType::F32).to_vec())
}
