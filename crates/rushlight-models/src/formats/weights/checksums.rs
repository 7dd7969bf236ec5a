//! Tells one model's weights from another's.

use std::collections::BTreeMap;

use crc32fast::Hasher;
use rushlight::DType;

#[derive(Default)]
pub(super) struct Checksums {
    /// Of every tensor, in the order of loading.
    loaded: Hasher,
    /// Of each tensor that an adapter leaves frozen, by its key.
    frozen: BTreeMap<String, u32>,
}

impl Checksums {
    pub fn add(&mut self, bytes: &[u8], dtype: DType, frozen_key: Option<String>) {
        let mut own = Hasher::new();
        own.update(bytes);
        self.loaded.combine(&own);
        if let Some(key) = frozen_key {
            let narrow = if dtype == DType::F32 { as_bf16(bytes) } else { None };
            self.frozen.insert(key, narrow.map_or(own.finalize(), |it| crc32fast::hash(&it)));
        }
    }

    pub fn of_loaded(&self) -> u32 {
        self.loaded.clone().finalize()
    }

    /// Adapters store this, so it must not change between releases.
    pub fn of_frozen(&self) -> u32 {
        let mut all = Hasher::new();
        self.frozen.values().for_each(|checksum| all.update(&checksum.to_le_bytes()));
        all.finalize()
    }
}

/// The same values in bf16, if it holds them all: saving a model again may widen it.
fn as_bf16(wide: &[u8]) -> Option<Vec<u8>> {
    let mut narrow = Vec::new();
    for value in wide.as_chunks::<4>().0 {
        let [0, 0, low, high] = *value else { return None };
        narrow.extend([low, high]);
    }
    Some(narrow)
}
