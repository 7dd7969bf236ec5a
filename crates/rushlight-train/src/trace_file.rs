//! The file that a profile's trace goes to.

use std::fs::{self, File};
use std::path::Path;

use rushlight::profile::{Profile, Profiler};
use rushlight::{Device, Result};

use crate::errors::cannot;

const ACTION: &str = "write the trace to";

/// Refuses a device that cannot be profiled or a path that cannot be written, which stays as it was.
pub(crate) fn check(path: &Path, device: &Device) -> Result<()> {
    Profiler::start(device)?;
    let probe = match path.symlink_metadata() {
        Ok(_) => File::options().append(true).create(true).open(path).map(drop),
        Err(_) => File::create_new(path).map(drop).and_then(|()| fs::remove_file(path)),
    };
    probe.map_err(|error| cannot(ACTION, path, error))
}

pub(crate) fn write(path: &Path, profile: &Profile) -> Result<()> {
    let written = File::create(path).and_then(|file| profile.write_trace(file));
    written.map_err(|error| cannot(ACTION, path, error))
}
