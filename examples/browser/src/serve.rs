//! Builds the page's WebAssembly and serves the page to this machine.

use std::error::Error;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs, thread};

use wasm_bindgen_cli_support::Bindgen;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const TARGET: &str = "wasm32-unknown-unknown";
const SOURCES: &str = env!("CARGO_MANIFEST_DIR");
const MOST_REQUEST_BYTES: u64 = 64 << 10;

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let port = match &arguments[..] {
        [] => Some(8000),
        [port] => port.to_str().and_then(|port| port.parse().ok()),
        _ => None,
    };
    let Some(port) = port else {
        eprintln!("usage: cargo run -p rushlight-browser [PORT]   (8000 by default; 0 is any)");
        return ExitCode::from(2);
    };
    if let Err(error) = run(port) {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run(port: u16) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .map_err(|error| format!("cannot listen on port {port}: {error}; name another port"))?;
    let site = &assemble(&compile()?)?;
    eprintln!("Serving {} until Ctrl-C. Open:", site.display());
    println!("http://{}/", listener.local_addr()?);
    thread::scope(|scope| {
        // Browsers open connections that they leave idle, so each needs a thread of its own.
        for stream in listener.incoming().flatten() {
            scope.spawn(move || respond(&stream, site));
        }
    });
    Ok(())
}

/// Builds the library in this program's own profile, and gives the file.
fn compile() -> Result<PathBuf> {
    let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
    let output = Command::new(env!("CARGO"))
        .args(["build", "--lib", "--target", TARGET, "--profile", profile])
        .arg("--message-format=json-render-diagnostics")
        .current_dir(SOURCES)
        .stderr(Stdio::inherit())
        .output()
        .map_err(|error| format!("cannot run cargo: {error}"))?;
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let files = messages.flatten().filter_map(|message: serde_json::Value| {
        message["filenames"][0].as_str().filter(|file| file.ends_with(".wasm")).map(PathBuf::from)
    });
    let built = files.last().filter(|_| output.status.success());
    Ok(built.ok_or(format!("the build failed. It needs `rustup target add {TARGET}`"))?)
}

/// Puts the page, the WebAssembly and its bindings in one folder, which any web server can serve.
fn assemble(wasm: &Path) -> Result<PathBuf> {
    let site = wasm.with_file_name("site");
    Bindgen::new().input_path(wasm).omit_default_module_path(false).web(true)?.generate(&site)?;
    for file in fs::read_dir(Path::new(SOURCES).join("page"))? {
        let file = file?;
        fs::copy(file.path(), site.join(file.file_name()))?;
    }
    Ok(site)
}

fn respond(mut stream: &TcpStream, site: &Path) -> io::Result<()> {
    let lines = BufReader::new(stream.take(MOST_REQUEST_BYTES)).lines().map_while(io::Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let path = head.first().and_then(|line| line.strip_prefix("GET /")?.split([' ', '?']).next());
    let name = path.map(|path| if path.is_empty() { "index.html" } else { path });
    // The name is only compared, so no request reaches outside the folder.
    let file = fs::read_dir(site)?.flatten().find(|file| file.file_name().to_str() == name);
    let (status, media_type, body) = match file.map(|file| file.path()) {
        Some(file) => ("200 OK", media_type(&file), fs::read(file)?),
        None => ("404 Not Found", "text/plain", b"not found\n".to_vec()),
    };
    write!(
        stream,
        "HTTP/1.1 {status}\r\nContent-Type: {media_type}\r\nContent-Length: {}\r\n\
         Cache-Control: no-store\r\nConnection: close\r\n\r\n",
        body.len()
    )?;
    stream.write_all(&body)
}

fn media_type(file: &Path) -> &'static str {
    match file.extension().and_then(|extension| extension.to_str()) {
        Some("html") => "text/html; charset=utf-8",
        Some("js") => "text/javascript",
        Some("wasm") => "application/wasm",
        _ => "application/octet-stream",
    }
}
