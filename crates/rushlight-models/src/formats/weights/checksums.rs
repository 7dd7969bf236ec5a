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

/// Of one tensor, which may come in pieces.
pub(super) struct Checksum {
    stored: Hasher,
    /// Of values in f32 as bf16, while that holds them all: saving a model again may widen it.
    narrow: Option<Hasher>,
}

impl Checksum {
    pub fn new(dtype: DType) -> Self {
        Self { stored: Hasher::new(), narrow: (dtype == DType::F32).then(Hasher::new) }
    }

    pub fn of(bytes: &[u8], dtype: DType) -> Self {
        let mut checksum = Self::new(dtype);
        checksum.update(bytes);
        checksum
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.stored.update(bytes);
        if let Some(narrow) = &mut self.narrow {
            match as_bf16(bytes) {
                Some(halves) => narrow.update(&halves),
                None => self.narrow = None,
            }
        }
    }

    /// What other ranks need of that of a share of so many `bytes`.
    pub fn as_numbers(&self, bytes: usize) -> [i64; 3] {
        let number = |hasher: &Hasher| i64::from(hasher.clone().finalize());
        [bytes as i64, number(&self.stored), self.narrow.as_ref().map_or(-1, number)]
    }

    /// Goes on with the next rank's share.
    pub fn append(&mut self, [bytes, stored, narrow]: [i64; 3]) {
        let hasher = |number, bytes| {
            Some(Hasher::new_with_initial_len(u32::try_from(number).ok()?, bytes as u64))
        };
        if let Some(next) = hasher(stored, bytes) {
            self.stored.combine(&next);
        }
        match (&mut self.narrow, hasher(narrow, bytes / 2)) {
            (Some(own), Some(next)) => own.combine(&next),
            _ => self.narrow = None,
        }
    }
}

impl Checksums {
    pub fn add(&mut self, own: Checksum, frozen_key: Option<String>) {
        self.loaded.combine(&own.stored);
        if let Some(key) = frozen_key {
            self.frozen.insert(key, own.narrow.unwrap_or(own.stored).finalize());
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

fn as_bf16(wide: &[u8]) -> Option<Vec<u8>> {
    let mut narrow = Vec::new();
    for value in wide.as_chunks::<4>().0 {
        let [0, 0, low, high] = *value else { return None };
        narrow.extend([low, high]);
    }
    Some(narrow)
}
