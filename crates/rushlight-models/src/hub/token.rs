//! The user's token, and the addresses that may see it.

use std::fs;
use std::path::PathBuf;

use url::Url;

use super::environment::{home, is_on, path, variable};

pub(super) struct Token {
    secret: String,
    source: Source,
}

enum Source {
    Variable(&'static str),
    /// The file that `HF_TOKEN_PATH` names.
    NamedFile(PathBuf),
    /// What `hf auth login` saved, which the user may not have in mind when naming a mirror.
    Login(PathBuf),
}

impl Token {
    pub fn find() -> Result<Option<Token>, String> {
        if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
            return Ok(None);
        }
        match Token::from_variable().or_else(Token::from_file) {
            // The HTTP client quotes a malformed header in its error, which would print the secret.
            Some(token) if !token.secret.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Err(format!("the token in {} holds characters that no token has", token.place()))
            }
            token => Ok(token),
        }
    }

    fn from_variable() -> Option<Token> {
        let read = |name| Some(Token { secret: variable(name)?, source: Source::Variable(name) });
        read("HF_TOKEN").or_else(|| read("HUGGING_FACE_HUB_TOKEN"))
    }

    fn from_file() -> Option<Token> {
        let (text, source) = match path("HF_TOKEN_PATH") {
            Some(file) => (fs::read_to_string(&file), Source::NamedFile(file)),
            None => {
                let file = home()?.join("token");
                (fs::read_to_string(&file), Source::Login(file))
            }
        };
        let secret = text.ok()?.trim().to_owned();
        if secret.is_empty() { None } else { Some(Token { secret, source }) }
    }

    /// The `Authorization` of a request to `url`, unless the token must not go there.
    pub fn header(&self, endpoint: &Url, url: &Url) -> Option<String> {
        match self.why_withheld(endpoint, url) {
            Some(_) => None,
            None => Some(format!("Bearer {}", self.secret)),
        }
    }

    /// What to do after `url` has refused a request with `status`.
    pub fn advice(&self, status: u16, endpoint: &Url, url: &Url) -> String {
        self.why_withheld(endpoint, url).unwrap_or_else(|| {
            let place = self.place();
            let renewal = match self.source {
                Source::Variable(_) => "put a new one there, or unset it",
                _ => "run `hf auth login`, or set HF_TOKEN",
            };
            match status {
                401 => format!("the token in {place} is wrong or has expired: {renewal}"),
                _ => format!(
                    "for a gated model accept its terms on the hub, and check that the token in \
                     {place} may read it"
                ),
            }
        })
    }

    fn why_withheld(&self, endpoint: &Url, url: &Url) -> Option<String> {
        if url.origin() != endpoint.origin() {
            let origin = url.origin().ascii_serialization();
            Some(format!(
                "it redirects to {origin}, where the token is not sent; if that is a hub that you \
                 trust, set HF_ENDPOINT to it"
            ))
        } else if url.scheme() != "https" && matches!(self.source, Source::Login(_)) {
            let advice = "a saved login is not sent over plain HTTP; for a private or gated \
                          model, give HF_ENDPOINT an https:// address or set HF_TOKEN";
            Some(advice.into())
        } else {
            None
        }
    }

    fn place(&self) -> String {
        match &self.source {
            Source::Variable(name) => name.to_string(),
            Source::NamedFile(file) | Source::Login(file) => file.display().to_string(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_goes_only_to_the_origin_of_an_encrypted_endpoint() {
        let token = Token { secret: "s".into(), source: Source::Login("token".into()) };
        for (endpoint, url, is_sent) in [
            ("https://hub.test/base", "https://HUB.test:443/other", true),
            ("https://hub.test", "https://hub.test:8443/", false),
            ("https://hub.test", "http://hub.test/", false),
            ("https://hub.test", "https://files.hub.test/", false),
            ("https://hub.test", "https://hub.test@other.test/", false),
            ("http://hub.test", "http://hub.test/", false),
        ] {
            let header = token.header(&endpoint.parse().unwrap(), &url.parse().unwrap());
            assert_eq!(header.is_some(), is_sent, "{endpoint} to {url}");
        }
        let hub = "https://hub.test".parse().unwrap();
        assert!(token.advice(401, &hub, &hub).contains("expired: run `hf auth login`"));
    }
}
