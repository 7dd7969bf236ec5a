//! The checks that every architecture's settings go through.

use rushlight::Result;
use rushlight::nn::Activation;

use crate::errors::{invalid, unsupported};
use crate::small_file::SmallFile;

/// Far above any real model, and low enough that a product of two sizes cannot overflow.
const LARGEST_SIZE: usize = 1 << 24;
const MOST_LAYERS: usize = 1 << 12;

/// Refuses the first of `settings` that is in use, by name.
pub(crate) fn refuse_settings(file: &SmallFile, settings: &[(&str, bool)]) -> Result<()> {
    match settings.iter().find(|(_, in_use)| *in_use) {
        None => Ok(()),
        Some((name, _)) => Err(lacking(file, name)),
    }
}

pub(crate) fn lacking(file: &SmallFile, setting: &str) -> rushlight::Error {
    let problem = format_args!("the setting {setting} is not supported; use a model without it");
    unsupported(&file.path, problem)
}

/// The function that the setting `key` calls `name`.
pub(crate) fn activation(file: &SmallFile, key: &str, name: &str) -> Result<Activation> {
    match name {
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        "gelu" | "gelu_python" => Ok(Activation::Gelu),
        "relu" => Ok(Activation::Relu),
        "silu" | "swish" => Ok(Activation::Silu),
        _ => Err(lacking(file, &format!("{key}: {name}"))),
    }
}

pub(crate) fn check_sizes(file: &SmallFile, sizes: &[(&str, usize)]) -> Result<()> {
    sizes.iter().try_for_each(|&size| check_count(file, size, LARGEST_SIZE))
}

pub(crate) fn check_layers(file: &SmallFile, layers: (&str, usize)) -> Result<()> {
    check_count(file, layers, MOST_LAYERS)
}

pub(crate) fn check_count(
    file: &SmallFile,
    (name, count): (&str, usize),
    most: usize,
) -> Result<()> {
    if (1..=most).contains(&count) {
        return Ok(());
    }
    Err(invalid(&file.path, format_args!("{name} is {count}, but must be from 1 to {most}")))
}

/// For rates and epsilons.
pub(crate) fn check_fractions(file: &SmallFile, fractions: &[(&str, f64)]) -> Result<()> {
    match fractions.iter().find(|(_, value)| !(0.0..1.0).contains(value)) {
        None => Ok(()),
        Some((name, value)) => Err(invalid(
            &file.path,
            format_args!("{name} is {value}, but must be at least 0 and below 1"),
        )),
    }
}

/// For those that divide or are a bound, where they are given.
pub(crate) fn check_factors(file: &SmallFile, factors: &[(&str, Option<f64>)]) -> Result<()> {
    match factors.iter().find(|(_, factor)| factor.is_some_and(|factor| factor <= 0.0)) {
        None => Ok(()),
        Some((name, _)) => Err(invalid(&file.path, format_args!("{name} must be above 0"))),
    }
}

pub(crate) fn check_multiple(
    file: &SmallFile,
    (whole_name, whole): (&str, usize),
    (part_name, part): (&str, usize),
) -> Result<()> {
    if whole.is_multiple_of(part) {
        return Ok(());
    }
    let problem = format_args!("{whole_name} ({whole}) must be a multiple of {part_name} ({part})");
    Err(invalid(&file.path, problem))
}
