//! Any list of a data set's files is read or refused, from a mock hub in this process.

#![no_main]

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Mutex, Once};
use std::{env, thread};

use rushlight_fuzz::{allow, path, start_from};
use rushlight_models::HubDataSet;

/// The first line is the `Link` header, and the rest the first page.
const PAGES: [&str; 3] = [
    r#"<?cursor=2>; rel="next"
[{"type":"file","path":"data/train-00000-of-00002.parquet"},{"type":"directory","path":"data"}]"#,
    r#"<first>; rel=prev, <?cursor=2>; rel=next
[{"type":"file","path":"a/dev.jsonl.gz"},{"type":"file","path":"é_test-1.csv","size":3}]"#,
    r#"
[{"type":"file","path":"train/.hidden.txt"},{"type":"file","path":"../train.zip"}]"#,
];
const LAST_PAGE: &[u8] = br#"[{"type":"file","path":"data/train-00001-of-00002.parquet"}]"#;

static PAGE: Mutex<Vec<u8>> = Mutex::new(Vec::new());
static STARTED: Once = Once::new();

fn answer(mut stream: TcpStream) -> io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let request = String::from_iter(lines.take_while(|line| !line.is_empty()));
    let page = PAGE.lock().unwrap();
    let (link, body): (&[u8], &[u8]) = if request.contains("/revision/main") {
        (b"", br#"{"sha":"0"}"#)
    } else if request.contains("?recursive=true") {
        page.split_at(page.iter().position(|&byte| byte == b'\n').unwrap_or(0))
    } else {
        (b"", LAST_PAGE)
    };
    // Without these three a link has no scheme and no host, so it leads back here.
    let is_safe = |letter: &char| (' '..='~').contains(letter) && !":/\\".contains(*letter);
    let link = String::from_iter(link.iter().map(|&byte| char::from(byte)).filter(is_safe));
    let head = format!("HTTP/1.1 200 OK\r\nLink: {link}\r\nConnection: close\r\n\r\n");
    stream.write_all(&[head.as_bytes(), body].concat())
}

fn start_hub() {
    let (home, listener) = (path("home"), TcpListener::bind("127.0.0.1:0").unwrap());
    // SAFETY: no thread has been started yet.
    unsafe {
        env::set_var("HF_ENDPOINT", format!("http://{}", listener.local_addr().unwrap()));
        env::set_var("HF_HUB_OFFLINE", "0");
        env::set_var("HF_HOME", home);
        env::set_var("no_proxy", "*");
    }
    thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(answer(stream))));
}

start_from!(PAGES.map(Vec::from).into());

libfuzzer_sys::fuzz_target!(|page: &[u8]| {
    STARTED.call_once(start_hub);
    *PAGE.lock().unwrap() = page.into();
    allow(HubDataSet::open("owner/set").and_then(|set| set.splits(None)));
});
