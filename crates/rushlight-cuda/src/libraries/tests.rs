//! The choice among stand-ins for NVIDIA's libraries, which `rustc` builds.

use std::fs;
use std::path::Path;
use std::process::Command;

use libloading::Library;
use tempfile::{TempDir, tempdir};

use super::choice::choose;
use super::driver::Driver;
use super::search::{self, Location};
use super::{Api, Component};

/// Declares an [`Api`] that has no functions.
macro_rules! empty_api {
    ($name:ident) => {
        struct $name;

        impl Api for $name {
            const COMPONENT: Component = Component::$name;

            fn bind(_: &Library) -> Result<$name, libloading::Error> {
                Ok($name)
            }
        }
    };
}
empty_api!(Nvrtc);
empty_api!(CublasLt);

/// Builds `path` from C functions, each written without `fn`.
fn build(path: &Path, functions: &[&str], flags: &[&str]) {
    let export = |function: &&str| format!("#[no_mangle] pub unsafe extern \"C\" fn {function}\n");
    let source = path.with_file_name("stand_in.rs");
    fs::write(&source, String::from_iter(functions.iter().map(export))).unwrap();
    let mut rustc = Command::new("rustc");
    rustc.arg("--crate-type=cdylib").args(flags).arg(&source).arg("-o").arg(path);
    let built = rustc.output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
}

fn installed(component: Component, functions: &[&str]) -> TempDir {
    let folder = tempdir().unwrap();
    build(&folder.path().join(component.file_name(12, cfg!(windows))), functions, &[]);
    folder
}

fn places<const N: usize>(folders: [&TempDir; N]) -> [Location; N] {
    folders.map(|folder| Location::Folder(folder.path().into()))
}

fn number(library: &Library, function: &str) -> usize {
    // SAFETY: the tests name only functions of this type.
    unsafe { library.get::<unsafe extern "C" fn() -> usize>(function).unwrap()() }
}

#[test]
fn a_missing_or_broken_library_is_an_error_that_lists_what_was_tried() {
    let (empty, broken) = (tempdir().unwrap(), tempdir().unwrap());
    let name = CublasLt::COMPONENT.file_name(12, cfg!(windows));
    fs::write(broken.path().join(&name), "not a library").unwrap();
    let message = choose::<CublasLt>(&places([&empty, &broken]), 12, &[]).unwrap_err().to_string();
    for part in [&name, empty.path().to_str().unwrap(), "did not load"] {
        assert!(message.contains(part), "{message}");
    }
}

#[test]
fn a_compiler_that_does_not_know_the_gpu_is_passed_over() {
    let [old, new] = [90, 120].map(|newest| {
        let count = "nvrtcGetNumSupportedArchs(count: *mut i32) -> u32 { *count = 2; 0 }";
        let list = format!(
            "nvrtcGetSupportedArchs(all: *mut [i32; 2]) -> u32 {{ *all = [75, {newest}]; 0 }}"
        );
        installed(Component::Nvrtc, &[count, &list, &format!("newest() -> usize {{ {newest} }}")])
    });
    let chosen =
        |gpu| number(choose::<Nvrtc>(&places([&old, &new]), 12, &[gpu]).unwrap(), "newest");
    assert_eq!([(12, 0), (7, 5)].map(chosen), [120, 90]);
    let refusal = choose::<Nvrtc>(&places([&old]), 12, &[(12, 0)]).unwrap_err().to_string();
    assert!(refusal.contains("cannot compile for sm_120"), "{refusal}");
}

#[test]
fn a_second_best_library_is_taken_only_for_lack_of_a_good_one() {
    let [old, new] = [120405, 120901].map(|version| {
        installed(Component::CublasLt, &[&format!("cublasLtGetVersion() -> usize {{ {version} }}")])
    });
    let chosen = |places: &[Location]| {
        number(choose::<CublasLt>(places, 12, &[(12, 0)]).unwrap(), "cublasLtGetVersion")
    };
    assert_eq!([chosen(&places([&old, &new])), chosen(&places([&old]))], [120901, 120405]);
}

/// As in the real one, the main library asks a part that it finds by name and that never unloads.
#[test]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn a_cudnn_for_another_cuda_does_not_answer_for_the_next() {
    empty_api!(Cudnn);
    let [wrong, right] = [12090, 13010].map(|cuda| {
        let folder = tempdir().unwrap();
        let graph = folder.path().join("libcudnn_graph.so.9");
        let version = "cudnnGetVersion() -> usize { 91900 }";
        let functions = [version, &format!("cudnnGetCudartVersion() -> usize {{ {cuda} }}")];
        build(&graph, &functions, &["-Clink-arg=-Wl,-znodelete,-soname,libcudnn_graph.so.9"]);
        let needs_graph = format!("-Clink-arg=-Wl,--no-as-needed,{}", graph.display());
        build(&folder.path().join("libcudnn.so.9"), &[], &[&needs_graph]);
        folder
    });
    let library = choose::<Cudnn>(&places([&wrong, &right]), 13, &[(9, 0)]).unwrap();
    assert_eq!(number(library, "cudnnGetCudartVersion"), 13010);
}

#[test]
fn a_toolkits_stub_does_not_hide_the_driver() {
    let folders = [tempdir().unwrap(), tempdir().unwrap()].map(|it| (it.path().to_owned(), it));
    let [stub, real] = folders.each_ref().map(|(folder, _)| folder.join("libcuda.so.1"));
    build(&stub, &["cuDriverGetVersion(_: *mut i32) -> u32 { 34 }"], &[]);
    build(&real, &["cuDriverGetVersion(version: *mut i32) -> u32 { *version = 12080; 0 }"], &[]);

    let candidates = search::drivers(false, &folders.each_ref().map(|(folder, _)| folder.clone()));
    assert_eq!(candidates[..3], ["libcuda.so.1".into(), stub, real]);
    assert_eq!(candidates.last().unwrap(), Path::new("libcuda.so"));
    assert_eq!(Driver::first_of(&candidates[1..3]).unwrap().version, (12, 8));
    let refusal = Driver::first_of(&candidates[1..2]).err().unwrap().to_string();
    assert!(refusal.contains("toolkit's stub"), "{refusal}");
}
