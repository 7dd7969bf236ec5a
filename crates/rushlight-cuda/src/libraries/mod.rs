//! Loading the driver, NVRTC, cuBLASLt, cuDNN and NCCL.
//!
//! Their types come from cudarc, but their functions are bound here: cudarc's loader would take any
//! version that it finds first, and panic on a missing symbol.

mod advice;
mod choice;
pub(crate) mod driver;
mod fit;
mod search;
#[cfg(test)]
mod tests;

use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, OnceLock};
use std::{env, fs};

use libloading::Library;
use rushlight_ir::{Error, Result};

pub(crate) use self::advice::{advice, advice_with_nccl};
use self::fit::TURING;
pub(crate) use self::fit::{OLDEST_NCCL_AMONG_THREADS, Version, version_of};
pub(crate) use self::search::Component;
use self::search::{Environment, Location};
use crate::driver::{Card, cards};
use crate::threads::lock;

/// A table of a library's functions.
pub(crate) trait Api: Sized {
    const COMPONENT: Component;

    /// Looks up every function. The table must not be used after the library is dropped.
    fn bind(library: &Library) -> std::result::Result<Self, libloading::Error>;
}

/// Declares an [`Api`] from C signatures. A status is a `u32`: newer libraries add values.
macro_rules! api {
    ($name:ident, $component:ident: $(fn $function:ident($($argument:ty),* $(,)?) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        struct $name {
            $($function: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $crate::libraries::Api for $name {
            const COMPONENT: $crate::libraries::Component = $crate::libraries::Component::$component;

            fn bind(library: &libloading::Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: each signature is the one in NVIDIA's header.
                unsafe { Ok($name { $($function: *library.get(stringify!($function))?,)* }) }
            }
        }
    };
}
pub(crate) use api;

/// The functions of the library that best serves this machine's GPUs with this major version of
/// CUDA. It stays loaded.
pub(crate) fn load<A: Api>(major: u32) -> Result<A> {
    type Chosen = (Component, u32, Result<&'static Library>);
    static CHOSEN: Mutex<Vec<Chosen>> = Mutex::new(Vec::new());
    static LOCATIONS: OnceLock<Vec<Location>> = OnceLock::new();
    let mut chosen = lock(&CHOSEN);
    let library = match chosen.iter().find(|entry| (entry.0, entry.1) == (A::COMPONENT, major)) {
        Some((.., library)) => library.clone(),
        None => {
            let locations = LOCATIONS.get_or_init(|| search::locations(&environment(), &names_in));
            let library = choice::choose::<A>(locations, major, &gpus_for(major));
            chosen.push((A::COMPONENT, major, library.clone()));
            library
        }
    };
    A::bind(library?).map_err(|error| Error::Unavailable(error.to_string()))
}

/// The major versions of CUDA that can drive a GPU, newest first.
pub(crate) fn usable_majors(card: &Card) -> &'static [u32] {
    // CUDA 13 dropped the GPUs before Turing.
    let takes_13 = card.driver_version.0 >= 13 && card.gpu.compute_capability >= TURING;
    if takes_13 { &[13, 12] } else { &[12] }
}

/// The compute capabilities of the GPUs that this major version of CUDA can drive.
fn gpus_for(major: u32) -> Vec<Version> {
    let cards = cards().unwrap_or_default().iter();
    let driven = cards.filter(|card| usable_majors(card).contains(&major));
    driven.map(|card| card.gpu.compute_capability).collect()
}

/// The folders of LD_LIBRARY_PATH.
fn library_path() -> Vec<PathBuf> {
    let folders = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    env::split_paths(&folders).filter(|folder| folder.is_absolute()).collect()
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}

/// The Python that this process is: its prefix, and its folders of packages.
static OWN_PYTHON: OnceLock<(PathBuf, Vec<PathBuf>)> = OnceLock::new();

/// Has the search start with the `sites` of the Python that this process is, and include its `prefix`.
pub fn run_within_python(prefix: PathBuf, sites: Vec<PathBuf>) {
    OWN_PYTHON.get_or_init(|| (prefix, sites));
}

fn environment() -> Environment {
    let (own_prefix, own_sites) = OWN_PYTHON.get().cloned().unzip();
    let path = |name: &str| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let default_user_base = || match cfg!(windows) {
        true => Some(path("APPDATA")?.join("Python")),
        false => Some(dirs::home_dir()?.join(".local")),
    };
    Environment {
        windows: cfg!(windows),
        own_sites: own_sites.unwrap_or_default(),
        toolkits: ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(path).collect(),
        home: dirs::home_dir(),
        library_path: library_path(),
        active_prefixes: own_prefix
            .into_iter()
            .chain(["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(path))
            .collect(),
        python_prefix: python_prefix(),
        user_base: path("PYTHONUSERBASE").or_else(default_user_base),
    }
}

/// The prefix of the first Python on PATH. Only a script, such as a pyenv shim, is run to ask.
fn python_prefix() -> Option<PathBuf> {
    let names: &[&str] = if cfg!(windows) { &["python.exe"] } else { &["python3", "python"] };
    let python = env::split_paths(&env::var_os("PATH")?)
        .filter(|folder| folder.is_absolute())
        .flat_map(|folder| names.iter().map(move |name| folder.join(name)))
        .find(|path| path.is_file())?;
    let mut start = [0; 2];
    fs::File::open(&python).ok()?.read_exact(&mut start).ok()?;
    if &start == b"#!" {
        let question = ["-I", "-c", "import sys; print(sys.prefix)"];
        let answer = Command::new(&python).args(question).stdin(Stdio::null()).output().ok()?;
        let prefix = PathBuf::from(String::from_utf8(answer.stdout).ok()?.trim());
        return prefix.is_absolute().then_some(prefix);
    }
    // A virtual environment's Python is a link, yet has a prefix of its own.
    let root = python.parent()?.parent()?;
    if root.join("pyvenv.cfg").is_file() {
        return Some(root.into());
    }
    let levels = if cfg!(windows) { 1 } else { 2 };
    python.canonicalize().ok()?.ancestors().nth(levels).map(PathBuf::from)
}
