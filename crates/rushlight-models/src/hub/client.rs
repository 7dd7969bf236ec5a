//! The requests that a download takes. A failure is a clause that says what to do.
//!
//! They are those of the hub's Python client, which is what mirrors are built to serve. The blocking
//! client of `hf-hub` 0.4 asks in another way, and has no time-outs.

use std::collections::{BTreeSet, HashSet};
use std::error::Error;
use std::fmt::Display;
use std::io::{self, Read};
use std::time::Duration;
use std::{env, thread};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::{AgentBuilder, Request, Response};
use url::Url;

use super::environment::variable;
use super::proxy;
use super::token::Token;
use crate::file_names::is_plain_file_name;

const MOST_REDIRECTS: u32 = 20;
/// A page has a thousand files.
const MOST_PAGES: usize = 2000;
const LARGEST_LISTING: u64 = 256 << 20;
/// The statuses of a hub that is busy, and the seconds before each new try unless it names them.
const BUSY: [u16; 6] = [408, 429, 500, 502, 503, 504];
const PAUSES: &[u64] = &[1, 2, 4, 8, 8];
/// The hub counts requests in windows of five minutes.
const LONGEST_PAUSE: u64 = 301;

/// A repository's current revision and its files.
#[derive(Deserialize)]
pub(super) struct Listing {
    pub sha: String,
    #[serde(default)]
    pub siblings: BTreeSet<Sibling>,
}

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Sibling {
    pub rfilename: String,
}

/// An entry of a page of a repository's tree.
#[derive(Deserialize)]
struct TreeEntry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
}

pub(super) struct RemoteFile {
    pub name: String,
    url: Url,
    /// Names the contents: their SHA-256 for a large file, and their Git hash for a small one.
    pub etag: String,
    pub size: u64,
}

pub(super) struct Client {
    endpoint: Url,
    repository: String,
    is_data_set: bool,
    token: Option<Token>,
}

impl Client {
    pub fn new(repository: &str, is_data_set: bool) -> Result<Self, String> {
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = Url::parse(&endpoint).ok().filter(is_web_address);
        let endpoint =
            endpoint.ok_or("HF_ENDPOINT must be an address that starts with https://")?;
        Ok(Self { endpoint, repository: repository.into(), is_data_set, token: Token::find()? })
    }

    pub fn list(&self, waits_if_busy: bool) -> Result<Listing, String> {
        let kind = if self.is_data_set { "datasets" } else { "models" };
        let url = self.url(&format!("api/{kind}/{}/revision/main", self.repository));
        let pauses = if waits_if_busy { PAUSES } else { &[] };
        let listing: Listing = json(self.follow(Ask::Listing, url, pauses, |_| false)?)?;
        if !is_plain_file_name(&listing.sha) {
            return Err(malformed("it names no valid revision"));
        }
        Ok(listing)
    }

    /// All files of a data set, which may be more than its [`list`](Self::list) names.
    pub fn tree(&self, revision: &str) -> Result<Vec<String>, String> {
        let mut url = self.url(&format!("api/datasets/{}/tree/{revision}", self.repository));
        url.set_query(Some("recursive=true&expand=false"));
        let (mut files, mut seen) = (Vec::new(), HashSet::new());
        while seen.len() < MOST_PAGES && seen.insert(url.clone()) {
            let response = self.follow(Ask::Listing, url.clone(), PAUSES, |_| false)?;
            let next = next_page(&response).map(|next| url.join(next).ok().filter(is_web_address));
            let entries: Vec<TreeEntry> = json(response)?;
            files.extend(entries.into_iter().filter(|it| it.kind == "file").map(|it| it.path));
            let Some(next) = next else { return Ok(files) };
            url = next.ok_or_else(|| malformed("its next page is no web address"))?;
        }
        Err(malformed("its pages do not end"))
    }

    /// Why the hub denies this user `file`, if it does. It lists a gated model's files to anyone.
    pub fn denial(&self, revision: &str, file: &str) -> Option<String> {
        let failure = self.head(revision, file, &[]).err()?;
        matches!(failure.status, Some(401 | 403)).then_some(failure.clause)
    }

    pub fn describe(&self, revision: &str, file: &str) -> Result<RemoteFile, String> {
        Ok(self.head(revision, file, PAUSES)?)
    }

    fn head(&self, revision: &str, file: &str, pauses: &[u64]) -> Result<RemoteFile, Failure> {
        let kind = if self.is_data_set { "datasets/" } else { "" };
        let escaped = file.replace('%', "%25");
        let url = self.url(&format!("{kind}{}/resolve/{revision}/{escaped}", self.repository));
        // A redirect to the hub's map carries the answer itself, and the map has other ETags.
        let mut linked_etag = None;
        let response = self.follow(Ask::Description, url.clone(), pauses, |redirect| {
            linked_etag = linked_etag.take().or(redirect.header("x-linked-etag").map(String::from));
            redirect.has("x-linked-size") && (linked_etag.is_some() || redirect.has("etag"))
        })?;
        let etag = linked_etag.as_deref().or(response.header("x-linked-etag"));
        let etag = etag.or(response.header("etag")).unwrap_or_default();
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        let length =
            if response.status() == 200 { response.header("content-length") } else { None };
        match response.header("x-linked-size").or(length).and_then(|size| size.parse().ok()) {
            Some(size) if is_plain_file_name(etag) => {
                Ok(RemoteFile { name: file.into(), url, etag: etag.into(), size })
            }
            _ => Err(malformed("it lacks the file's size or ETag").into()),
        }
    }

    /// The file's bytes, and where they start: at `offset`, or at 0 if the server cannot skip.
    pub fn read(&self, file: &RemoteFile, offset: u64) -> Result<(impl Read + use<>, u64), String> {
        let response = self.follow(Ask::Bytes { offset }, file.url.clone(), PAUSES, |_| false)?;
        let start = if response.status() == 206 { offset } else { 0 };
        Ok((response.into_reader().take(file.size - start), start))
    }

    fn url(&self, path: &str) -> Url {
        let mut url = self.endpoint.clone();
        url.set_path(&format!("{}/{path}", self.endpoint.path().trim_end_matches('/')));
        url
    }

    /// Follows redirects, until one `suffices`. Each address gets its own choice of token and proxy.
    fn follow(
        &self,
        ask: Ask,
        mut url: Url,
        pauses: &[u64],
        mut suffices: impl FnMut(&Response) -> bool,
    ) -> Result<Response, Failure> {
        for _ in 0..MOST_REDIRECTS {
            let response = call(self.request(ask, &url)?, pauses)
                .map_err(|error| self.explain(*error, &url))?;
            let is_redirect = (300..400).contains(&response.status());
            match response.header("location") {
                Some(location) if is_redirect && !suffices(&response) => {
                    let next = url.join(location).ok().filter(is_web_address);
                    url = next.ok_or_else(|| malformed("it redirects to no web address"))?;
                }
                _ => return Ok(response),
            }
        }
        Err(malformed("its redirects do not end").into())
    }

    fn request(&self, ask: Ask, url: &Url) -> Result<Request, String> {
        let (method, timeout, default) = match ask {
            Ask::Listing => ("GET", "HF_HUB_ETAG_TIMEOUT", 10),
            Ask::Description => ("HEAD", "HF_HUB_ETAG_TIMEOUT", 10),
            Ask::Bytes { .. } => ("GET", "HF_HUB_DOWNLOAD_TIMEOUT", 30),
        };
        let seconds: u32 = variable(timeout).and_then(|text| text.parse().ok()).unwrap_or(default);
        let patience = Duration::from_secs(seconds.max(1).into());
        let mut agent = AgentBuilder::new()
            .user_agent(concat!("rushlight/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(patience)
            .timeout_read(patience)
            .redirects(0)
            .try_proxy_from_env(false);
        if let Some(proxy) = proxy::choose(url, |name| env::var(name).ok())? {
            agent = agent.proxy(proxy);
        }
        let mut request = agent.build().request_url(method, url).set("Accept-Encoding", "identity");
        if let Ask::Bytes { offset: offset @ 1.. } = ask {
            request = request.set("Range", &format!("bytes={offset}-"));
        }
        if let Some(header) = self.token.as_ref().and_then(|it| it.header(&self.endpoint, url)) {
            request = request.set("Authorization", &header);
        }
        Ok(request)
    }

    fn explain(&self, error: ureq::Error, url: &Url) -> Failure {
        let status = match error {
            ureq::Error::Status(status, _) => status,
            ureq::Error::Transport(error) => {
                // Its own text has the whole address, which may hold a password or a signature.
                let cause = error.source().map(|cause| cause.to_string());
                let cause = cause.or(error.message().map(String::from)).unwrap_or_default();
                let (host, kind) = (url.host_str().unwrap_or_default(), error.kind());
                let cause = format!("{host}: {kind}: {cause}");
                let cause = cause.trim_end_matches([':', ' ']);
                return format!("the hub cannot be reached ({cause}); {NETWORK}").into();
            }
        };
        let clause = match status {
            404 => "the hub does not have it; check the name".into(),
            401 | 403 => {
                let advice = match &self.token {
                    Some(token) => token.advice(status, &self.endpoint, url),
                    None => "check the name, and for a private or gated one accept its terms \
                             on the hub and run `hf auth login` or set HF_TOKEN"
                        .into(),
                };
                format!("the hub refuses it (status {status}); {advice}")
            }
            429 if self.token.is_none() => {
                "the hub has had too many requests; run again later, or set HF_TOKEN".into()
            }
            _ => format!("the hub answers with status {status}; run again later"),
        };
        Failure { status: Some(status), clause }
    }
}

const NETWORK: &str = "check the network, any proxy and HF_ENDPOINT, then run again";

#[derive(Clone, Copy)]
enum Ask {
    Listing,
    Description,
    Bytes { offset: u64 },
}

struct Failure {
    status: Option<u16>,
    clause: String,
}

impl From<String> for Failure {
    fn from(clause: String) -> Self {
        Self { status: None, clause }
    }
}

impl From<Failure> for String {
    fn from(failure: Failure) -> Self {
        failure.clause
    }
}

fn json<T: DeserializeOwned>(response: Response) -> Result<T, String> {
    let mut bytes = Vec::new();
    response.into_reader().take(LARGEST_LISTING).read_to_end(&mut bytes).map_err(broken)?;
    serde_json::from_slice(&bytes).map_err(malformed)
}

/// The address in a header such as `Link: <https://…>; rel="next"`.
fn next_page(response: &Response) -> Option<&str> {
    let links = response.all("link").into_iter().flat_map(|header| header.split('<'));
    let mut links = links.filter_map(|link| link.split_once('>'));
    links.find(|(_, about)| about.replace(['"', ' '], "").contains("rel=next")).map(|link| link.0)
}

fn is_web_address(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// Sends `request`, and again after each of `pauses` while the hub is busy.
fn call(request: Request, pauses: &[u64]) -> Result<Response, Box<ureq::Error>> {
    let mut answer = request.clone().call();
    for &usual in pauses {
        let Err(ureq::Error::Status(status, response)) = &answer else { break };
        let seconds = named_pause(response).unwrap_or(usual);
        if !BUSY.contains(status) || seconds > LONGEST_PAUSE {
            break;
        }
        log::warn!("the hub is busy (status {status}); trying again in {seconds} s");
        thread::sleep(Duration::from_secs(seconds));
        answer = request.clone().call();
    }
    answer.map_err(Box::new)
}

/// The seconds that an answer asks for. `RateLimit` holds the requests left and the time to a reset.
fn named_pause(response: &Response) -> Option<u64> {
    let limit = |key: &str| -> Option<u64> {
        let mut parts = response.header("ratelimit")?.split([';', ',']);
        parts.find_map(|part| part.trim().strip_prefix(key))?.parse().ok()
    };
    if limit("r=") == Some(0)
        && let Some(seconds) = limit("t=")
    {
        // Part of another second may be left.
        return Some(seconds.saturating_add(1));
    }
    response.header("retry-after")?.parse().ok()
}

pub(super) fn broken(cause: io::Error) -> String {
    format!("the transfer from the hub broke off ({cause}); {NETWORK}")
}

fn malformed(cause: impl Display) -> String {
    format!("the hub's answer is malformed ({cause}); {NETWORK}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_hub_names_its_pause_in_either_header() {
        for (header, expected) in [
            ("RateLimit: \"api\";r=0;t=55", Some(56)),
            ("RateLimit: \"api\";r=3;t=55", None),
            ("Retry-After: 7", Some(7)),
            ("Retry-After: Wed, 21 Oct 2026 07:28:00 GMT", None),
        ] {
            let response = format!("HTTP/1.1 429 Busy\r\n{header}\r\n\r\n").parse().unwrap();
            assert_eq!(named_pause(&response), expected, "{header}");
        }
    }
}
