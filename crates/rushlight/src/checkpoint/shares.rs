//! The part of a checkpoint that its ranks write: a folder beside its file, with a file of each.
//!
//! A share holds a flat run of each sharded value, and those of all ranks make the value in turn. The
//! checkpoint's own file is written last and names its folder, so it counts only once all shares are
//! whole, and saving a step again never touches the shares that count.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::folder::shares_folder;
use super::manifest::{Manifest, Opened, Shares, damaged};
use crate::files::io_error;
use crate::nn::{Bytes, StateDict, Value};
use crate::sync::lock;
use crate::{DType, Result, Sharding};

pub(super) fn file_of(folder: &Path, rank: usize) -> PathBuf {
    folder.join(format!("rank-{rank}.safetensors"))
}

/// Takes the shares out of `state`, as flat values, and returns them with the shapes of their wholes.
pub(super) fn split_off(state: &mut StateDict) -> (StateDict, BTreeMap<String, Vec<usize>>) {
    let (mut own, mut shapes) = (StateDict::new(), BTreeMap::new());
    for (name, mut value) in state.values.extract_if(.., |_, value| value.share.is_some()) {
        let flat = Vec::from_iter(value.share.take().map(|share| share.len()));
        shapes.insert(name.clone(), std::mem::replace(&mut value.shape, flat));
        own.values.insert(name, value);
    }
    (own, shapes)
}

/// Where the sharded values of a checkpoint lie.
#[derive(Debug, Default)]
pub struct ShareFiles {
    /// In the order of the ranks.
    pub files: Vec<PathBuf>,
    /// That of each whole.
    pub shapes: BTreeMap<String, Vec<usize>>,
}

impl ShareFiles {
    /// Those of the checkpoint at `path`, which may have none.
    pub fn of(path: &Path) -> Result<ShareFiles> {
        let manifest = Opened::open(path)?.manifest;
        let files = open_all(path, &manifest)?.into_iter().map(|it| it.file.path).collect();
        Ok(ShareFiles { files, shapes: manifest.shares.map(|it| it.shapes).unwrap_or_default() })
    }
}

fn open_all(path: &Path, manifest: &Manifest) -> Result<Vec<Opened>> {
    let Some(Shares { number, checksums, shapes }) = &manifest.shares else {
        return Ok(Vec::new());
    };
    let folder = path.with_file_name(shares_folder(manifest.step, *number));
    let open = |(rank, &checksum): (usize, &u32)| {
        let file = file_of(&folder, rank);
        if file.try_exists().map_err(|error| io_error("read", &file, &error))? {
            let opened = Opened::open(&file)?;
            if opened.checksum == checksum {
                return Ok(opened);
            }
        }
        Err(damaged(path, &format!("its share {} is missing, or is another's", file.display())))
    };
    let shares: Vec<Opened> = checksums.iter().enumerate().map(open).collect::<Result<_>>()?;
    for (name, shape) in shapes {
        let held: Option<usize> = shares.iter().map(|it| it.file.numel(name)).sum();
        let numel = shape.iter().try_fold(1usize, |all, &size| all.checked_mul(size));
        if held != numel || held.is_none_or(|held| held == 0) {
            return Err(damaged(path, &format!("its shares do not make up `{name}`")));
        }
    }
    Ok(shares)
}

/// Reads and checks a checkpoint. Of a value that is to be `divided` it checks this rank's share, in the
/// shares that overlap with that, and leaves it on the disk until it is used. If the checkpoint has as
/// many ranks as `own`, the manifest has this rank's position and random state.
pub(super) fn read<'a>(
    path: &Path,
    own: Option<&Sharding>,
    divided: impl Fn(&str) -> Option<&'a Sharding>,
) -> Result<(Manifest, StateDict)> {
    let whole = Opened::open(path)?;
    let (mut manifest, names) = (whole.manifest.clone(), whole.names());
    let [shares, whole] = [open_all(path, &manifest)?, vec![whole]].map(Mutex::new).map(Arc::new);
    let take = |files: &Arc<Mutex<Vec<Opened>>>, name: &str, shape: Vec<usize>| {
        let numel = shape.iter().product();
        let share = divided(name).map(|ranks| ranks.range(numel));
        let (dtype, bytes) = join(&mut lock(files), name, share.clone().unwrap_or(0..numel))?;
        let (files, name) = (files.clone(), name.to_owned());
        let bytes = match share.clone() {
            Some(share) => Bytes::Elsewhere(Arc::new(move || {
                join(&mut lock(&files), &name, share.clone()).map(|(_, bytes)| bytes)
            })),
            None => bytes.into(),
        };
        Ok(Value { dtype, shape, bytes, share })
    };
    let mut state = StateDict::new();
    for name in names {
        let mut value = lock(&whole)[0].checked(&name)?;
        if divided(&name).is_some() {
            value = take(&whole, &name, value.shape)?;
        }
        state.values.insert(name, value);
    }
    if let Some(Shares { shapes, .. }) = manifest.shares.take() {
        for (name, shape) in shapes {
            let value = take(&shares, &name, shape)?;
            state.values.insert(name, value);
        }
    }
    let shares = lock(&shares);
    if let Some(own) = own
        && own.ranks() == shares.len()
    {
        let Manifest { position, random, .. } = shares[own.rank()].manifest.clone();
        (manifest.position, manifest.random) = (position, random);
    }
    Ok((manifest, state))
}

/// The type and the `wanted` elements of a value.
fn join(shares: &mut [Opened], name: &str, wanted: Range<usize>) -> Result<(DType, Vec<u8>)> {
    let (mut bytes, mut dtype, mut end, last) = (Vec::new(), None, 0, shares.len() - 1);
    for (rank, share) in shares.iter_mut().enumerate() {
        let start = end;
        end += share.file.numel(name).expect("the caller has seen it");
        let part = wanted.start.clamp(start, end) - start..wanted.end.clamp(start, end) - start;
        // Even a rank that gets no element needs the type.
        if !part.is_empty() || (rank == last && dtype.is_none()) {
            let value = share.checked(name)?;
            if *dtype.get_or_insert(value.dtype) != value.dtype {
                return Err(damaged(&share.file.path, &format!("`{name}` has another type")));
            }
            let size = value.dtype.size();
            bytes.extend_from_slice(&value.bytes.get()?[part.start * size..part.end * size]);
        }
    }
    Ok((dtype.expect("a share was read"), bytes))
}
