//! Gives a loaded model the parts that LoRA trains.

use rushlight::nn::{Lora, Module};
use rushlight::{DType, Result, Tensor};

use crate::errors::invalid;
use crate::formats::adapter::AdapterConfig;
use crate::formats::weight_map::ends_in;
use crate::formats::weights::{Weights, round_unbiased};
use crate::heads::LanguageHead;
use crate::layers::token_table::{Rows, Table};
use crate::{Model, untrained};

impl Model {
    pub(crate) fn adapt(&self, lora: Option<&Lora>) -> Result<()> {
        let Some(lora) = lora else { return Ok(()) };
        lora.apply(self)?;
        self.config().architecture.weight_map().head.iter().try_for_each(|head| self.unfreeze(head))
    }

    /// The settings with which the `stored` adapter trains on, given the `layers` that it has factors for.
    /// Fails if the config asks for others.
    pub(crate) fn continued_lora(
        &self,
        stored: &AdapterConfig,
        layers: Vec<String>,
    ) -> Result<Lora> {
        let config = self.config();
        let (own, asked) = (stored.apart()?, config.lora.as_ref().expect("LoRA was asked for"));
        // rsLoRA's alpha is irrational, and may come back from JSON a digit off.
        let differs = |alpha: &f64| (alpha / own.alpha - 1.0).abs() > 1e-9;
        let difference = if asked.rank != own.rank {
            format!("the rank {}, not {}; continue it with that rank", own.rank, asked.rank)
        } else if let Some(alpha) = asked.chosen_alpha().filter(differs) {
            format!("the alpha {}, not {alpha}; continue it without setting one", own.alpha)
        } else if config.has_chosen_targets && !self.selects(&asked.targets, &layers)? {
            let targets = asked.targets.join(",");
            format!("other targets than {targets}; continue it without setting any")
        } else {
            return Ok(own.clone().dropout(asked.dropout).targets(layers));
        };
        let problem =
            format_args!("the adapter has {difference}, or start a new one from the merged model");
        Err(invalid(&stored.path, problem))
    }

    /// Whether `targets` name all of `layers` and no other layer.
    fn selects(&self, targets: &[String], layers: &[String]) -> Result<bool> {
        let map = self.config().architecture.weight_map();
        let is_named = |path: &str| targets.iter().any(|it| ends_in(path, it));
        let parameters = self.named_parameters()?;
        let paths = parameters.iter().filter_map(|(name, _)| name.strip_suffix(".weight"));
        let named = paths.filter(|path| is_named(path) && !map.is_in_head(&format!("{path}.")));
        Ok(layers.iter().all(|layer| is_named(layer)) && named.count() == layers.len())
    }

    /// Makes places for the factors of a stored adapter that cannot be added into their weights,
    /// since those are in four bits.
    pub(crate) fn adapt_packed_layers(
        &self,
        stored: &AdapterConfig,
        weights: &Weights,
    ) -> Result<()> {
        let mut packed = self.named_parameters()?;
        packed.retain(|(name, parameter)| parameter.is_packed() && weights.packs(name));
        let layers = packed.iter().filter_map(|(name, _)| name.strip_suffix(".weight"));
        let adapted = layers.filter(|layer| weights.contains(&format!("{layer}.lora_A.weight")));
        let targets = Vec::from_iter(adapted);
        if targets.is_empty() {
            return Ok(());
        }
        let lora = stored.apart()?;
        // The factors are allocated before they are read.
        weights.check_rank(&targets, lora.rank, &stored.path)?;
        lora.clone().targets(targets).apply(self)
    }

    /// A language model's embedding, and then its head unless that is tied.
    pub(crate) fn tables(&self) -> impl Iterator<Item = Table<'_>> {
        self.language_head().into_iter().flat_map(LanguageHead::tables)
    }

    /// Writes an adapter's rows into the tables.
    pub(crate) fn merge_rows(&self, stored: [Option<Rows>; 2]) -> Result<()> {
        for (table, rows) in self.tables().zip(stored) {
            if let Some(rows) = rows {
                let old = table.weight.tensor().detach();
                table.weight.assign(&rounded(rows, old.dtype()).placed_in(&old));
                drop(old);
                self.device().flush()?;
            }
        }
        Ok(())
    }

    /// Trains an adapter's rows on, and with them those of the data's tokens that are untrained.
    /// Returns the ids of each table's rows.
    pub(crate) fn train_rows(&self, stored: [Option<Rows>; 2]) -> Result<[Vec<u32>; 2]> {
        let Some([_, head]) = self.config().architecture.weight_map().tables else {
            return Ok(Default::default());
        };
        let mut trained: [Vec<u32>; 2] = Default::default();
        let mut wanted = self.config().data_tokens.clone();
        if self.tree()?.get(&format!("{head}.lora_B.weight")).is_some() {
            // The head's adapter has parameters for each token, and `peft` allows no rows beside it.
            wanted[1].clear();
        }
        for (number, (table, stored)) in self.tables().zip(stored).enumerate() {
            wanted[number].retain(|id| stored.iter().all(|rows| !rows.ids.contains(id)));
            let new = untrained::among(&wanted[number], &table.weight.tensor())?;
            let new = (!new.is_empty()).then(|| table.rows(new));
            let (ids, values): (Vec<_>, Vec<_>) =
                stored.into_iter().chain(new).map(|rows| (rows.ids, rows.values)).unzip();
            if !ids.is_empty() {
                trained[number] = ids.concat();
                table.train(Rows { ids: ids.concat(), values: Tensor::cat(&values, 0) })?;
            }
        }
        Ok(trained)
    }
}

/// `rows` in a table's type, rounded as merged weights are.
pub(crate) fn rounded(Rows { ids, values }: Rows, dtype: DType) -> Rows {
    Rows { ids, values: round_unbiased(&values, dtype, "rows") }
}
