//! Copies each Rust block of `docs/` to `OUT_DIR`, as `PAGE-NUMBER`, for `tests/code_blocks.rs`.

use std::path::PathBuf;
use std::{env, fs, io};

const DOCS: &str = "../../docs";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={DOCS}");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("blocks");
    if out.exists() {
        fs::remove_dir_all(&out)?;
    }
    fs::create_dir(&out)?;
    for entry in fs::read_dir(DOCS)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let Some(page) = name.strip_suffix(".md") else { continue };
        let text = fs::read_to_string(format!("{DOCS}/{name}"))?;
        for (number, rest) in text.split("```rust").enumerate().skip(1) {
            let code = rest.split("```").next().unwrap_or_default();
            fs::write(out.join(format!("{page}-{number}")), format!("{{{code}}}"))?;
        }
    }
    Ok(())
}
