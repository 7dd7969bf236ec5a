//! Low-rank adapters on linear layers.

use std::collections::HashMap;

use super::adapter::{Adapter, in_f32};
use super::{Linear, Module, Visitor};
use crate::error::invalid;
use crate::{Result, Tensor, sharded};

/// Low-rank adaptation: a model's weights are frozen, and each chosen [`Linear`] learns a change
/// `alpha / rank · B · A` to its weight.
///
/// The factors are f32, and appear in the layer as `lora_A.weight` and `lora_B.weight`.
///
/// ```
/// use rushlight::nn::Lora;
/// use rushlight::prelude::*;
///
/// let device = Device::cpu()?;
/// let model = [Linear::new(64, 64, &device)?, Linear::new(64, 10, &device)?];
/// Lora::new(4).targets(["0"]).apply(&model)?;
/// let parameters = model.named_parameters()?;
/// let trained = parameters.iter().filter(|(_, parameter)| parameter.is_trainable());
/// assert!(trained.map(|(name, _)| name).eq(["0.lora_A.weight", "0.lora_B.weight"]));
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Lora {
    /// The inner size of the two factors.
    pub rank: usize,
    /// The change is scaled by `alpha / rank`.
    pub alpha: f64,
    /// The rate of dropout on an adapter's input.
    pub dropout: f64,
    /// The layers to adapt, each by its path or the last names in it. Empty means all.
    pub targets: Vec<String>,
    /// The paths of modules in which nothing is adapted.
    pub excluded: Vec<String>,
    is_alpha_set: bool,
}

impl Lora {
    /// Adapters of `rank` on every linear layer, with an alpha of twice the rank and no dropout.
    pub fn new(rank: usize) -> Lora {
        let alpha = 2.0 * rank as f64;
        let (targets, excluded) = (Vec::new(), Vec::new());
        Lora { rank, alpha, dropout: 0.0, targets, excluded, is_alpha_set: false }
    }

    /// Sets [`alpha`](Self#structfield.alpha).
    #[must_use]
    pub fn alpha(self, alpha: f64) -> Lora {
        Lora { alpha, is_alpha_set: true, ..self }
    }

    /// The alpha, unless it was left to its default.
    pub fn chosen_alpha(&self) -> Option<f64> {
        (self.is_alpha_set || self.alpha != Lora::new(self.rank).alpha).then_some(self.alpha)
    }

    /// Sets [`dropout`](Self#structfield.dropout).
    #[must_use]
    pub fn dropout(self, dropout: f64) -> Lora {
        Lora { dropout, ..self }
    }

    /// Sets [`targets`](Self#structfield.targets).
    #[must_use]
    pub fn targets(self, names: impl IntoIterator<Item = impl Into<String>>) -> Lora {
        Lora { targets: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Sets [`excluded`](Self#structfield.excluded).
    #[must_use]
    pub fn excluded(self, paths: impl IntoIterator<Item = impl Into<String>>) -> Lora {
        Lora { excluded: paths.into_iter().map(Into::into).collect(), ..self }
    }

    /// Freezes every parameter of `model` and adds the adapters, which at first change nothing.
    /// Build the optimizer afterwards.
    ///
    /// A target that names no linear layer is an error, and so is a model that has adapters
    /// already. After an error the model is as it was.
    pub fn apply(&self, model: &(impl Module + ?Sized)) -> Result<()> {
        self.check_ranges()?;
        let mut layers = linear_layers(model)?;
        if layers.iter().any(|(_, layer)| layer.adapter.get().is_some()) {
            return Err(invalid("the model has LoRA adapters already"));
        }
        layers.retain(|(path, _)| !self.excluded.iter().any(|module| lies_in(path, module)));
        if layers.is_empty() {
            return Err(invalid("the model has no linear layer for LoRA to adapt"));
        }
        for target in &self.targets {
            if !layers.iter().any(|(path, _)| ends_in(path, target)) {
                return Err(invalid(format!(
                    "the LoRA target `{target}` names no linear layer; choose from {}",
                    last_names(&layers).join(", ")
                )));
            }
        }
        layers.retain(|(path, _)| {
            self.targets.is_empty() || self.targets.iter().any(|target| ends_in(path, target))
        });
        let adapters = layers
            .iter()
            .map(|(_, layer)| Adapter::new(layer.weight(), self.rank, self.alpha, self.dropout));
        // They are too small to be worth a gather.
        let adapters = sharded(None, || adapters.collect::<Result<Vec<_>>>())?;
        model.named_parameters()?.iter().for_each(|(_, frozen)| frozen.set_trainable(false));
        for ((_, layer), adapter) in layers.iter().zip(adapters) {
            // Clones of a layer share the first adapter that one of them gets.
            layer.adapter.get_or_init(|| adapter);
        }
        Ok(())
    }

    /// What the adapters of `model` add to each weight that has one, in f32. Each is computed only when read.
    pub fn changes(model: &(impl Module + ?Sized)) -> Result<Vec<(String, Tensor)>> {
        let change = |(path, layer): &(String, &Linear)| {
            let name = if path.is_empty() { "weight".into() } else { format!("{path}.weight") };
            Some((name, layer.adapter.get()?.change()))
        };
        Ok(linear_layers(model)?.iter().filter_map(change).collect())
    }

    /// The parameters that `model` would have with its adapters added into its weights, in f32.
    ///
    /// Each is computed only when read, so reading and dropping them in turn needs memory for one.
    /// An adapted weight that is tied to another module is an error, since the sum would change that too.
    pub fn merged(model: &(impl Module + ?Sized)) -> Result<Vec<(String, Tensor)>> {
        let layers = linear_layers(model)?;
        check_ties(&model.tree()?.aliases(), &layers)?;
        let adapted =
            layers.iter().filter_map(|(_, it)| Some((it.weight().id(), it.adapter.get()?)));
        let adapters: HashMap<_, _> = adapted.collect();
        let is_factor = |name: &str| FACTORS.iter().any(|factor| ends_in(name, factor));
        let weights = model.named_parameters()?.into_iter().filter(|(name, _)| !is_factor(name));
        let merged = weights.map(|(name, parameter)| {
            let value = in_f32(&parameter);
            match adapters.get(&parameter.id()) {
                Some(adapter) => (name, value + adapter.change()),
                None => (name, value),
            }
        });
        Ok(merged.collect())
    }

    fn check_ranges(&self) -> Result<()> {
        let Lora { rank, alpha, dropout, .. } = *self;
        if !(1..=LARGEST_RANK).contains(&rank) {
            return Err(invalid(format!(
                "LoRA's rank must be from 1 to {LARGEST_RANK}, not {rank}"
            )));
        }
        if !(alpha.is_finite() && alpha > 0.0) {
            return Err(invalid(format!("LoRA's alpha must be above 0, not {alpha}")));
        }
        if !(0.0..1.0).contains(&dropout) {
            return Err(invalid(format!(
                "LoRA's dropout must be at least 0 and below 1, not {dropout}"
            )));
        }
        Ok(())
    }
}

const LARGEST_RANK: usize = 1 << 16;
const FACTORS: [&str; 2] = ["lora_A.weight", "lora_B.weight"];

fn linear_layers<M: Module + ?Sized>(model: &M) -> Result<Vec<(String, &Linear)>> {
    let root = Visitor::over(model).linear.map(|layer| (String::new(), layer));
    let modules = model.tree()?.modules().into_iter();
    let below = modules.filter_map(|(path, module)| Some((path, Visitor::over(module).linear?)));
    Ok(root.into_iter().chain(below).collect())
}

/// All paths to one weight must have the same adapter, as clones of a layer do, or none.
fn check_ties(aliases: &[(String, String)], layers: &[(String, &Linear)]) -> Result<()> {
    let adapter_of = |weight: &str| {
        let owner = weight.strip_suffix(".weight")?;
        let (_, layer) = layers.iter().find(|(path, _)| path == owner)?;
        layer.adapter.get().map(std::ptr::from_ref)
    };
    match aliases.iter().find(|(alias, first)| adapter_of(alias) != adapter_of(first)) {
        Some((alias, first)) => Err(invalid(format!(
            "`{alias}` and `{first}` are tied but share no LoRA adapter, so no merged weight suits both; exclude them from LoRA, or keep the adapters apart"
        ))),
        None => Ok(()),
    }
}

fn ends_in(path: &str, names: &str) -> bool {
    path.strip_suffix(names).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

fn lies_in(path: &str, module: &str) -> bool {
    path.strip_prefix(module).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn last_names<'a>(layers: &'a [(String, &Linear)]) -> Vec<&'a str> {
    let mut names: Vec<_> = layers.iter().filter_map(|(path, _)| path.rsplit('.').next()).collect();
    names.sort_unstable();
    names.dedup();
    names
}
