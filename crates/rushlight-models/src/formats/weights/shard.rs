//! One safetensors file, read a tensor at a time.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::PathBuf;
use std::time::SystemTime;

use positioned_io::ReadAt;
use rushlight::checkpoint::ShareFiles;
use rushlight::{Error, ErrorKind, Result};
use safetensors::tensor::{Metadata, TensorInfo};

use crate::ModelFiles;
use crate::errors::{cannot_read, damaged, invalid};

/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;
/// The part of a checkpoint that holds the best weights, where they are of an earlier step.
const BEST: &str = "attached.best.";

pub(crate) struct Shard {
    pub path: PathBuf,
    pub tensors: BTreeMap<String, TensorInfo>,
    /// Its tensors are then as the parameters hold them, and not as files do.
    pub is_checkpoint: bool,
    file: File,
    data_start: u64,
    modified: Option<SystemTime>,
    /// The files of a sharded checkpoint's ranks, and the pieces of those that count as following its own data.
    shares: Vec<Shard>,
    pieces: Vec<Piece>,
}

struct Piece {
    /// Where it counts as lying.
    span: Range<usize>,
    share: usize,
    /// Where it lies in that.
    offset: usize,
}

impl Shard {
    /// The weights that a model has in `file`, or in the checkpoint that stands for it.
    pub fn of(files: &ModelFiles, file: &str) -> Result<Self> {
        let Some(checkpoint) = files.checkpoint_for(file) else {
            return Self::open(files.path(file)?);
        };
        let all = Self::open(checkpoint.file.clone())?.with_shares()?;
        let has_best = checkpoint.are_best && all.tensors.keys().any(|it| it.starts_with(BEST));
        let part = if has_best { BEST } else { "model." };
        let tensors = all.tensors.into_iter();
        let own =
            tensors.filter_map(|(name, info)| Some((name.strip_prefix(part)?.to_owned(), info)));
        Ok(Self { tensors: own.collect(), is_checkpoint: true, ..all })
    }

    fn with_shares(mut self) -> Result<Self> {
        let ShareFiles { files, shapes } = ShareFiles::of(&self.path)?;
        self.shares = files.into_iter().map(Self::open).collect::<Result<_>>()?;
        let mut end = self.tensors.values().map(|it| it.data_offsets.1).max().unwrap_or(0);
        for (name, shape) in shapes {
            let (start, dtype) = (end, self.shares[0].tensors[&name].dtype);
            for (share, file) in self.shares.iter().enumerate() {
                let (offset, stop) = file.tensors[&name].data_offsets;
                self.pieces.push(Piece { span: end..end + stop - offset, share, offset });
                end += stop - offset;
            }
            if end - start != shape.iter().product::<usize>() * dtype.bitsize() / 8 {
                return Err(damaged(
                    &self.path,
                    format_args!("the shares of {name} differ in type"),
                ));
            }
            self.tensors.insert(name, TensorInfo { dtype, shape, data_offsets: (start, end) });
        }
        Ok(self)
    }

    /// Reads the header, and checks every size in it against the file's.
    fn open(path: PathBuf) -> Result<Self> {
        let unreadable = |error| cannot_read(&path, error);
        let mut file = File::open(&path).map_err(unreadable)?;
        let metadata = file.metadata().map_err(unreadable)?;
        let (size, modified) = (metadata.len(), metadata.modified().ok());
        if size < 8 {
            return Err(damaged(&path, format_args!("truncated to {size} bytes")));
        }
        let mut first = [0; 8];
        file.read_exact(&mut first).map_err(unreadable)?;
        if &first == b"version " {
            return Err(invalid(
                &path,
                "this is a Git LFS pointer, not the weights; run `git lfs pull`",
            ));
        }
        let header_size = u64::from_le_bytes(first);
        if header_size > LARGEST_HEADER.min(size - 8) {
            let problem = format_args!(
                "truncated or not safetensors: it has {size} bytes, and claims a header of {header_size}"
            );
            return Err(damaged(&path, problem));
        }
        let mut header = vec![0; header_size as usize];
        file.read_exact(&mut header).map_err(unreadable)?;
        let header: Metadata = serde_json::from_slice(&header)
            .map_err(|error| damaged(&path, format_args!("bad header: {error}")))?;

        let data_start = 8 + header_size;
        let expected = data_start.saturating_add(header.data_len() as u64);
        if size != expected {
            let state = if size < expected { "truncated" } else { "too long" };
            return Err(damaged(
                &path,
                format_args!("{state}: it has {size} bytes, not {expected}"),
            ));
        }
        let tensors =
            header.tensors().into_iter().map(|(name, info)| (name, info.clone())).collect();
        let (shares, pieces) = Default::default();
        Ok(Self { path, tensors, is_checkpoint: false, file, data_start, modified, shares, pieces })
    }

    /// Fails if the file has been written to since it was opened.
    pub fn check_unchanged(&self) -> Result<()> {
        if self.file.metadata().and_then(|it| it.modified()).ok() == self.modified {
            return Ok(());
        }
        Err(invalid(
            &self.path,
            "it has changed since the model was loaded, and parts of the saved model come from it",
        ))
    }

    pub fn room_for(&self, size: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(size).map_err(|_| {
            let message = format!("no host memory for {size} bytes of {}", self.path.display());
            Error::new(ErrorKind::OutOfMemory, message)
        })?;
        bytes.resize(size, 0);
        Ok(bytes)
    }

    /// Fills `bytes` from an `offset` into the data. Several threads may do so at once.
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        if self.pieces.first().is_some_and(|first| offset >= first.span.start) {
            let later = self.pieces.partition_point(|it| it.span.end <= offset);
            let end = offset + bytes.len();
            let mut pieces = self.pieces[later..].iter().take_while(|it| it.span.start < end);
            return pieces.try_for_each(|Piece { span, share, offset: within }| {
                let (from, to) = (span.start.max(offset), span.end.min(end));
                self.shares[*share]
                    .read_at(within + from - span.start, &mut bytes[from - offset..to - offset])
            });
        }
        let read = self.file.read_exact_at(self.data_start + offset as u64, bytes);
        read.map_err(|error| cannot_read(&self.path, error))
    }
}
