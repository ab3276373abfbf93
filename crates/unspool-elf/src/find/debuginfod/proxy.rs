//! Proxies, chosen and spoken to as curl does, and so elfutils.
//!
//! ureq's own choice ignores the scheme of the URL, and takes `no_proxy` for a list of exact names.

use std::env;
use std::net::IpAddr;

use ureq::unversioned::transport::{Buffers, ConnectionDetails, Connector, NextTimeout, Transport};

use super::url::Url;

#[derive(Clone)]
pub(super) struct Proxies {
    http: Option<Url>,
    https: Option<Url>,
    exempt: String,
}

impl Proxies {
    pub fn from_env() -> Self {
        let first = |names: &[&str]| {
            let mut values = names.iter().filter_map(|name| env::var(name).ok());
            values.find(|value| !value.is_empty())
        };
        let proxy = |names: &[&str]| first(names).as_deref().map(Url::new);
        Self {
            // Not `HTTP_PROXY`, which a request's header can set in a CGI program.
            http: proxy(&["http_proxy", "all_proxy", "ALL_PROXY"]),
            https: proxy(&["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]),
            exempt: first(&["no_proxy", "NO_PROXY"]).unwrap_or_default(),
        }
    }

    pub fn for_url(&self, url: &Url) -> Option<&Url> {
        let host = match url.authority().rsplit_once(':') {
            Some((host, port)) if !port.ends_with(']') => host,
            _ => url.authority(),
        };
        let host = host.trim_matches(['[', ']', '.']).to_ascii_lowercase();
        let mut entries = self
            .exempt
            .split([',', ' '])
            .filter(|entry| !entry.is_empty());
        let proxy = if url.scheme() == "https" {
            &self.https
        } else {
            &self.http
        };
        proxy
            .as_ref()
            .filter(|_| !entries.any(|entry| exempts(entry, &host)))
    }
}

/// An entry of `no_proxy` is `*`, a domain with all that is under it, an address or a network.
fn exempts(entry: &str, host: &str) -> bool {
    let Ok(address) = host.parse::<IpAddr>() else {
        let rest = host.strip_suffix(&entry.trim_matches('.').to_ascii_lowercase());
        return entry == "*" || rest.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    };
    let (network, length) = entry.split_once('/').unwrap_or((entry, "128"));
    let differences = match (address, network.parse()) {
        (IpAddr::V4(ours), Ok(IpAddr::V4(theirs))) => {
            u128::from((ours.to_bits()) ^ theirs.to_bits()) << 96
        }
        (IpAddr::V6(ours), Ok(IpAddr::V6(theirs))) => ours.to_bits() ^ theirs.to_bits(),
        _ => return entry == "*",
    };
    length
        .parse()
        .is_ok_and(|length| differences.leading_zeros() >= length)
}

/// Turns `GET /http://host/path` into `GET http://host/path`, which is how a proxy is asked for a
/// plain URL (RFC 9112, section 3.2.2). ureq would ask for a tunnel, and most proxies allow those
/// only to port 443.
#[derive(Debug)]
pub(super) struct AbsoluteForm<T = ()>(pub T);

impl<T: Transport> Connector<T> for AbsoluteForm {
    type Out = AbsoluteForm<T>;

    fn connect(
        &self,
        _: &ConnectionDetails<'_>,
        chained: Option<T>,
    ) -> Result<Option<Self::Out>, ureq::Error> {
        Ok(chained.map(AbsoluteForm))
    }
}

impl<T: Transport> Transport for AbsoluteForm<T> {
    fn buffers(&mut self) -> &mut dyn Buffers {
        self.0.buffers()
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        let output = &mut self.0.buffers().output()[..amount];
        let is_request = output.starts_with(b"GET /http://");
        if is_request {
            output.copy_within("GET /".len().., "GET ".len());
        }
        self.0
            .transmit_output(amount - usize::from(is_request), timeout)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        self.0.await_input(timeout)
    }

    fn is_open(&mut self) -> bool {
        self.0.is_open()
    }

    fn is_tls(&self) -> bool {
        self.0.is_tls()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_proxy_takes_domains_addresses_and_networks() {
        for (entry, host, is_exempt) in [
            ("*", "a.test", true),
            ("*", "::1", true),
            ("Corp.test", "a.corp.test", true),
            (".corp.test", "corp.test", true),
            ("corp.test", "notcorp.test", false),
            ("127.0.0.1", "127.0.0.1", true),
            ("127.0.0.1", "127.0.0.2", false),
            ("127.0.0.0/8", "127.1.2.3", true),
            ("127.0.0.0/16", "127.1.2.3", false),
        ] {
            assert_eq!(super::exempts(entry, host), is_exempt, "{entry} {host}");
        }
    }
}
