//! Reads a model's weights one by one, with its adapter added in, and holds none of them.

use std::collections::{BTreeMap, BTreeSet};

use rushlight::nn::Module;
use rushlight::{DType, Device, FourBit, Result, Tensor};

use super::read::Weights;
use crate::config::Packing;
use crate::errors::of_weight;
use crate::formats::adapter;
use crate::layers::token_table::Rows;
use crate::{Model, ModelConfig, ModelFiles};

pub(crate) struct Merged {
    weights: Weights,
    outline: Model,
    /// By the names of the tables that they go into.
    rows: BTreeMap<String, Rows>,
    device: Device,
}

impl Merged {
    pub fn open(files: &ModelFiles, config: &ModelConfig, device: &Device) -> Result<Self> {
        let mut weights = Weights::open(files, config)?;
        weights.check_defining_shapes(config)?;
        let outline = Model::new(config, &device.stand_in())?;
        weights.check_parameters(&outline.named_parameters()?)?;
        let tables =
            weights.map.tables.into_iter().flatten().zip(weights.take_rows(config, device)?);
        let rows =
            tables.filter_map(|(table, rows)| Some((format!("{table}.weight"), rows?))).collect();
        Ok(Self { weights, outline, rows, device: device.clone() })
    }

    /// The model without values, which has the parameters' names and shapes.
    pub fn outline(&self) -> &Model {
        &self.outline
    }

    /// The value of the parameter `name`, and whether the adapter has changed it. If so, it is f32.
    pub fn take(&mut self, name: &str) -> Result<(Tensor, bool)> {
        let Self { weights, device, .. } = self;
        let is_rounded = weights.packing == Packing::Rounded
            && weights.map.is_block_matrix(name)
            && weights.get(name).is_some_and(|stored| !stored.is_packed())
            && weights.packs(name);
        let mut value = weights.take(name, device)?;
        if is_rounded {
            let rounded = FourBit::round(&weights.map.turned(name, value));
            let rounded = rounded.map_err(|error| of_weight(&weights.model, name, error))?;
            value = weights.map.turned(name, rounded.tensor(device)?);
        }
        let (has_factors, rows) = (weights.factors_of(name).is_some(), self.rows.remove(name));
        let is_changed = has_factors || rows.is_some();
        if is_changed {
            value = weights.add_factors(name, value.to(DType::F32))?;
        }
        value = weights.map.turned(name, value);
        if let Some(rows) = rows {
            value = rows.placed_in(&value);
        }
        Ok((value, is_changed))
    }

    /// Once all are taken, makes the checks that end a load.
    pub fn finish(self, files: &ModelFiles) -> Result<()> {
        let parameters = self.outline.named_parameters()?;
        let names = BTreeSet::from_iter(parameters.iter().map(|(name, _)| name));
        adapter::check_base(files, &self.weights.finish(names, DType::F32)?.base)
    }
}
