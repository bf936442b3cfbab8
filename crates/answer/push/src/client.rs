//! One request to the collector, and what its answer means.

use std::io::Write;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::CertifiedKey;
use stackloom_model::printable;
use ureq::http::{Response, Uri};
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem};
use ureq::{Agent, Body};

use crate::Settings;

const PROTOBUF: &str = "application/x-protobuf";
const USER_AGENT: &str = concat!("stackloom/", env!("CARGO_PKG_VERSION"));
/// The specification forbids a retry after any other status.
const RETRIED_STATUSES: [u16; 4] = [429, 502, 503, 504];
const MAX_RESPONSE_BYTES: u64 = 4 << 20;
const MAX_MESSAGE_CHARACTERS: usize = 200;

pub enum Outcome {
    Accepted {
        rejected_profiles: u64,
        warning: Option<String>,
    },
    Refused {
        error: String,
    },
    /// It is worth another try.
    Unavailable {
        error: String,
        retry_after: Option<Duration>,
    },
}

pub struct Client {
    agent: Agent,
    url: String,
    headers: Vec<(String, String)>,
    gzip: bool,
}

impl Client {
    pub fn new(settings: &Settings) -> Result<Self> {
        let uri: Uri = settings.url.parse()?;
        let mut config = Agent::config_builder()
            .user_agent(USER_AGENT)
            .timeout_global(settings.timeout)
            .http_status_as_error(false)
            // Profiles and credentials go to the address that the user gave, and to no other.
            .max_redirects(0);
        if is_loopback(uri.host().unwrap_or_default()) {
            config = config.proxy(None);
        }
        let tls = tls(settings, uri.scheme_str() == Some("https"))?;
        Ok(Self {
            agent: config.tls_config(tls).build().into(),
            url: settings.url.clone(),
            headers: settings.headers.clone(),
            gzip: settings.gzip,
        })
    }

    pub fn post(&self, body: &[u8]) -> Outcome {
        match self.exchange(body) {
            Ok(response) => interpret(response),
            Err(error) => Outcome::Unavailable {
                error: format!("cannot reach the collector: {error}"),
                retry_after: None,
            },
        }
    }

    fn exchange(&self, body: &[u8]) -> Result<Response<Body>, ureq::Error> {
        let mut request = self.agent.post(&self.url).content_type(PROTOBUF);
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        if !self.gzip {
            return request.send(body);
        }
        let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
        packed.write_all(body)?;
        request.header("Content-Encoding", "gzip").send(&packed.finish()?)
    }
}

fn is_loopback(host: &str) -> bool {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.is_loopback())
}

fn tls(settings: &Settings, is_https: bool) -> Result<TlsConfig> {
    let authorities = match &settings.authorities {
        Some(pem) => certificates(pem).context("OTEL_EXPORTER_OTLP_CERTIFICATE is wrong")?,
        None => {
            let found = rustls_native_certs::load_native_certs().certs;
            ensure!(
                !is_https || !found.is_empty(),
                "this system trusts no certificates\n\
                 Install ca-certificates, or set OTEL_EXPORTER_OTLP_CERTIFICATE."
            );
            found.iter().map(|der| Certificate::from_der(der).to_owned()).collect()
        }
    };
    #[allow(deprecated, reason = "the post-quantum provider takes minutes to build")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let identity = settings.identity.as_ref().map(|(chain, key)| {
        let chain =
            certificates(chain).context("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE is wrong")?;
        check_key(&chain, key, &provider).context("OTEL_EXPORTER_OTLP_CLIENT_KEY is wrong")?;
        anyhow::Ok(ClientCert::new_with_certs(&chain, PrivateKey::from_pem(key.as_bytes())?))
    });
    Ok(TlsConfig::builder()
        .unversioned_rustls_crypto_provider(provider.clone())
        .root_certs(RootCerts::new_with_certs(&authorities))
        .client_cert(identity.transpose()?)
        .build())
}

/// Otherwise a key that does not fit its certificate would show only at the first request.
fn check_key(chain: &[Certificate], key: &str, provider: &CryptoProvider) -> Result<()> {
    let chain = chain.iter().map(|certificate| certificate.der().to_vec().into()).collect();
    CertifiedKey::from_der(chain, PrivateKeyDer::from_pem_slice(key.as_bytes())?, provider)?;
    Ok(())
}

fn certificates(pem: &str) -> Result<Vec<Certificate<'static>>> {
    let mut found = Vec::new();
    for item in parse_pem(pem.as_bytes()) {
        if let PemItem::Certificate(certificate) = item? {
            found.push(certificate);
        }
    }
    ensure!(!found.is_empty(), "the file holds no certificate in PEM");
    Ok(found)
}

fn interpret(mut response: Response<Body>) -> Outcome {
    let status = response.status();
    let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
    let retry_after = header("Retry-After").and_then(parse_retry_after);
    let is_protobuf = header("Content-Type").is_some_and(|kind| kind.starts_with(PROTOBUF));
    let body = response.body_mut().with_config().limit(MAX_RESPONSE_BYTES).read_to_vec();
    let body = body.unwrap_or_default();
    if status.is_success() {
        let partial = ExportResponse::decode(&body[..]).unwrap_or_default().partial_success;
        let rejected_profiles = partial.rejected_profiles.try_into().unwrap_or(0);
        let warning = (rejected_profiles > 0 || !partial.error_message.is_empty())
            .then(|| explained("the collector took a request in part", &partial.error_message));
        return Outcome::Accepted { rejected_profiles, warning };
    }
    let message = match is_protobuf {
        true => RpcStatus::decode(&body[..]).unwrap_or_default().message,
        false => String::from_utf8_lossy(&body).into(),
    };
    let error = explained(&format!("the collector answered {status}"), &message);
    match RETRIED_STATUSES.contains(&status.as_u16()) {
        true => Outcome::Unavailable { error, retry_after },
        false => Outcome::Refused { error },
    }
}

/// It is a number of seconds, or a date.
fn parse_retry_after(text: &str) -> Option<Duration> {
    let until_date =
        || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(until_date)
}

fn explained(what: &str, message: &str) -> String {
    let message: String = message.trim().chars().take(MAX_MESSAGE_CHARACTERS).collect();
    if message.is_empty() { what.into() } else { format!("{what}: {}", printable(&message)) }
}

#[derive(Message)]
struct ExportResponse {
    #[prost(message, required, tag = 1)]
    partial_success: PartialSuccess,
}

#[derive(Message)]
struct PartialSuccess {
    #[prost(int64, tag = 1)]
    rejected_profiles: i64,
    #[prost(string, tag = 2)]
    error_message: String,
}

/// `google.rpc.Status`, the body of a failure.
#[derive(Message)]
struct RpcStatus {
    #[prost(string, tag = 2)]
    message: String,
}
