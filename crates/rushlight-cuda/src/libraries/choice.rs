//! Choosing among the installed copies of a library.

use std::path::{Path, PathBuf};

use libloading::Library;
use rushlight_ir::{Error, Result};

use super::fit::{Build, Fit, Version};
use super::search::{self, Location};
use super::{Api, Component, names_in};

/// Why a copy was not taken.
enum Rejection {
    DidNotLoad(libloading::Error),
    Unusable(String),
    SecondBest,
}

impl From<libloading::Error> for Rejection {
    fn from(error: libloading::Error) -> Rejection {
        Rejection::DidNotLoad(error)
    }
}

#[derive(Clone, Copy)]
struct Needs<'a> {
    major: u32,
    gpus: &'a [Version],
    takes_second_best: bool,
}

/// The first copy that is good for `gpus`, or else the first that is usable.
pub(super) fn choose<A: Api>(
    locations: &[Location],
    major: u32,
    gpus: &[Version],
) -> Result<&'static Library> {
    let name = A::COMPONENT.file_name(major, cfg!(windows));
    let mut candidates = search::candidates(locations, &name, &names_in);
    let mut failures = String::new();
    for takes_second_best in [false, true] {
        for path in std::mem::take(&mut candidates) {
            let shown = path.display();
            match open::<A>(&path, Needs { major, gpus, takes_second_best }) {
                Ok(library) => {
                    log::debug!("loaded {shown}{failures}");
                    return Ok(library);
                }
                Err(Rejection::SecondBest) => candidates.push(path),
                Err(Rejection::Unusable(reason)) => {
                    failures += &format!("; {shown} was passed over, since {reason}");
                }
                Err(Rejection::DidNotLoad(error)) if path != Path::new(&name) => {
                    let cause = std::error::Error::source(&error).unwrap_or(&error);
                    failures += &format!("; {shown} did not load: {cause}");
                }
                Err(Rejection::DidNotLoad(_)) => {}
            }
        }
    }
    let describe = |location: &Location| match location {
        Location::Folder(folder) => folder.display().to_string(),
        Location::System => "the system's library path".into(),
    };
    let tried = locations.iter().map(describe).collect::<Vec<_>>().join(", ");
    let title = A::COMPONENT.title();
    Err(Error::Unavailable(format!("no usable {title} ({name}) is in {tried}{failures}")))
}

fn open<A: Api>(path: &Path, needs: Needs) -> std::result::Result<&'static Library, Rejection> {
    let judge =
        |library: &Library| match Build::of(A::COMPONENT, library)?.fit(needs.major, needs.gpus) {
            Fit::Unusable(reason) => Err(Rejection::Unusable(reason)),
            Fit::SecondBest if !needs.takes_second_best => Err(Rejection::SecondBest),
            _ => Ok(()),
        };
    // The part of cuDNN that knows its version never unloads, and would answer for each later copy.
    if A::COMPONENT == Component::Cudnn
        && let Some(part) = load_apart(&cudnn_graph_beside(path))
    {
        judge(&part)?;
    }
    let folder = path.parent().unwrap_or(Path::new(""));
    let companions = A::COMPONENT.companions(needs.major, folder, &names_in);
    // SAFETY: these are NVIDIA's libraries, whose initializers are sound.
    let load = |path: &Path| unsafe { Library::new(path) };
    let companions: Vec<_> = companions.iter().filter_map(|path| load(path).ok()).collect();
    let library = load(path)?;
    judge(&library)?;
    A::bind(&library)?;
    std::mem::forget(companions);
    Ok(Box::leak(Box::new(library)))
}

fn cudnn_graph_beside(path: &Path) -> PathBuf {
    path.with_file_name(if cfg!(windows) { "cudnn_graph64_9.dll" } else { "libcudnn_graph.so.9" })
}

/// Loads a library into a namespace of its own, where no other library will find it.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn load_apart(path: &Path) -> Option<Library> {
    use std::ffi::{CString, c_char, c_int, c_long, c_void};

    use libloading::os::unix;

    const NEW_NAMESPACE: c_long = -1;
    unsafe extern "C" {
        fn dlmopen(namespace: c_long, path: *const c_char, flags: c_int) -> *mut c_void;
    }
    let path = CString::new(path.as_os_str().as_encoded_bytes()).ok()?;
    // SAFETY: the path is a C string, NVIDIA's initializers are sound, and the handle is closed once.
    unsafe {
        let handle = dlmopen(NEW_NAMESPACE, path.as_ptr(), unix::RTLD_LAZY);
        if handle.is_null() { None } else { Some(unix::Library::from_raw(handle).into()) }
    }
}

/// Windows unloads a library when its last handle is closed.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn load_apart(path: &Path) -> Option<Library> {
    // SAFETY: this is NVIDIA's library, whose initializers are sound.
    unsafe { Library::new(path) }.ok()
}
