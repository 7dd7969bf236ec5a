//! Any bytes as an archive or a compressed file are read or refused.

#![no_main]

use std::io::{self, Write};

use lzma_rust2::{XzOptions, XzWriter};
use rushlight_fuzz::{allow, numbered, preview, settings, start_from, zip};
use zip::CompressionMethod::{Deflated, Stored};

const NAMES: [&str; 9] = [
    "a.zip",
    "a.zip",
    "a.xlsx",
    "a.tar",
    "a.tgz",
    "a.csv.gz",
    "a.csv.zst",
    "a.csv.xz",
    "a.csv.bz2",
];
const CSV: &[u8] = b"text,label\nabc abc abc abc,yes\nabc abc d,no\n";

fn gzip(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packer.write_all(bytes).and_then(|()| packer.finish())
}

/// In the order of `NAMES`.
fn files() -> io::Result<[Vec<u8>; NAMES.len()]> {
    let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
    header.set_size(CSV.len() as u64);
    tar.append_data(&mut header, "long-name/".repeat(11) + "a.csv", CSV)?;
    let tar = tar.into_inner()?;
    let mut xz = XzWriter::new(Vec::new(), XzOptions::with_preset(0))?;
    xz.write_all(CSV)?;
    let mut bzip = bzip2::write::BzEncoder::new(Vec::new(), bzip2::Compression::fast());
    bzip.write_all(CSV)?;
    Ok([
        zip(&[("s/train.csv", CSV), ("s/test.csv.gz", &gzip(CSV)?), ("README", b"a")], Stored),
        zip(&[("yes/a.txt", b"abc abc abc"), ("no/b.txt", b"d")], Deflated),
        zip(&[("xl/workbook.xml", b"<workbook/>"), ("_rels/.rels", b"<Relationships/>")], Deflated),
        tar.clone(),
        gzip(&tar)?,
        gzip(CSV)?,
        zstd::encode_all(CSV, 1)?,
        xz.finish()?,
        bzip.finish()?,
    ])
}

start_from!(numbered(files().unwrap()));

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [name, bytes @ ..] = input else { return };
    allow(preview("bert", &settings(NAMES[usize::from(*name) % NAMES.len()], bytes)));
});
