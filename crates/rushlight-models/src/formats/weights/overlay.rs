//! Lays an adapter's tensors over those of its base.

use std::collections::BTreeSet;
use std::path::Path;

use rushlight::{DType, Device, Result, Tensor, autocast};

use super::read::{Weights, only_a_pickle};
use super::stored::Stored;
use super::{Shard, round_unbiased};
use crate::errors::{invalid, unsupported};
use crate::file_names::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
use crate::formats::adapter::TableChanges;
use crate::formats::expert_names::is_of_one_expert;
use crate::formats::weight_map::ADAPTER_PREFIX;
use crate::layers::token_table::{ROWS, Rows, pace};
use crate::{ModelConfig, ModelFiles, WeightMap};

const PICKLE: &str = "adapter_model.bin";

impl Weights {
    pub(super) fn lay_adapter_over(
        &mut self,
        files: &ModelFiles,
        config: &ModelConfig,
    ) -> Result<()> {
        if !files.contains(ADAPTER_WEIGHTS) && files.contains(PICKLE) {
            return Err(only_a_pickle(files, "peft"));
        }
        self.changes = TableChanges::read(files, &self.map, self.base_is_tied)?;
        if self.changes.unties != config.is_untied_by_adapter {
            return Err(invalid(&self.model, "the config was not read from this adapter's folder"));
        }
        let mut tensors = self.headers([Shard::of(files, ADAPTER_WEIGHTS)?], true)?;
        if self.map.experts.is_some()
            && let Some(Stored { name, shard, .. }) =
                tensors.values().find(|it| is_of_one_expert(&it.name))
        {
            let problem = format_args!(
                "{name} adapts one expert by itself, as under transformers 4; merge the adapter with peft"
            );
            return Err(unsupported(&shard.path, problem));
        }
        // With resized tables, `peft` also saves what its wrappers hold.
        let names: BTreeSet<_> = tensors.keys().cloned().collect();
        tensors.retain(|key, _| {
            let repeats = |part| key.contains(part) && names.contains(&key.replace(part, "."));
            !repeats(".original_module.") && !repeats(".modules_to_save.")
        });
        let Some(tables) = self.tied_tables() else {
            self.tensors.extend(tensors);
            return Ok(());
        };

        let keys = tables.map(|table| self.map.key(&format!("{table}.weight")));
        let copied = keys.iter().zip(self.changes.are_copies).filter(|(_, is_copy)| *is_copy);
        let copies: Vec<_> = copied.filter_map(|(key, _)| tensors.remove_entry(key)).collect();
        self.tensors.extend(tensors);
        self.merge_tied()?;
        if !self.changes.unties {
            self.discard(&format!("{}.{ROWS}", tables[1]));
        } else if let Some(tied) = self.tensors.get(&keys[0]).cloned() {
            self.tensors.insert(keys[1].clone(), tied);
        }
        self.tensors.extend(copies);
        Ok(())
    }

    /// The paths of the layers that the adapter has factors for, in order to train them on.
    pub fn adapted_layers(&self) -> Result<Vec<String>> {
        let refused = |what: &str| {
            let problem = format_args!(
                "the adapter {what}, so it cannot be continued; train all weights, or merge it first"
            );
            Err(unsupported(&self.model, problem))
        };
        let mut layers = Vec::new();
        for Stored { name, .. } in self.tensors.values().filter(|it| it.is_from_adapter) {
            let trains_on = name.ends_with(".lora_B.weight")
                || name.ends_with(ROWS)
                || self.map.is_in_head(name);
            if name.ends_with(".lora_A.weight") {
                layers.push(self.map.own_name(name).replace(".lora_A.weight", ""));
            } else if !trains_on {
                return refused(&format!("holds {name}"));
            }
        }
        if self.changes.unties {
            return refused("unties the head from the embedding");
        }
        Ok(layers)
    }

    /// Fails unless the factors of `layers` have the `rank` that the file `config` names.
    pub fn check_rank(&self, layers: &[&str], rank: usize, config: &Path) -> Result<()> {
        let mut factors = layers.iter().filter_map(|it| self.get(&format!("{it}.lora_A.weight")));
        let other = factors.find(|it| it.info.shape.iter().nth_back(1) != Some(&rank));
        let Some(Stored { name, info, .. }) = other else { return Ok(()) };
        let problem = format_args!(
            "r is {rank}, but {name} has the shape {:?}; use the config that was saved with the adapter",
            info.shape
        );
        Err(invalid(config, problem))
    }

    /// The rows that the adapter replaces in the embedding and in the head.
    pub fn take_rows(
        &mut self,
        config: &ModelConfig,
        device: &Device,
    ) -> Result<[Option<Rows>; 2]> {
        let mut taken = [None, None];
        for (number, table) in self.map.tables.into_iter().flatten().enumerate() {
            let ids = self.changes.rows[number].clone();
            if ids.is_empty() {
                continue;
            }
            let (size, mut seen) = (config.vocabulary_size(), BTreeSet::new());
            if let Some(id) = ids.iter().find(|&&id| id as usize >= size || !seen.insert(id)) {
                let problem = format_args!(
                    "trainable_token_indices must hold distinct ids below {size}, but has {id}"
                );
                return Err(invalid(&self.model.join(ADAPTER_CONFIG), problem));
            }
            let name = format!("{table}.{ROWS}");
            self.check_shapes([(name.clone(), vec![ids.len(), config.hidden_size()])])?;
            let is_scaled = self.get(&name).is_some_and(|stored| stored.shard.is_checkpoint);
            let values = self.take(&name, device)?.to(DType::F32);
            let values = if is_scaled { values * pace(config.hidden_size()) } else { values };
            taken[number] = Some(Rows { ids, values });
        }
        Ok(taken)
    }

    /// The names of the factors that an adapter has for the matrix `name`, and whether that is stored
    /// with its inputs first.
    pub(super) fn factors_of(&self, name: &str) -> Option<([String; 2], bool)> {
        let layer = name.strip_suffix(".weight").unwrap_or(name);
        let of_linear = ["B", "A"].map(|factor| format!("{layer}.lora_{factor}.weight"));
        let of_embedding = ["B", "A"].map(|factor| format!("{layer}.lora_embedding_{factor}"));
        let both = [(of_linear, self.map.is_transposed(name)), (of_embedding, true)];
        both.into_iter().find(|([_, down], _)| self.contains(down))
    }

    /// The matrix `name`, as it is stored, with the adapter's change to it added in.
    pub(super) fn add_factors(&mut self, name: &str, weight: Tensor) -> Result<Tensor> {
        if weight.rank() < 2 {
            return Ok(weight);
        }
        let Some((factors, is_input_first)) = self.factors_of(name) else { return Ok(weight) };
        let turned = |matrix: Tensor| if is_input_first { matrix.t() } else { matrix };
        let wide = turned(weight.to(DType::F32));
        let change = self.take_product(factors, &wide)?;
        Ok(round_unbiased(&turned(wide + change), weight.dtype(), name))
    }

    /// The change that an adapter makes to `weight`, which is `[.., outputs, inputs]`, in f32.
    fn take_product(&mut self, [up, down]: [String; 2], weight: &Tensor) -> Result<Tensor> {
        let (rank, scale) = self.adapter[usize::from(up.contains(".gate_up_proj."))];
        let [experts @ .., outputs, inputs] = weight.shape() else {
            unreachable!("it is a matrix")
        };
        self.check_shapes([
            (up.clone(), [experts, &[*outputs, rank]].concat()),
            (down.clone(), [experts, &[rank, *inputs]].concat()),
        ])?;
        let up = self.take(&up, weight.device())?.to(DType::F32) * scale;
        let down = self.take(&down, weight.device())?.to(DType::F32);
        Ok(autocast(DType::F32, || up.matmul(&down)))
    }
}

/// The number of labels in the head that an adapter holds, which `peft` writes down nowhere else.
pub(crate) fn adapter_outputs(files: &ModelFiles, map: &WeightMap) -> Result<Option<usize>> {
    if files.adapter().is_none() || map.output.is_empty() || !files.contains(ADAPTER_WEIGHTS) {
        return Ok(None);
    }
    let shard = Shard::of(files, ADAPTER_WEIGHTS)?;
    let info = shard.tensors.get(&format!("{}{}.weight", ADAPTER_PREFIX, map.output));
    Ok(info.and_then(|info| info.shape.first().copied()))
}
