//! Images for a classifier, decoded anew for each batch.

use std::path::PathBuf;

use rayon::prelude::*;
use rushlight::{Device, Result, Tensor};
use rushlight_models::{ImagePreprocessor, Room};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::{Batch, Content, Examples, PassRows};
use crate::data::Entry;

pub(super) struct Images {
    pub preprocessor: ImagePreprocessor,
    pub files: Vec<Entry>,
    /// Each file's. Images that are to be labelled have none.
    pub classes: Vec<usize>,
    /// Each file's.
    pub checksums: Vec<u64>,
}

impl Examples for Images {
    fn count(&self) -> usize {
        self.files.len()
    }

    fn scored_in(&self, _: usize) -> usize {
        1
    }

    fn class(&self, row: usize) -> Option<usize> {
        self.classes.get(row).copied()
    }

    fn content(&self, row: usize) -> Content {
        Content::Image(self.files[row].path.clone())
    }

    fn inputs(&self, row: usize, _: bool) -> Vec<u64> {
        vec![self.checksums[row]]
    }

    fn path(&self, row: usize) -> Option<PathBuf> {
        Some(self.files[row].path.clone())
    }

    fn is_of_images(&self) -> bool {
        true
    }

    fn even_need(&self) -> Option<Room> {
        Some(Room { tokens: 1, scored: 1 })
    }

    /// Filler would enter batch norm's statistics, so a short batch stays short. Batch norm needs
    /// two rows, though: a lone image is doubled, which leaves its statistics as they are, and an
    /// empty share takes two images of the data.
    fn batch(&self, pass: &PassRows, device: &Device) -> Result<Batch> {
        let rows = &Vec::from_iter(pass.rows())[..];
        let shown = match rows {
            [] => &[0, self.count() - 1],
            &[only] => &[only; 2][..],
            _ => rows,
        };
        let images = shown.par_iter().map(|&row| self.preprocessor.read(&self.files[row].stored));
        let pixels = images.collect::<Result<Vec<_>>>()?.concat();
        let classes: Vec<_> = rows.iter().map(|&row| self.class(row)).collect();
        let [height, width] = self.preprocessor.size();
        let images = Tensor::from_vec(pixels, [shown.len(), 3, height, width], device);
        Ok(Batch::of_images(images, &classes))
    }

    fn fingerprint(&self) -> Value {
        let classes: Vec<_> =
            self.classes.iter().flat_map(|&class| (class as u32).to_le_bytes()).collect();
        let checksums = Vec::from_iter(self.checksums.iter().flat_map(|sum| sum.to_le_bytes()));
        json!({"rows": self.count(), "checksum": xxh3_64(&checksums), "classes": xxh3_64(&classes), "preprocessing": self.preprocessor.describe()})
    }
}
