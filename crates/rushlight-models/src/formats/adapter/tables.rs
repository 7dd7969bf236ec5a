//! What an adapter does to a language model's two tables: the embedding and the head.

use rushlight::Result;

use super::config::{AdapterConfig, TokenIndices};
use crate::errors::{invalid, unsupported};
use crate::file_names::ADAPTER_WEIGHTS;
use crate::formats::weights::Shard;
use crate::{ModelFiles, WeightMap};

/// Each pair holds the embedding's entry and then the head's.
#[derive(Default)]
pub(crate) struct TableChanges {
    /// The number of rows in the tables that the adapter holds, which may have been resized.
    pub vocabulary: Option<usize>,
    /// Whether a table is a copy that the adapter trained, and so no longer the tied weight.
    pub are_copies: [bool; 2],
    /// The ids whose rows the adapter replaces. A head that stays tied lists none.
    pub rows: [Vec<u32>; 2],
    /// Whether the base ties its tables, and the adapter makes them differ.
    pub unties: bool,
}

impl TableChanges {
    /// Follows `peft`, in which a tied table is one weight but two modules.
    pub fn read(files: &ModelFiles, map: &WeightMap, base_is_tied: bool) -> Result<Self> {
        let Some(adapter) = files.adapter() else { return Ok(Self::default()) };
        if !files.contains(ADAPTER_WEIGHTS) {
            return Ok(Self::default());
        }
        let mut rows = listed_rows(adapter, map)?;
        let Some(tables) = map.tables else { return Ok(Self::default()) };
        let shard = Shard::of(files, ADAPTER_WEIGHTS)?;
        if let Some(name) = shard.tensors.keys().find(|it| it.contains(".quant_state.")) {
            let problem = format_args!(
                "the adapter holds a weight in four bits ({name}); save it with save_embedding_layers=False"
            );
            return Err(unsupported(&shard.path, problem));
        }
        let shape_of = |table: &str, part: &str| {
            let key = map.key(&format!("{table}.{part}"));
            let mut tensors = shard.tensors.iter();
            tensors.find(|(name, _)| map.key(name) == key).map(|(_, info)| info.shape.clone())
        };
        let shapes = tables.map(|table| shape_of(table, "weight"));
        let have_factors = tables.map(|table| {
            shape_of(table, "lora_A.weight").or(shape_of(table, "lora_embedding_A")).is_some()
        });
        let stay_tied = base_is_tied && adapter.keeps_ties && shapes.iter().all(Option::is_some);
        let are_copies = tables.map(|table| {
            !stay_tied
                && adapter.copied_modules.iter().any(|end| map.newer_name(table).ends_with(end))
        });

        let are_changed = [0, 1].map(|table| have_factors[table] || are_copies[table]);
        let either_is_changed = are_changed.contains(&true);
        for (number, table) in tables.into_iter().enumerate() {
            if are_copies[number] && shapes[number].is_none() {
                let problem = format_args!("modules_to_save names {table}, but it is not stored");
                return Err(invalid(&shard.path, problem));
            }
            let is_changed = are_changed[number] || (base_is_tied && either_is_changed);
            if is_changed && !rows[number].is_empty() {
                let problem = format_args!(
                    "trainable_token_indices on {table} is not supported together with LoRA or \
                     modules_to_save on the same weight; merge the adapter with peft"
                );
                return Err(unsupported(&adapter.path, problem));
            }
        }
        if base_is_tied && rows[0] == rows[1] {
            rows[1].clear();
        }
        Ok(Self {
            vocabulary: shapes.iter().flatten().find_map(|shape| shape.first().copied()),
            unties: base_is_tied && (either_is_changed || !rows[1].is_empty()),
            are_copies,
            rows,
        })
    }
}

fn listed_rows(adapter: &AdapterConfig, map: &WeightMap) -> Result<[Vec<u32>; 2]> {
    let refused = |modules: &str| {
        let problem = format_args!(
            "trainable_token_indices is not supported on {modules}; merge the adapter with peft"
        );
        Err(unsupported(&adapter.path, problem))
    };
    let mut rows = [Vec::new(), Vec::new()];
    match (&adapter.token_indices, map.tables) {
        (None, _) => {}
        (Some(_), None) => return refused("a classifier"),
        (Some(TokenIndices::OfEmbedding(ids)), _) => rows[0].clone_from(ids),
        (Some(TokenIndices::ByModule(modules)), Some(tables)) => {
            for (module, ids) in modules {
                match tables.iter().position(|table| map.newer_name(table).ends_with(module)) {
                    Some(table) => rows[table].clone_from(ids),
                    None => return refused(module),
                }
            }
        }
    }
    Ok(rows)
}
