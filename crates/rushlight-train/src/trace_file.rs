//! The file that a profile's trace goes to.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use rushlight::profile::{Profile, Profiler};
use rushlight::{Device, Result};

use crate::errors::cannot;

const ACTION: &str = "write the trace to";
/// How [`Profile::write_trace`] begins.
const START_OF_A_TRACE: &[u8] = br#"{"otherData":{"#;

/// Refuses a device that cannot be profiled, and a path that cannot be written or that holds
/// anything but an earlier trace. The path stays as it was.
pub(crate) fn check(path: &Path, device: &Device) -> Result<()> {
    Profiler::start(device)?;
    if holds_something_else(path) {
        return Err(cannot(
            ACTION,
            path,
            "the file is there and is no trace; choose another --profile",
        ));
    }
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

fn holds_something_else(path: &Path) -> bool {
    if !path.metadata().is_ok_and(|it| it.is_file() && it.len() > 0) {
        return false;
    }
    let mut start = [0; START_OF_A_TRACE.len()];
    let read = File::open(path).and_then(|mut file| file.read_exact(&mut start));
    read.is_err() || start != START_OF_A_TRACE
}
