//! The command that installs the libraries.

use super::fit::{TURING, Version};
use super::gpus_for;
use super::search::OWN_FOLDER;

/// How to get the libraries of this major version of CUDA.
pub(crate) fn advice(major: u32) -> String {
    let command = pip_command(major, &gpus_for(major));
    format!("Run `{command}`, or set CUDA_HOME to a CUDA {major} toolkit.")
}

/// The command names all the libraries, since it replaces all that the folder holds.
pub(crate) fn advice_with_nccl(major: u32) -> String {
    format!("Run `{} nvidia-nccl-cu{major}`.", pip_command(major, &gpus_for(major)))
}

/// It installs into a folder of our own. In an environment it could replace the cuDNN that PyTorch
/// needs, since the wheels for CUDA 12 and 13 hold files of the same names.
fn pip_command(major: u32, gpus: &[Version]) -> String {
    let cudnn = if gpus.iter().any(|&gpu| gpu < TURING) { "9.10" } else { "9.19" };
    let others = match major {
        12 => "nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12",
        _ => "\"nvidia-cuda-nvrtc==13.*\" \"nvidia-cublas==13.*\"",
    };
    // PowerShell passes a `~` on as it is, and pip does not expand it.
    let folder = format!("\"$HOME/{OWN_FOLDER}\"");
    format!("pip install -U --target {folder} {others} \"nvidia-cudnn-cu{major}=={cudnn}.*\"")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_docs_give_the_commands_that_errors_do_and_none_touches_an_environment() {
        let commands = [(13, (9, 0)), (12, (7, 5)), (12, (7, 0))]
            .map(|(major, gpu)| pip_command(major, &[gpu]));
        assert!(commands.iter().all(|command| command.contains("--target")));
        assert!(commands[2].contains("cudnn-cu12==9.10.*"));
        let shown = |page: &'static str| {
            Vec::from_iter(page.lines().filter(|line| line.starts_with("pip install -U")))
        };
        assert_eq!(shown(include_str!("../../../../docs/reference/installing.md")), commands);
        assert_eq!(shown(include_str!("../../../../README.md")), commands[..1]);
    }
}
