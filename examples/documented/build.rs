//! Copies each Rust block of `docs/` to `OUT_DIR`, as `FOLDER-PAGE-NUMBER`, for `tests/code_blocks.rs`.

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
    for path in glob::glob(&format!("{DOCS}/**/*.md")).expect("the pattern is valid") {
        let path = path?;
        let page = path.strip_prefix(DOCS).expect("it lies there").with_extension("");
        let page = page.to_string_lossy().replace(['/', '\\'], "-");
        for (number, rest) in fs::read_to_string(&path)?.split("```rust").enumerate().skip(1) {
            let code = rest.split("```").next().unwrap_or_default();
            fs::write(out.join(format!("{page}-{number}")), format!("{{{code}}}"))?;
        }
    }
    Ok(())
}
