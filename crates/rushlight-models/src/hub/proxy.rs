//! The proxy for an address, from the variables that Python and curl read.

use percent_encoding::percent_decode_str;
use ureq::Proxy;
use url::Url;

pub(super) fn choose(
    url: &Url,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Proxy>, String> {
    // The lower-case name wins, even when it is empty.
    let setting = |prefix: &str| {
        let lower = format!("{prefix}_proxy");
        let mut names = [lower.clone(), lower.to_uppercase()].into_iter();
        let found = names.find_map(|name| Some((variable(&name)?.trim().to_owned(), name)));
        found.filter(|(value, _)| !value.is_empty())
    };
    if setting("no").is_some_and(|(list, _)| list.split(',').any(|entry| covers(entry, url))) {
        return Ok(None);
    }
    let Some((address, name)) = setting(url.scheme()).or_else(|| setting("all")) else {
        return Ok(None);
    };
    // The HTTP client has every SOCKS 5 proxy look up names, which is what the `h` asks for.
    let address = percent_decode_str(&address).decode_utf8_lossy();
    let proxy = Proxy::new(address.replacen("socks5h://", "socks5://", 1));
    // The address may hold a password, so it is not quoted.
    proxy.map(Some).map_err(|_| format!("{name} must name an http:// or socks5:// proxy"))
}

/// Whether an entry of `no_proxy` is the host of `url` or a domain above it.
fn covers(entry: &str, url: &Url) -> bool {
    let entry = entry.trim().to_lowercase();
    let domain = entry.trim_start_matches(['*', '.']);
    let host = url.host_str().unwrap_or_default();
    let with_port = format!("{host}:{}", url.port_or_known_default().unwrap_or_default());
    let is_within = |name: &str| name == domain || name.ends_with(&format!(".{domain}"));
    entry == "*" || [host, host.trim_matches(['[', ']']), &with_port].into_iter().any(is_within)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(url: &str, variables: &str) -> Result<Option<Proxy>, String> {
        choose(&url.parse().unwrap(), |name| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
        })
    }

    #[test]
    fn the_variable_of_the_scheme_comes_first_and_lower_case_before_upper() {
        for (variables, expected) in [
            ("all_proxy=socks5://a:1 HTTPS_PROXY=http://b:2", Some("http://b:2")),
            ("HTTPS_PROXY=a:1 https_proxy=b:2", Some("http://b:2")),
            ("HTTPS_PROXY=a:1 https_proxy=", None),
            ("http_proxy=a:1", None),
            ("http_proxy=a:1 ALL_PROXY=socks5h://b:2", Some("socks5://b:2")),
            ("https_proxy=http://me:p%40ss@a:1/", Some("http://me:p@ss@a:1")),
        ] {
            let expected = expected.map(|address| Proxy::new(address).unwrap());
            assert_eq!(chosen("https://hub.test", variables), Ok(expected), "{variables}");
        }
        let refusal = chosen("https://hub.test", "HTTPS_PROXY=ftp://me:secret@a").unwrap_err();
        assert!(refusal.contains("HTTPS_PROXY") && !refusal.contains("secret"), "{refusal}");
    }

    #[test]
    fn a_proxy_is_skipped_for_listed_hosts_only() {
        let mirror = "http://hub.mirror.test:8080/path";
        for (url, list, is_skipped) in [
            (mirror, "", false),
            (mirror, "a,", false),
            (mirror, "*", true),
            (mirror, "a,.Mirror.test", true),
            (mirror, "*.mirror.test", true),
            (mirror, "ror.test", false),
            (mirror, "mirror.test:8080", true),
            (mirror, "mirror.test:80", false),
            ("http://[::1]:8080", "::1", true),
        ] {
            let proxy = chosen(url, &format!("all_proxy=a:1 NO_PROXY={list}")).unwrap();
            assert_eq!(proxy.is_none(), is_skipped, "{list}");
        }
    }
}
