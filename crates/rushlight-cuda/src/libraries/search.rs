//! Where NVIDIA's libraries may lie, as pure functions of the environment and a folder tree.

use std::path::{Path, PathBuf};

/// The names in a folder: none if it is not one.
pub(super) type Tree<'a> = &'a dyn Fn(&Path) -> Vec<String>;

/// Where, in the user's home, our `pip` command installs.
pub(super) const OWN_FOLDER: &str = ".rushlight/cuda";
/// Where distributions, WSL and container runtimes put the driver.
const DRIVER_FOLDERS: [&str; 6] = [
    "/usr/lib/wsl/lib",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
    "/usr/local/nvidia/lib64",
];

/// What the search depends on.
#[derive(Default)]
pub(super) struct Environment {
    pub windows: bool,
    /// The folders of packages of the Python that this process is.
    pub own_sites: Vec<PathBuf>,
    /// CUDA_HOME and CUDA_PATH.
    pub toolkits: Vec<PathBuf>,
    pub home: Option<PathBuf>,
    /// LD_LIBRARY_PATH.
    pub library_path: Vec<PathBuf>,
    /// The active virtual and conda environments.
    pub active_prefixes: Vec<PathBuf>,
    /// The prefix of the Python on PATH.
    pub python_prefix: Option<PathBuf>,
    /// Where `pip install --user` installs.
    pub user_base: Option<PathBuf>,
}

/// A place to load a library from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Location {
    Folder(PathBuf),
    /// Wherever the system's loader looks.
    System,
}

/// A library that we call.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Component {
    Nvrtc,
    CublasLt,
    Cudnn,
    Nccl,
}

impl Component {
    pub(super) fn title(self) -> &'static str {
        match self {
            Component::Nvrtc => "NVRTC",
            Component::CublasLt => "cuBLASLt",
            Component::Cudnn => "cuDNN",
            Component::Nccl => "NCCL",
        }
    }

    /// The file's name for this major version of CUDA. A bare name could be of any version.
    pub(super) fn file_name(self, major: u32, windows: bool) -> String {
        match (self, windows) {
            (Component::Nvrtc, false) => format!("libnvrtc.so.{major}"),
            (Component::Nvrtc, true) => format!("nvrtc64_{major}0_0.dll"),
            (Component::CublasLt, false) => format!("libcublasLt.so.{major}"),
            (Component::CublasLt, true) => format!("cublasLt64_{major}.dll"),
            (Component::Cudnn, false) => "libcudnn.so.9".into(),
            (Component::Cudnn, true) => "cudnn64_9.dll".into(),
            (Component::Nccl, _) => "libnccl.so.2".into(),
        }
    }

    /// The files in `folder` that the library opens by name. Loading them first makes it find
    /// them, and not those of another installation.
    pub(super) fn companions(self, major: u32, folder: &Path, tree: Tree) -> Vec<PathBuf> {
        let prefixes = match self {
            Component::Nvrtc => {
                vec![format!("libnvrtc-builtins.so.{major}."), format!("nvrtc-builtins64_{major}")]
            }
            Component::CublasLt | Component::Nccl => Vec::new(),
            Component::Cudnn => {
                ["graph", "engines_precompiled", "engines_runtime_compiled", "heuristic"]
                    .iter()
                    .flat_map(|part| [format!("libcudnn_{part}.so.9"), format!("cudnn_{part}64_9")])
                    .collect()
            }
        };
        let names = tree(folder);
        let named = |prefix: &String| names.iter().filter(|name| name.starts_with(prefix)).min();
        prefixes.iter().filter_map(named).map(|name| folder.join(name)).collect()
    }
}

/// The places that exist, most deliberately chosen first.
pub(super) fn locations(environment: &Environment, tree: Tree) -> Vec<Location> {
    let toolkit = |root: &PathBuf| {
        let patterns: &[&str] = match environment.windows {
            true => &["bin/x64", "bin"],
            false => &["lib64", "lib", "targets/*/lib"],
        };
        expand(root, patterns, tree)
    };
    let wheels = |prefix: &PathBuf| wheel_folders(prefix, environment.windows, tree);
    let conda_folder = if environment.windows { "Library/bin" } else { "lib" };

    // A process holds one library of a name, so these must be the ones that its PyTorch has.
    let own = environment
        .own_sites
        .iter()
        .flat_map(|site| package_folders(site, environment.windows, tree));
    let mut chosen: Vec<PathBuf> =
        own.chain(environment.toolkits.iter().flat_map(toolkit)).collect();
    if let Some(home) = &environment.home {
        chosen.extend(package_folders(&home.join(OWN_FOLDER), environment.windows, tree));
    }
    for prefix in &environment.active_prefixes {
        chosen.extend(wheels(prefix));
        chosen.extend(expand(prefix, &[conda_folder], tree));
    }
    // The system's loader offers only the first of the copies on this path.
    let mut others = environment.library_path.clone();
    others.extend(environment.python_prefix.iter().flat_map(wheels));
    others.extend(environment.user_base.iter().flat_map(wheels));
    if !environment.windows {
        others.extend(expand(Path::new("/"), &["usr/local/cuda*/lib64", "opt/cuda/lib64"], tree));
    }

    let folders = |paths: Vec<PathBuf>| paths.into_iter().map(Location::Folder);
    let mut locations = Vec::new();
    for location in folders(chosen).chain([Location::System]).chain(folders(others)) {
        if !locations.contains(&location) {
            locations.push(location);
        }
    }
    locations
}

/// What to hand to the loader for the driver, in order. A toolkit's stub may have been linked to the
/// driver's name and put first on the library path, so the places behind it are named too.
pub(super) fn drivers(windows: bool, library_path: &[PathBuf]) -> Vec<PathBuf> {
    const NAME: &str = "libcuda.so.1";
    if windows {
        return vec!["nvcuda.dll".into()];
    }
    let folders = library_path.iter().cloned().chain(DRIVER_FOLDERS.map(PathBuf::from));
    let paths = folders.map(|folder| folder.join(NAME));
    [NAME.into()].into_iter().chain(paths).chain(["libcuda.so".into()]).collect()
}

fn wheel_folders(prefix: &Path, windows: bool, tree: Tree) -> Vec<PathBuf> {
    let sites: &[&str] = match windows {
        true => &["Lib/site-packages", "Python3*/site-packages"],
        false => &[
            "lib/python3*/site-packages",
            "lib64/python3*/site-packages",
            "local/lib/python3*/*-packages",
        ],
    };
    expand(prefix, sites, tree)
        .iter()
        .flat_map(|site| package_folders(site, windows, tree))
        .collect()
}

/// CUDA 13's wheels share the folder `cu13`; CUDA 12's and cuDNN's have one each.
fn package_folders(site: &Path, windows: bool, tree: Tree) -> Vec<PathBuf> {
    let inside: &[&str] = if windows { &["bin/x86_64", "bin"] } else { &["lib"] };
    let packages =
        ["nvidia/cu13", "nvidia/cuda_nvrtc", "nvidia/cublas", "nvidia/cudnn", "nvidia/nccl"];
    expand(site, &packages, tree).iter().flat_map(|package| expand(package, inside, tree)).collect()
}

/// The paths under `root` that match a pattern, each part of which may hold one `*`.
fn expand(root: &Path, patterns: &[&str], tree: Tree) -> Vec<PathBuf> {
    let children = |folder: &PathBuf, part: &str| {
        let mut names = tree(folder);
        names.retain(|name| match part.split_once('*') {
            Some((start, end)) => name.starts_with(start) && name.ends_with(end),
            None => name.eq_ignore_ascii_case(part),
        });
        names.sort();
        names.iter().map(|name| folder.join(name)).collect::<Vec<_>>()
    };
    let matches = |pattern: &&str| {
        pattern.split('/').fold(vec![root.to_path_buf()], |folders, part| {
            folders.iter().flat_map(|folder| children(folder, part)).collect()
        })
    };
    patterns.iter().flat_map(matches).collect()
}

/// What to hand to the loader for the file `name`, in order.
pub(super) fn candidates(locations: &[Location], name: &str, tree: Tree) -> Vec<PathBuf> {
    let candidate = |location: &Location| match location {
        Location::System => Some(PathBuf::from(name)),
        Location::Folder(folder) => {
            tree(folder).iter().any(|entry| entry == name).then(|| folder.join(name))
        }
    };
    locations.iter().filter_map(candidate).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(files: &'static [&str]) -> impl Fn(&Path) -> Vec<String> {
        move |folder| {
            let inside = files.iter().filter_map(|file| Path::new(file).strip_prefix(folder).ok());
            inside.filter_map(|rest| Some(rest.iter().next()?.to_str()?.to_owned())).collect()
        }
    }

    fn check(
        environment: &Environment,
        files: &'static [&str],
        (component, major): (Component, u32),
        expected: &[&str],
    ) {
        let tree = tree(files);
        let name = component.file_name(major, environment.windows);
        let found = candidates(&locations(environment, &tree), &name, &tree);
        assert_eq!(found, expected.iter().map(PathBuf::from).collect::<Vec<_>>());
    }

    #[test]
    fn chosen_places_come_before_the_system_and_guessed_ones_after() {
        let environment = Environment {
            windows: false,
            own_sites: vec!["/own".into()],
            toolkits: vec!["/kit".into(), "/kit".into(), "/missing".into()],
            home: Some("/home/me".into()),
            library_path: vec!["/module".into()],
            active_prefixes: vec!["/venv".into(), "/conda".into()],
            python_prefix: Some("/usr".into()),
            user_base: Some("/home/me/.local".into()),
        };
        const ORDER: &[&str] = &[
            "/own/nvidia/cu13/lib/libnvrtc.so.13",
            "/kit/lib64/libnvrtc.so.13",
            "/home/me/.rushlight/cuda/nvidia/cu13/lib/libnvrtc.so.13",
            "/venv/lib/python3.12/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
            "/conda/lib/libnvrtc.so.13",
            "libnvrtc.so.13",
            "/module/libnvrtc.so.13",
            "/usr/local/lib/python3.11/dist-packages/nvidia/cu13/lib/libnvrtc.so.13",
            "/home/me/.local/lib/python3.11/site-packages/nvidia/cu13/lib/libnvrtc.so.13",
            "/usr/local/cuda-13.0/lib64/libnvrtc.so.13",
        ];
        check(&environment, ORDER, (Component::Nvrtc, 13), ORDER);
    }

    #[test]
    fn only_the_versioned_name_of_the_asked_major_counts() {
        let environment = Environment { active_prefixes: vec!["/v".into()], ..Default::default() };
        const FILES: &[&str] = &[
            "/v/lib/python3.9/site-packages/nvidia/cublas/lib/libcublasLt.so.12",
            "/v/lib/python3.9/site-packages/nvidia/cudnn/lib/libcudnn.so.9",
            "/v/lib/libcublasLt.so",
            "/v/lib/libcudnn.so.8",
        ];
        check(&environment, FILES, (Component::CublasLt, 12), &[FILES[0], "libcublasLt.so.12"]);
        check(&environment, FILES, (Component::CublasLt, 13), &["libcublasLt.so.13"]);
        check(&environment, FILES, (Component::Cudnn, 12), &[FILES[1], "libcudnn.so.9"]);
    }

    #[test]
    fn windows_has_its_own_names_and_folders() {
        let environment = Environment {
            windows: true,
            toolkits: vec!["/kit".into()],
            active_prefixes: vec!["/v".into()],
            user_base: Some("/Roaming/Python".into()),
            ..Default::default()
        };
        const FILES: &[&str] = &[
            "/kit/bin/x64/nvrtc64_130_0.dll",
            "/v/Lib/site-packages/nvidia/cu13/bin/x86_64/nvrtc64_130_0.dll",
            "nvrtc64_130_0.dll",
            "/Roaming/Python/Python312/site-packages/nvidia/cudnn/bin/cudnn64_9.dll",
        ];
        check(&environment, FILES, (Component::Nvrtc, 13), &FILES[..3]);
        check(&environment, FILES, (Component::Cudnn, 13), &["cudnn64_9.dll", FILES[3]]);
    }

    #[test]
    fn companions_are_those_of_the_same_version_in_dependency_order() {
        const FILES: &[&str] = &[
            "/l/libcudnn_heuristic.so.9",
            "/l/libcudnn_graph.so.9",
            "/l/libcudnn_graph.so.9.14.0",
            "/l/libcudnn_adv.so.9",
            "/l/libnvrtc-builtins.so.13.0",
            "/l/libnvrtc-builtins.so.12.8",
            "/l/libnvrtc-builtins.alt.so.13.0",
        ];
        let companions = |of: Component| of.companions(13, Path::new("/l"), &tree(FILES));
        assert_eq!(companions(Component::Cudnn), [FILES[1], FILES[0]].map(PathBuf::from));
        assert_eq!(companions(Component::Nvrtc), [PathBuf::from(FILES[4])]);
    }
}
