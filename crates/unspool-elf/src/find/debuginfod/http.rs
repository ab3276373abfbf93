//! One HTTP request.

use std::io;
use std::sync::{Arc, LazyLock};

use ureq::http::{HeaderMap, HeaderName, HeaderValue, Response, header};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{Connector, DefaultConnector};
use ureq::{Agent, Body, Error, Proxy, Timeout};

use super::Fault;
use super::proxy::AbsoluteForm;
use super::settings::Settings;
use super::url::Url;

const MAX_REDIRECTS: usize = 10;

/// The system's certificate store, or that of `SSL_CERT_FILE` and `SSL_CERT_DIR`. A machine that
/// has none, as a small container has not, gets Mozilla's list.
static AUTHORITIES: LazyLock<RootCerts> = LazyLock::new(|| {
    let found = rustls_native_certs::load_native_certs().certs;
    if found.is_empty() {
        return RootCerts::WebPki;
    }
    let owned = found
        .iter()
        .map(|der| Certificate::from_der(der).to_owned());
    owned.into()
});

/// Follows redirects here, as each URL has its own proxy.
pub(super) fn get(first: &Url, settings: &Settings) -> Result<Body, Fault> {
    let mut headers = headers(settings).map_err(Fault::Refused)?;
    let mut url = first.clone();
    for _ in 0..=MAX_REDIRECTS {
        if url.origin() != first.origin() {
            headers.remove(header::AUTHORIZATION);
            headers.remove(header::COOKIE);
        }
        let response = request(&url, &headers, settings).map_err(|error| fault(error, settings))?;
        let (status, location) = (response.status(), response.headers().get(header::LOCATION));
        match (status.as_u16(), location.and_then(|to| to.to_str().ok())) {
            (200, _) => return Ok(response.into_body()),
            (300..400, Some(location)) => url = url.redirected(location),
            (404, _) => return Err(Fault::Miss),
            // The server's answer to `X-DEBUGINFOD-MAXSIZE`.
            (406, _) if settings.max_size.is_some() => {
                let why = "it is larger than the limit (HTTP 406)";
                return Err(Fault::Refused(why.to_owned()));
            }
            (408 | 429 | 500.., _) => return Err(Fault::Passing(format!("HTTP {status}"))),
            _ => return Err(Fault::Refused(format!("HTTP {status}"))),
        }
    }
    Err(Fault::Refused(Error::TooManyRedirects.to_string()))
}

/// A line may hold a token, so an error gives only its number.
fn headers(settings: &Settings) -> Result<HeaderMap, String> {
    let mut headers = HeaderMap::new();
    let lines = (1..).zip(settings.headers.as_ref()?.lines());
    for (number, line) in lines.filter(|(_, line)| !line.trim().is_empty()) {
        let added = line.split_once(':').and_then(|(name, value)| {
            let name = HeaderName::try_from(name.trim()).ok()?;
            let value = HeaderValue::try_from(value.trim()).ok()?;
            headers.try_append(name, value).ok()
        });
        added.ok_or(format!(
            "line {number} of DEBUGINFOD_HEADERS_FILE is no header"
        ))?;
    }
    if let Some(limit) = settings.max_size {
        headers
            .try_insert("x-debuginfod-maxsize", limit.into())
            .ok();
    }
    Ok(headers)
}

fn request(url: &Url, headers: &HeaderMap, settings: &Settings) -> Result<Response<Body>, Error> {
    let proxy = settings.proxies.for_url(url);
    let forwarder =
        proxy.filter(|proxy| url.scheme() == "http" && proxy.scheme().starts_with("http"));
    let tunnel = proxy.filter(|_| forwarder.is_none());
    let tunnel = tunnel.map(|proxy| Proxy::new(&proxy.revealed_origin()));
    let tunnel = tunnel.transpose()?;
    if tunnel.is_some() && proxy.is_some_and(|proxy| !proxy.scheme().starts_with("http")) {
        return Err(io::Error::other("only HTTP and HTTPS proxies are supported").into());
    }

    #[allow(deprecated)] // For lack of post-quantum ciphers, which public files do not need.
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider);
    if proxy
        .into_iter()
        .chain([url])
        .any(|url| url.scheme() == "https")
    {
        tls = tls.root_certs(AUTHORITIES.clone());
    }
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(tunnel)
        .max_redirects(0)
        .http_status_as_error(false)
        .user_agent(concat!("unspool/", env!("CARGO_PKG_VERSION")))
        .timeout_resolve(settings.timeout)
        .timeout_connect(settings.timeout)
        .timeout_recv_response(settings.timeout)
        .timeout_per_read(settings.timeout)
        .timeout_global(settings.max_time)
        .build();

    let mut request = match forwarder {
        None => config.new_agent().get(url.as_str()),
        Some(proxy) => {
            let connector = DefaultConnector::new().chain(AbsoluteForm(()));
            let agent = Agent::with_parts(config, connector, DefaultResolver::default());
            let request = agent.get(format!("{}/{url}", proxy.origin()));
            let request = request.header(header::HOST, url.authority());
            proxy
                .authorization()
                .into_iter()
                .fold(request, |request, value| {
                    request.header(header::PROXY_AUTHORIZATION, value)
                })
        }
    };
    if let Some(value) = url.authorization()
        && !headers.contains_key(header::AUTHORIZATION)
    {
        request = request.header(header::AUTHORIZATION, value);
    }
    let add = |request: ureq::RequestBuilder<_>, (name, value)| request.header(name, value);
    headers.iter().fold(request, add).call()
}

fn fault(error: Error, settings: &Settings) -> Fault {
    match (error, settings.timeout, settings.max_time) {
        (Error::Timeout(Timeout::Global), _, Some(limit)) => {
            Fault::Refused(format!("timeout: it took more than the limit of {limit:?}"))
        }
        (Error::Timeout(_), Some(timeout), _) => Fault::Silent(timeout),
        (Error::Io(error), ..) => Fault::Unreachable(error.to_string()),
        (error, ..) => Fault::Unreachable(error.to_string()),
    }
}

/// A server that has begun to answer can be reached.
pub(super) fn fault_of_body(error: io::Error, settings: &Settings) -> Fault {
    match fault(error.into(), settings) {
        Fault::Unreachable(why) => Fault::Passing(why),
        other => other,
    }
}
