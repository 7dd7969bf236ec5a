//! The metrics again as an event file, which is a TFRecord of protocol buffers.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use crate::Metrics;

// The keys of fields: each is its number times 8, plus its wire type.
const EVENT_WALL_TIME: u8 = 0x09;
const EVENT_STEP: u8 = 0x10;
const EVENT_FILE_VERSION: u8 = 0x1a;
const EVENT_SUMMARY: u8 = 0x2a;
const EVENT_SESSION_LOG: u8 = 0x3a;
const SUMMARY_VALUE: u8 = 0x0a;
const VALUE_TAG: u8 = 0x0a;
const VALUE_NUMBER: u8 = 0x15;
/// On this, TensorBoard forgets the steps that earlier files have from the event's step on.
const SESSION_START: [u8; 2] = [0x08, 1];

/// Each start of a run gets a file of its own.
pub(super) enum EventFile {
    Unopened { folder: PathBuf },
    Open(File),
    Failed,
}

impl EventFile {
    /// The metrics are kept elsewhere too, so a failure costs only a warning.
    pub fn append(&mut self, metrics: &Metrics) {
        if let Err(error) = self.try_append(metrics) {
            log::warn!("no more steps are written for TensorBoard: {error}");
            *self = Self::Failed;
        }
    }

    fn try_append(&mut self, metrics: &Metrics) -> io::Result<()> {
        let (now, step) = (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), metrics.step);
        let mut bytes = Vec::new();
        if let Self::Unopened { folder } = self {
            fs::create_dir_all(&folder)?;
            let (seconds, nanos) = (now.as_secs(), now.subsec_nanos());
            let name = format!("events.out.tfevents.{seconds}.{nanos:09}.rushlight");
            *self = Self::Open(File::create(folder.join(name))?);
            bytes.extend(record(now, 0, EVENT_FILE_VERSION, b"brain.Event:2"));
            bytes.extend(record(now, step, EVENT_SESSION_LOG, &SESSION_START));
        }
        let Self::Open(file) = self else { return Ok(()) };
        bytes.extend(record(now, step, EVENT_SUMMARY, &summary(metrics)));
        file.write_all(&bytes)
    }
}

fn summary(metrics: &Metrics) -> Vec<u8> {
    let scalars = [
        ("train/loss", Some(metrics.loss.into())),
        ("train/lr", Some(metrics.lr)),
        ("train/grad_norm", Some(metrics.grad_norm.into())),
        ("validation/loss", metrics.val_loss),
    ];
    let measures =
        metrics.measures().map(|(name, value)| (format!("validation/{name}"), Some(value)));
    let figures = metrics.figures().map(|(name, value)| (format!("train/{name}"), Some(value)));
    let values = scalars
        .into_iter()
        .map(|(tag, number)| (tag.to_owned(), number))
        .chain(figures)
        .chain(measures)
        .filter_map(|(tag, number)| {
            let number = (number? as f32).to_le_bytes();
            let value = [&field(VALUE_TAG, tag.as_bytes())[..], &[VALUE_NUMBER], &number].concat();
            Some(field(SUMMARY_VALUE, &value))
        });
    values.flatten().collect()
}

fn record(time: Duration, step: usize, key: u8, content: &[u8]) -> Vec<u8> {
    let time = time.as_secs_f64().to_le_bytes();
    let event = [&[EVENT_WALL_TIME][..], &time, &[EVENT_STEP], &varint(step), &field(key, content)];
    let event = event.concat();
    let length = (event.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), &event, &checksum(&event)].concat()
}

fn field(key: u8, content: &[u8]) -> Vec<u8> {
    [&[key][..], &varint(content.len()), content].concat()
}

fn varint(mut number: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

fn crc32c(bytes: &[u8]) -> u32 {
    let shift = |sum: u32, _| (sum >> 1) ^ ((sum & 1) * 0x82f6_3b78);
    !bytes.iter().fold(!0, |sum, &byte| (0..8).fold(sum ^ u32::from(byte), shift))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_encodings_have_their_published_values() {
        assert_eq!(crc32c(b"123456789"), 0xe306_9283);
        assert_eq!([1, 150].map(varint), [&[1][..], &[0x96, 1]]);
    }
}
