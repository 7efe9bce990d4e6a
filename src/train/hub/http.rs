//! HTTP requests, with deadlines, proxies, the system's certificates, and redirects that keep a token secret.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ureq::http::uri::Authority;
use ureq::http::{HeaderValue, Method, Request, Uri, header};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::settings::{self, Settings};

pub type Response = ureq::http::Response<Body>;

const MAX_REDIRECTS: usize = 10;
const RETRY_PAUSES: [Duration; 4] = {
    let ms = Duration::from_millis;
    [ms(200), ms(400), ms(800), ms(1600)]
};

pub struct Http {
    agent: Agent,
    /// The one origin that is given the token.
    endpoint: Uri,
    authorization: Option<HeaderValue>,
}

/// What to ask for.
pub struct Call<'a> {
    pub method: Method,
    pub url: &'a str,
    /// How long the server may be silent. The whole may take any time.
    pub timeout: Duration,
    /// The first byte that is wanted.
    pub offset: u64,
}

/// The answers to one call.
pub struct Responses {
    redirects: Vec<Response>,
    pub last: Response,
}

impl Responses {
    /// A header of the first response that has it.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.redirects.iter().chain([&self.last]).find_map(|response| header(response, name))
    }
}

impl Http {
    pub fn new(settings: &Settings) -> io::Result<Self> {
        let endpoint = absolute(&settings.endpoint).ok_or_else(|| {
            io::Error::other(format!("HF_ENDPOINT is {:?}, not an HTTP URL", settings.endpoint))
        })?;
        let authorization = settings.token.as_ref().map(|token| format!("Bearer {token}").parse());
        let authorization = authorization.transpose().map_err(|_| {
            io::Error::other("the token of HF_TOKEN or of its file is not one line")
        })?;

        // This reads SSL_CERT_FILE and SSL_CERT_DIR, if they are set.
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots = Vec::from_iter(roots.iter().map(|der| Certificate::from_der(der).to_owned()));
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds in seconds"
        )]
        let cryptography = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::new_with_certs(&roots))
            .unversioned_rustls_crypto_provider(cryptography);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(&settings.user_agent)
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0);
        Ok(Self { agent: config.build().into(), endpoint, authorization })
    }

    /// Follows redirects, up to one that `suffices`. The last status may be any.
    pub fn send(&self, call: &Call, suffices: impl Fn(&Response) -> bool) -> io::Result<Responses> {
        let mut url: Uri = call.url.parse().map_err(io::Error::other)?;
        let mut redirects = Vec::new();
        while redirects.len() <= MAX_REDIRECTS {
            let response = self.send_once(call, &url)?;
            if !response.status().is_redirection() || suffices(&response) {
                return Ok(Responses { redirects, last: response });
            }
            let next = header(&response, "location").and_then(|location| resolve(&url, location));
            url = next.ok_or_else(|| io::Error::other("the hub redirects to no valid URL"))?;
            redirects.push(response);
        }
        Err(io::Error::other(format!("the hub redirects more than {MAX_REDIRECTS} times")))
    }

    fn send_once(&self, call: &Call, url: &Uri) -> io::Result<Response> {
        let mut request = Request::builder().method(&call.method).uri(url);
        let is_the_hub = origin(url) == origin(&self.endpoint);
        if let Some(authorization) = self.authorization.as_ref().filter(|_| is_the_hub) {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        if call.offset > 0 {
            request = request.header(header::RANGE, format!("bytes={}-", call.offset));
        }
        let timeout = Some(call.timeout);
        let request = self
            .agent
            .configure_request(request.body(()).map_err(io::Error::other)?)
            .proxy(proxy_for(url)?)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_send_request(timeout)
            .timeout_recv_response(timeout)
            .timeout_per_read(timeout)
            .build();
        self.agent.run(request).map_err(|cause| {
            // Only the host, because the rest of a signed URL is a secret.
            explain(cause, url.host().unwrap_or_default(), call.timeout)
        })
    }
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Words a failure of the connection to `server`.
pub fn explain(cause: ureq::Error, server: &str, timeout: Duration) -> io::Error {
    if let ureq::Error::Timeout(_) = cause {
        let message = format!("{server} was silent for {} s", timeout.as_secs());
        return io::Error::new(ErrorKind::TimedOut, message);
    }
    let cause = cause.into_io();
    io::Error::new(cause.kind(), format!("the connection to {server} failed: {cause}"))
}

/// Tries again while a server is busy or a connection breaks. Silence has had its time already.
pub fn with_retries<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, ResourceBusy, UnexpectedEof};

    let transient = [ResourceBusy, UnexpectedEof, ConnectionReset, ConnectionAborted, BrokenPipe];
    for pause in RETRY_PAUSES {
        match attempt() {
            Err(cause) if transient.contains(&cause.kind()) => thread::sleep(pause),
            result => return result,
        }
    }
    attempt()
}

/// `ureq` by itself would take any of these variables for any scheme.
fn proxy_for(url: &Uri) -> io::Result<Option<Proxy>> {
    if Proxy::try_from_env().is_some_and(|proxy| proxy.is_no_proxy(url)) {
        return Ok(None);
    }
    let own = match url.scheme_str() {
        Some("https") => ["https_proxy", "HTTPS_PROXY"],
        _ => ["http_proxy", "HTTP_PROXY"],
    };
    for variable in own.into_iter().chain(["all_proxy", "ALL_PROXY"]) {
        if let Some(value) = settings::text(variable) {
            let invalid = |_| io::Error::other(format!("{variable} is not the URL of a proxy"));
            return Proxy::new(&value).map(Some).map_err(invalid);
        }
    }
    Ok(None)
}

fn absolute(url: &str) -> Option<Uri> {
    url.parse().ok().filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")))
}

fn origin(url: &Uri) -> (Option<&str>, Option<&Authority>) {
    (url.scheme_str(), url.authority())
}

/// Where a `Location` header points, in the answer to a request for `base`.
fn resolve(base: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (base.scheme_str()?, base.authority()?);
    if location.starts_with("//") {
        absolute(&format!("{scheme}:{location}"))
    } else if location.starts_with('/') {
        absolute(&format!("{scheme}://{authority}{location}"))
    } else {
        let (folder, _) = base.path().rsplit_once('/')?;
        absolute(location)
            .or_else(|| absolute(&format!("{scheme}://{authority}{folder}/{location}")))
    }
}
