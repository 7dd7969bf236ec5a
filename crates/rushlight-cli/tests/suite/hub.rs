use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{fs, io, thread};

use serde_json::json;

use crate::{EVAL, Ran, Sandbox, TRAIN};

const TOKEN: &str = "made-up-token";

#[derive(Clone, Copy, Default, PartialEq)]
enum Behaviour {
    #[default]
    Serves,
    Gated,
    /// Lists a newer revision to anyone, and refuses its files with this status.
    ListsOnly(u16),
    /// Redirects each request to the same path on this port.
    MovedTo(u16),
    Silent,
    CutsWeightsShort,
    GarblesWeights,
    StallsInWeights,
    /// Turns away every other request, and ends each transfer of weights early.
    Struggles,
}

#[derive(Default)]
struct State {
    behaviour: Behaviour,
    requests: usize,
    requests_with_a_token: usize,
    weight_bytes_sent: usize,
    /// Connections that are kept open and never answered.
    stalled: Vec<TcpStream>,
}

/// A hub on the loopback interface that has the sandbox's model as `test/tiny`.
struct MockHub {
    sandbox: Sandbox,
    endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    fn start(behaviour: Behaviour) -> Self {
        let (sandbox, listener) = (Sandbox::new(), TcpListener::bind("127.0.0.1:0").unwrap());
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { behaviour, ..State::default() }));
        let (shared, folder) = (Arc::clone(&state), sandbox.path("tiny"));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                // A client may hang up as soon as it has the headers.
                answer(stream, &folder, &mut shared.lock().unwrap()).ok();
            }
        });
        Self { sandbox, endpoint, state }
    }

    fn switch_to(&self, behaviour: Behaviour) {
        self.state.lock().unwrap().behaviour = behaviour;
    }

    fn port(&self) -> u16 {
        self.endpoint.trim_end_matches('/').rsplit(':').next().unwrap().parse().unwrap()
    }

    fn requests_with_a_token(&self) -> usize {
        self.state.lock().unwrap().requests_with_a_token
    }

    fn eval(&self, model: &str) -> Command {
        self.command(&EVAL.replace("tiny", model))
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = self.sandbox.command(arguments);
        command.env("HF_ENDPOINT", &self.endpoint).env_remove("HF_HUB_OFFLINE");
        command
    }

    #[track_caller]
    fn assert_scores_as_the_folder(&self, command: &mut Command) -> Ran {
        let ran = Ran::from(command).succeeds();
        assert_eq!(ran.stdout, self.sandbox.run(EVAL).stdout);
        ran
    }
}

fn answer(mut stream: TcpStream, folder: &Path, state: &mut State) -> io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let path = request.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default();
    // As a proxy, it gets whole addresses.
    let path = path.strip_prefix("http://").map_or(path, |rest| &rest[rest.find('/').unwrap()..]);
    let header = |name| request.iter().find_map(|line| line.strip_prefix(name));
    let mut head = |status: &str, length: usize| {
        write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n")
    };

    state.requests += usize::from(path != "/storage");
    state.requests_with_a_token += usize::from(header("Authorization: ").is_some());
    if state.behaviour == Behaviour::Silent {
        state.stalled.push(stream);
    } else if let Behaviour::MovedTo(port) = state.behaviour {
        head(&format!("308 Permanent Redirect\r\nLocation: http://127.0.0.1:{port}{path}"), 0)?;
    } else if let Behaviour::ListsOnly(status) = state.behaviour
        && path.contains("/resolve/")
    {
        head(&format!("{status} Refused"), 0)?;
    } else if state.behaviour == Behaviour::Struggles && state.requests % 2 == 1 {
        head("429 Too Many Requests\r\nRetry-After: 0", 0)?;
    } else if state.behaviour == Behaviour::Gated && header("Authorization: Bearer ") != Some(TOKEN)
    {
        head("401 Unauthorized", 0)?;
    } else if path == "/api/models/old/name/revision/main" {
        head("307 Temporary Redirect\r\nLocation: /api/models/test/tiny/revision/main", 0)?;
    } else if path == "/api/models/test/tiny/revision/main" {
        let files = fs::read_dir(folder)?
            .flatten()
            .map(|file| json!({"rfilename": file.file_name().to_str()}));
        let sha = if let Behaviour::ListsOnly(_) = state.behaviour { "def" } else { "abc" };
        let listing = json!({"sha": sha, "siblings": files.collect::<Vec<_>>()}).to_string();
        head("200 OK", listing.len())?;
        stream.write_all(listing.as_bytes())?;
    } else if let Some(rest) = path.strip_prefix("/old/name/") {
        head(&format!("307 Temporary Redirect\r\nLocation: /test/tiny/{rest}"), 0)?;
    } else if path == "/test/tiny/resolve/abc/model.safetensors" {
        let bytes = fs::read(folder.join("model.safetensors"))?;
        let digest = ring::digest::digest(&ring::digest::SHA256, &bytes);
        let tag: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        let (host, size) = (header("Host: ").unwrap(), bytes.len());
        let linked = format!("X-Linked-ETag: \"{tag}\"\r\nX-Linked-Size: {size}");
        head(&format!("302 Found\r\nLocation: http://{host}/storage\r\n{linked}"), 0)?;
    } else if path == "/storage" {
        let first =
            header("Range: bytes=").map(|range| range.trim_end_matches('-').parse().unwrap());
        let mut body = fs::read(folder.join("model.safetensors"))?.split_off(first.unwrap_or(0));
        head(if first.is_some() { "206 Partial Content" } else { "200 OK" }, body.len())?;
        match state.behaviour {
            Behaviour::GarblesWeights => body[5000] ^= 1,
            Behaviour::CutsWeightsShort | Behaviour::StallsInWeights => {
                body.truncate(body.len() / 2)
            }
            Behaviour::Struggles => body.truncate(10_000),
            _ => {}
        }
        if state.behaviour == Behaviour::StallsInWeights {
            state.stalled.push(stream.try_clone()?);
        }
        state.weight_bytes_sent += body.len();
        stream.write_all(&body)?;
    } else if let Some(file) = path.strip_prefix("/test/tiny/resolve/abc/") {
        let bytes = fs::read(folder.join(file))?;
        head(&format!("200 OK\r\nETag: W/\"{}\"", file.replace('.', "-")), bytes.len())?;
        if request[0].starts_with("GET") {
            stream.write_all(&bytes)?;
        }
    } else {
        head("404 Not Found", 0)?;
    }
    Ok(())
}

#[test]
fn a_model_is_downloaded_once_into_the_usual_cache_which_then_serves_alone() {
    let hub = MockHub::start(Behaviour::Serves);
    let offline = || hub.sandbox.command(&EVAL.replace("tiny", "test/tiny"));
    Ran::from(&mut offline()).fails(&["test/tiny", "HF_HUB_OFFLINE"]);

    hub.assert_scores_as_the_folder(&mut hub.eval("test/tiny"));
    hub.assert_scores_as_the_folder(&mut hub.eval("test/tiny"));
    let weights = hub.sandbox.read("hf/hub/models--test--tiny/snapshots/abc/model.safetensors");
    assert_eq!(hub.state.lock().unwrap().weight_bytes_sent, weights.len());

    hub.assert_scores_as_the_folder(
        offline().env("HF_HOME", "elsewhere").env("HF_HUB_CACHE", "hf/hub"),
    );
    hub.switch_to(Behaviour::Silent);
    let ran =
        hub.assert_scores_as_the_folder(hub.eval("test/tiny").env("HF_HUB_ETAG_TIMEOUT", "1"));
    assert!(ran.stderr.contains("using the cached copy"), "{ran:?}");
}

#[test]
fn an_unknown_or_gated_model_says_what_to_do() {
    let hub = MockHub::start(Behaviour::Serves);
    Ran::from(&mut hub.eval("test/absent"))
        .fails(&["test/absent is not a folder", "check the name"]);
    hub.switch_to(Behaviour::Gated);
    Ran::from(&mut hub.eval("test/tiny")).fails(&["gated", "HF_TOKEN"]);
    hub.assert_scores_as_the_folder(hub.eval("test/tiny").env("HF_TOKEN", TOKEN));
    hub.assert_scores_as_the_folder(hub.eval("old/name").env("HF_TOKEN", TOKEN));
}

#[test]
fn a_dead_hub_ends_in_an_error_and_a_broken_download_continues_later() {
    let hub = MockHub::start(Behaviour::Silent);
    Ran::from(hub.eval("test/tiny").env("HF_HUB_ETAG_TIMEOUT", "1"))
        .fails(&["cannot be reached", "check the network"]);
    hub.switch_to(Behaviour::CutsWeightsShort);
    Ran::from(&mut hub.eval("test/tiny"))
        .fails(&["cannot download model.safetensors", "run again"]);
    hub.switch_to(Behaviour::StallsInWeights);
    Ran::from(hub.eval("test/tiny").env("HF_HUB_DOWNLOAD_TIMEOUT", "1")).fails(&["broke off"]);
    hub.switch_to(Behaviour::Serves);
    hub.assert_scores_as_the_folder(&mut hub.eval("test/tiny"));
    let size = hub.sandbox.read("tiny/model.safetensors").len();
    assert_eq!(hub.state.lock().unwrap().weight_bytes_sent, size);
}

#[test]
fn a_busy_hub_is_asked_again_and_a_broken_download_continues_by_itself() {
    let hub = MockHub::start(Behaviour::Struggles);
    let ran = hub.assert_scores_as_the_folder(&mut hub.eval("test/tiny"));
    assert!(ran.stderr.contains("busy") && ran.stderr.contains("after 10000 bytes"), "{ran:?}");
    let size = hub.sandbox.read("tiny/model.safetensors").len();
    assert_eq!(hub.state.lock().unwrap().weight_bytes_sent, size);
}

#[test]
fn the_other_variables_of_the_python_client_are_followed() {
    let hub = MockHub::start(Behaviour::Gated);
    let eval = || hub.eval("test/tiny");
    Ran::from(eval().env("TRANSFORMERS_OFFLINE", "1")).fails(&["TRANSFORMERS_OFFLINE"]);
    Ran::from(eval().env("HF_TOKEN", TOKEN).env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"))
        .fails(&["gated"]);
    hub.assert_scores_as_the_folder(eval().env("HUGGING_FACE_HUB_TOKEN", TOKEN));

    fs::write(hub.sandbox.path("secret"), format!("{TOKEN}\r\n")).unwrap();
    let home = ["HOME", "USERPROFILE"].map(|name| (name, hub.sandbox.path("")));
    let places = [("HF_TOKEN_PATH", "~/secret"), ("HUGGINGFACE_HUB_CACHE", "~/models")];
    hub.assert_scores_as_the_folder(eval().envs(home).envs(places));
    assert!(hub.sandbox.path("models/models--test--tiny").exists());
}

#[test]
fn weights_that_arrive_damaged_are_not_kept() {
    let hub = MockHub::start(Behaviour::GarblesWeights);
    Ran::from(&mut hub.eval("test/tiny")).fails(&["model.safetensors", "arrived damaged"]);
    hub.switch_to(Behaviour::Serves);
    hub.assert_scores_as_the_folder(&mut hub.eval("test/tiny"));
}

#[test]
fn a_mistake_is_found_before_the_weights_are_downloaded() {
    let hub = MockHub::start(Behaviour::Serves);
    Ran::from(hub.eval("test/tiny").args(["--seq", "33"])).fails(&["--seq"]);
    assert_eq!(hub.state.lock().unwrap().weight_bytes_sent, 0);
}

#[test]
fn the_token_reaches_no_log_and_no_file_of_a_run() {
    let hub = MockHub::start(Behaviour::Gated);
    let mut command = hub.command(&format!("{} --steps 1", TRAIN.replace("tiny", "test/tiny")));
    let ran = Ran::from(command.env("HF_TOKEN", TOKEN).env("RUSHLIGHT_LOG", "trace")).succeeds();
    assert!(!ran.stdout.contains(TOKEN) && !ran.stderr.contains(TOKEN), "{ran:?}");
    let mut paths = vec![hub.sandbox.path("run")];
    while let Some(path) = paths.pop() {
        match fs::read_dir(&path) {
            Ok(entries) => paths.extend(entries.map(|entry| entry.unwrap().path())),
            Err(_) => assert!(!String::from_utf8_lossy(&fs::read(path).unwrap()).contains(TOKEN)),
        }
    }
}

#[test]
fn a_redirect_to_another_origin_is_followed_without_the_token() {
    let hub = MockHub::start(Behaviour::Serves);
    let mirror = MockHub::start(Behaviour::MovedTo(hub.port()));
    let eval = || mirror.eval("old/name");
    hub.switch_to(Behaviour::Gated);
    Ran::from(eval().env("HF_TOKEN", TOKEN)).fails(&["redirects to", "set HF_ENDPOINT"]);
    hub.switch_to(Behaviour::Serves);
    mirror.assert_scores_as_the_folder(eval().env("HF_TOKEN", TOKEN));
    assert!(mirror.requests_with_a_token() > 0);
    assert_eq!(hub.requests_with_a_token(), 0);

    hub.switch_to(Behaviour::MovedTo(mirror.port()));
    Ran::from(&mut mirror.eval("test/tiny")).fails(&["redirects do not end"]);
}

#[test]
fn a_saved_login_does_not_go_over_plain_http() {
    let hub = MockHub::start(Behaviour::Gated);
    fs::create_dir_all(hub.sandbox.path("hf")).unwrap();
    fs::write(hub.sandbox.path("hf/token"), TOKEN).unwrap();
    Ran::from(&mut hub.eval("test/tiny")).fails(&["plain HTTP", "HF_TOKEN"]);
    hub.switch_to(Behaviour::Serves);
    hub.assert_scores_as_the_folder(&mut hub.eval("test/tiny"));
    assert_eq!(hub.requests_with_a_token(), 0);
}

#[test]
fn a_token_that_the_hub_rejects_is_named_with_the_way_to_renew_it() {
    let hub = MockHub::start(Behaviour::Gated);
    Ran::from(hub.eval("test/tiny").env("HF_TOKEN", "stale")).fails(&["in HF_TOKEN", "expired"]);
    fs::write(hub.sandbox.path("secret"), "stale").unwrap();
    Ran::from(hub.eval("test/tiny").env("HF_TOKEN_PATH", "secret")).fails(&[
        "in secret",
        "expired",
        "hf auth login",
    ]);
    hub.switch_to(Behaviour::ListsOnly(403));
    Ran::from(hub.eval("test/tiny").env("HF_TOKEN", TOKEN)).fails(&["accept its terms"]);
}

#[test]
fn a_gated_model_that_is_cached_needs_no_token() {
    let hub = MockHub::start(Behaviour::Serves);
    hub.assert_scores_as_the_folder(&mut hub.eval("test/tiny"));
    for refusal in [Behaviour::ListsOnly(401), Behaviour::ListsOnly(403), Behaviour::Gated] {
        hub.switch_to(refusal);
        let ran = hub.assert_scores_as_the_folder(&mut hub.eval("test/tiny"));
        assert!(ran.stderr.contains("using the cached copy"), "{ran:?}");
    }
}

/// A SOCKS 5 proxy that stands for `hub`, whatever host it is asked for.
fn socks_proxy(hub: &MockHub) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("socks5h://{}", listener.local_addr().unwrap());
    let (state, folder) = (Arc::clone(&hub.state), hub.sandbox.path("tiny"));
    let serve = move |mut stream: TcpStream| {
        let mut greeting = [0; 2];
        stream.read_exact(&mut greeting)?;
        stream.read_exact(&mut vec![0; greeting[1].into()])?;
        stream.write_all(&[5, 0])?;
        // A request to connect to an IPv4 address and a port, and its grant.
        stream.read_exact(&mut [0; 10])?;
        stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
        answer(stream, &folder, &mut state.lock().unwrap())
    };
    thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(serve(stream))));
    address
}

#[test]
fn downloads_go_through_the_proxy_that_the_variables_choose() {
    // Only its proxies reach the model.
    let blocked = MockHub::start(Behaviour::Gated);
    let (http, behind_socks) =
        (MockHub::start(Behaviour::Serves), MockHub::start(Behaviour::Serves));
    let socks = socks_proxy(&behind_socks);
    let eval = |cache: &str| {
        let mut command = blocked.eval("test/tiny");
        command.env("HF_HOME", cache).env("all_proxy", &socks);
        command
    };
    blocked.assert_scores_as_the_folder(eval("first").env("HTTP_PROXY", &http.endpoint));
    assert_eq!(behind_socks.state.lock().unwrap().requests, 0);
    blocked.assert_scores_as_the_folder(&mut eval("second"));
    assert_eq!(blocked.state.lock().unwrap().requests, 0);
    Ran::from(eval("third").env("no_proxy", "127.0.0.1")).fails(&["status 401"]);
}

#[test]
fn a_slip_in_a_local_path_is_named_and_a_folder_hides_no_owner() {
    let hub = MockHub::start(Behaviour::Serves);
    for folder in ["runs", "test"] {
        fs::create_dir(hub.sandbox.path(folder)).unwrap();
    }
    Ran::from(&mut hub.eval("runs/caht")).fails(&["runs/caht: there is no such folder"]);
    hub.assert_scores_as_the_folder(&mut hub.eval("test/tiny"));
}
