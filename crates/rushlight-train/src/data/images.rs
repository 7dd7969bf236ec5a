//! Finds and checks the images in a folder.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::File;
use std::io;

use rayon::prelude::*;
use rushlight::Result;
use rushlight_models::ImagePreprocessor;

use super::folder::{first_and_count, warn_skipped};
use super::labels::{Label, canonical};
use super::packing::extension;
use super::store::Summing;
use super::{Entry, Listing, Reading};
use crate::Event;
use crate::errors::{cannot, invalid};

const CHECKED_AT_ONCE: usize = 256;
const OTHER_FORMATS: [&str; 11] =
    ["avif", "bmp", "gif", "heic", "heif", "jfif", "jxl", "pgm", "ppm", "tif", "tiff"];
const LAYOUT: &str = "give a folder with a folder of JPEG, PNG or WebP images for each class";

/// The images among the listed files.
pub(crate) fn find(listing: &Listing, reading: &Reading) -> Result<Vec<Entry>> {
    let is_image = |entry: &Entry| ImagePreprocessor::is_image_name(&entry.path);
    let (mut images, others): (Vec<_>, Vec<_>) =
        listing.entries.iter().cloned().partition(is_image);
    let others = others.into_iter().map(|entry| entry.path);
    let (lost, others): (Vec<_>, Vec<_>) = others
        .partition(|path| OTHER_FORMATS.contains(&&*extension(path)) && !reading.is_version_1);
    // An image that was converted often stays beside the result.
    let converted = HashSet::<_>::from_iter(images.iter().map(|it| it.path.with_extension("")));
    let lost = lost.into_iter().filter(|path| !converted.contains(&path.with_extension("")));
    if let Some(lost) = first_and_count(&Vec::from_iter(lost)) {
        return Err(invalid(format_args!(
            "the data holds {lost}, but only JPEG, PNG and WebP are read; convert its images, or move the others out"
        )));
    }
    warn_skipped("not named as a JPEG, PNG or WebP image", &others);
    // So does an archive beside what was unpacked from it.
    let unpacked = images.iter().filter(|image| !image.is_in_archive());
    let unpacked = HashSet::<_>::from_iter(unpacked.map(last_names));
    let is_copy =
        |image: &mut Entry| image.is_in_archive() && unpacked.contains(&last_names(image));
    let copies = Vec::from_iter(images.extract_if(.., is_copy).map(|image| image.path));
    warn_skipped("a packed copy of another file", &copies);
    if images.is_empty() {
        return Err(invalid(format_args!(
            "{} holds no images, which this model needs; {LAYOUT}",
            listing.path.display()
        )));
    }
    Ok(images)
}

/// An image's name, its folder's, and its size.
fn last_names(image: &Entry) -> (Vec<OsString>, Option<u64>) {
    let names = image.path.iter().rev().take(2).map(OsString::from);
    (names.collect(), image.stored.metadata().ok().map(|metadata| metadata.len()))
}

/// The names of the folders that hold `images`, and each image's index among them.
pub(crate) fn labels(images: &[Entry]) -> Result<(Vec<Label>, Vec<usize>)> {
    let (mut labels, mut known) = (Vec::new(), HashMap::new());
    let indices = images.iter().map(|image| {
        let folder = image.folder().ok_or_else(|| {
            invalid(format_args!("{} is in no class's folder; {LAYOUT}", image.path.display()))
        })?;
        let index = *known.entry(canonical(&folder)).or_insert_with_key(|name| {
            let place = image.path.parent().unwrap_or(&image.path).display().to_string();
            labels.push(Label { name: name.clone(), place, examples: 0, number: None });
            labels.len() - 1
        });
        labels[index].examples += 1;
        Ok(index)
    });
    let indices = indices.collect::<Result<_>>()?;
    Ok((labels, indices))
}

/// Decodes every image, so that none can end a run later, and returns the checksum of each.
pub(crate) fn check(
    images: &[Entry],
    preprocessor: &ImagePreprocessor,
    on_event: &mut dyn FnMut(Event<'_>),
) -> Result<Vec<u64>> {
    let check = |Entry { stored: image, .. }: &Entry| {
        preprocessor.check(image)?;
        let mut sink = Summing::new(io::sink());
        let read = File::open(image).and_then(|mut file| io::copy(&mut file, &mut sink));
        read.map(|_| sink.checksum.digest()).map_err(|error| cannot("read", image, error))
    };
    let (mut checksums, mut broken, mut done) = (Vec::new(), Vec::new(), 0);
    for part in images.chunks(CHECKED_AT_ONCE) {
        for checked in part.par_iter().map(check).collect::<Vec<_>>() {
            match checked {
                Ok(checksum) => checksums.push(checksum),
                Err(error) => broken.push(error.to_string()),
            }
        }
        done += part.len();
        on_event(Event::CheckingImages { done, total: images.len() });
    }
    // All are named at once, since each further try would decode the whole folder again.
    match &broken[..] {
        [] => Ok(checksums),
        [only] => Err(invalid(only)),
        all => Err(invalid(format_args!(
            "{} of {done} images cannot be read:\n{}",
            all.len(),
            all.join("\n")
        ))),
    }
}
