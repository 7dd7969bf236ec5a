//! Safetensors files, read with their sizes checked and written whole or not at all.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use safetensors::Dtype as FileDType;
use safetensors::tensor::{Metadata, TensorInfo};

use super::StateDict;
use super::state_dict::Value;
use crate::error::invalid;
use crate::files::{io_error, write_whole};
use crate::{DType, Result};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

const DTYPES: [(DType, FileDType); 8] = [
    (DType::F32, FileDType::F32),
    (DType::BF16, FileDType::BF16),
    (DType::F16, FileDType::F16),
    (DType::I64, FileDType::I64),
    (DType::I32, FileDType::I32),
    (DType::U32, FileDType::U32),
    (DType::U8, FileDType::U8),
    (DType::Bool, FileDType::BOOL),
];

impl StateDict {
    /// Reads a safetensors file. A damaged one is an error of kind
    /// [`Invalid`](crate::ErrorKind::Invalid).
    pub fn read(path: impl AsRef<Path>) -> Result<StateDict> {
        StateFile::open(path.as_ref())?.read()
    }

    /// Writes a safetensors file. A file that is already at `path` stays until the new one is whole.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_with_notes(path.as_ref(), HashMap::new())
    }

    /// `notes` join the header's `__metadata__`.
    pub(crate) fn save_with_notes(
        &self,
        path: &Path,
        mut notes: HashMap<String, String>,
    ) -> Result<()> {
        if let Some((name, _)) = self.values.iter().find(|(_, value)| value.share.is_some()) {
            return Err(invalid(format!(
                "`{name}` is only one rank's share, which no file can hold"
            )));
        }
        // `transformers` asks which framework's conventions a file follows.
        notes.insert("format".to_owned(), "pt".to_owned());
        // Wide types first keep every value aligned for readers that map the file.
        let mut values: Vec<(&String, &Value)> = self.values.iter().collect();
        values.sort_by_key(|(_, value)| Reverse(value.dtype.size()));
        write_whole(path, |file| {
            let header = header(&values, notes)?;
            file.write_all(&(header.len() as u64).to_le_bytes())?;
            file.write_all(&header)?;
            values.iter().try_for_each(|(_, value)| {
                file.write_all(&value.bytes.get().map_err(io::Error::other)?)
            })
        })
        .map_err(|error| io_error("write", path, &error))
    }
}

fn header(values: &[(&String, &Value)], notes: HashMap<String, String>) -> io::Result<Vec<u8>> {
    let mut infos = Vec::new();
    let mut end = 0;
    for &(name, value) in values {
        let dtype = match DTYPES.iter().find(|(dtype, _)| *dtype == value.dtype) {
            Some(&(_, dtype)) if name != "__metadata__" => dtype,
            _ => return Err(io::Error::other(format!("safetensors cannot hold `{name}`"))),
        };
        let data_offsets = (end, end + value.shape.iter().product::<usize>() * value.dtype.size());
        end = data_offsets.1;
        infos.push((name.clone(), TensorInfo { dtype, shape: value.shape.clone(), data_offsets }));
    }
    let metadata = Metadata::new(Some(notes), infos).map_err(io::Error::other)?;
    // Sorted keys give equal states equal files.
    let mut header = serde_json::to_value(&metadata)?;
    header.sort_all_objects();
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() as u64 > MAX_HEADER_BYTES {
        return Err(io::Error::other("its header would exceed the 100 MB that safetensors allows"));
    }
    Ok(header)
}

/// An open file whose header agrees with its size.
pub(crate) struct StateFile {
    pub path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
}

impl StateFile {
    pub(crate) fn open(path: &Path) -> Result<StateFile> {
        let failed = |error| io_error("read", path, &error);
        let damaged = |cause: String| {
            invalid(format!("{} is damaged or not a safetensors file: {cause}", path.display()))
        };
        let mut file = File::open(path).map_err(failed)?;
        let Some(rest) = file.metadata().map_err(failed)?.len().checked_sub(8) else {
            return Err(damaged("it is too short for a header".to_owned()));
        };
        let mut length = [0; 8];
        file.read_exact(&mut length).map_err(failed)?;
        let length = u64::from_le_bytes(length);
        if length > rest.min(MAX_HEADER_BYTES) {
            return Err(damaged(match &length.to_le_bytes() {
                b"version " => "it is a Git LFS pointer; run `git lfs pull`".to_owned(),
                [b'P', b'K', 3, 4, ..] => "it is a zip archive, as `torch.save` writes".to_owned(),
                _ => format!("it claims a header of {length} bytes, and {rest} follow"),
            }));
        }
        let header = read_bytes(&mut file, length as usize).map_err(failed)?;
        let header: Metadata = serde_json::from_slice(&header)
            .map_err(|error| damaged(format!("its header is invalid ({error})")))?;
        let (claimed, present) = (header.data_len() as u64, rest - length);
        if claimed != present {
            return Err(damaged(format!("it claims {claimed} bytes of data and holds {present}")));
        }
        Ok(StateFile { path: path.to_owned(), file, header, data_start: 8 + length })
    }

    /// A value of the header's `__metadata__`.
    pub(crate) fn note(&self, key: &str) -> Option<&str> {
        self.header.metadata().as_ref()?.get(key).map(String::as_str)
    }

    /// In the order in which they lie.
    pub(crate) fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    /// The number of elements under `name`, if that is there.
    pub(crate) fn numel(&self, name: &str) -> Option<usize> {
        self.header.info(name).map(|info| info.shape.iter().product())
    }

    /// Reads one of its [`names`](Self::names).
    pub(crate) fn value(&mut self, name: &str) -> Result<Value> {
        let info = self.header.info(name).expect("the caller has seen it");
        let Some(&(dtype, _)) = DTYPES.iter().find(|(_, stored)| *stored == info.dtype) else {
            let (path, dtype) = (self.path.display(), info.dtype);
            return Err(invalid(format!("`{name}` in {path} has the unsupported dtype {dtype}")));
        };
        let (start, end) = info.data_offsets;
        let bytes = (self.file.seek(SeekFrom::Start(self.data_start + start as u64)))
            .and_then(|_| read_bytes(&mut self.file, end - start))
            .map_err(|error| io_error("read", &self.path, &error))?;
        Ok(Value { dtype, shape: info.shape.clone(), bytes: bytes.into(), share: None })
    }

    fn read(mut self) -> Result<StateDict> {
        let values = self.names().into_iter().map(|name| self.value(&name).map(|it| (name, it)));
        Ok(StateDict { values: values.collect::<Result<_>>()? })
    }
}

fn read_bytes(file: &mut File, count: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(count)?;
    if file.take(count as u64).read_to_end(&mut bytes)? < count {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(bytes)
}
