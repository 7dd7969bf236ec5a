//! `rushlight export`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use indicatif::DecimalBytes;
use rushlight::Result;
use rushlight_models::{ExportSettings, Quant, export};

use crate::flags::{ModelFlag, invalid};
use crate::signals::Signals;
use crate::{output, progress};

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    model: ModelFlag,
    /// A new .gguf file, which gets a Modelfile beside it, or else a new Hugging Face folder
    #[arg(long, value_name = "PATH")]
    out: PathBuf,
    /// The precision of the matrices; a folder has only the first two [default: f16, or in a folder the model's own]
    #[arg(long, value_enum, ignore_case = true)]
    quant: Option<Precision>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    F16,
    Bf16,
    #[value(name = "q8_0")]
    Eight,
    #[value(name = "q4_k_m")]
    Four,
}

pub fn run(Flags { model, out, quant }: &Flags, signals: &Signals) -> Result<()> {
    let mut settings = ExportSettings::default();
    settings.four_bits = model.four_bits();
    settings.quant = quant.map(|precision| match precision {
        Precision::F16 => Quant::F16,
        Precision::Bf16 => Quant::BF16,
        Precision::Eight => Quant::Q8_0,
        Precision::Four => Quant::Q4_K_M,
    });
    let show = |done, total| {
        progress::show(
            done,
            total,
            format_args!("writing: {} of {}", DecimalBytes(done), DecimalBytes(total)),
            false,
        );
    };
    let on_progress = |done, total| {
        show(done, total);
        // Exiting at once would leave the unfinished file behind.
        signals.leave_to_work();
        signals.status().map_or(Ok(()), |_| Err(invalid("interrupted".into())))
    };
    let modelfile = match export(&model.open()?, out, settings, on_progress) {
        Err(_) if signals.status().is_some() => return Ok(()),
        ended => ended?,
    };
    output::result(format_args!("The model is in {}", out.display()))?;
    modelfile.map_or(Ok(()), |path| {
        output::result(format_args!("For Ollama, run: ollama create NAME -f {}", path.display()))
    })
}
