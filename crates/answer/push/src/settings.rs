//! Where and how to send, from the user's flags and OpenTelemetry's standard variables.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use stackloom_export::otlp::{Attributes, parse_pairs};
use ureq::http::{HeaderName, HeaderValue, Uri};

const PATH: &str = "/v1development/profiles";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// They are gathered as the user, since sudo passes on neither the variables nor the user's limits
/// on files. They hold secrets, and so are never shown.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub(crate) url: String,
    pub(crate) attributes: Attributes,
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) gzip: bool,
    /// In PEM. These are trusted in place of the system's.
    pub(crate) authorities: Option<String>,
    /// In PEM: a chain of certificates, and its key.
    pub(crate) identity: Option<(String, String)>,
}

struct Variable {
    name: String,
    value: String,
}

impl Variable {
    /// An empty one counts as not set.
    fn named(name: String) -> Option<Self> {
        let value = std::env::var(&name).ok()?.trim().to_string();
        (!value.is_empty()).then_some(Self { name, value })
    }

    fn for_profiles(setting: &str) -> Option<Self> {
        Self::named(format!("OTEL_EXPORTER_OTLP_PROFILES_{setting}"))
    }

    fn for_all_signals(setting: &str) -> Option<Self> {
        Self::named(format!("OTEL_EXPORTER_OTLP_{setting}"))
    }

    fn of(setting: &str) -> Option<Self> {
        Self::for_profiles(setting).or_else(|| Self::for_all_signals(setting))
    }
}

fn read<T>(setting: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    let Some(Variable { name, value }) = Variable::of(setting) else { return Ok(None) };
    parse(&value).map(Some).with_context(|| format!("{name} is wrong"))
}

impl Settings {
    /// `base` is the collector's address. Without it the variables must give one.
    pub fn new(base: Option<&str>, attributes: Attributes) -> Result<Self> {
        let file = |path: &str| {
            std::fs::read_to_string(path).with_context(|| format!("cannot read {path}"))
        };
        let identity = match (read("CLIENT_CERTIFICATE", file)?, read("CLIENT_KEY", file)?) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => {
                bail!("set both OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and …_CLIENT_KEY, or neither")
            }
        };
        let timeout = read("TIMEOUT", |text| {
            Ok(Duration::from_millis(text.parse::<u32>().context("give milliseconds")?.into()))
        })?;
        let gzip = read("COMPRESSION", |text| match &*text.to_lowercase() {
            "gzip" => Ok(true),
            "none" => Ok(false),
            _ => bail!("the choices are gzip and none"),
        })?;
        let url = base.map_or_else(url_from_environment, |base| Ok(with_path(base)))?;
        check_url(&url)?;
        Ok(Self {
            url,
            attributes,
            headers: read("HEADERS", parse_headers)?.unwrap_or_default(),
            timeout: Some(timeout.unwrap_or(DEFAULT_TIMEOUT)).filter(|limit| !limit.is_zero()),
            gzip: gzip.unwrap_or(false),
            authorities: read("CERTIFICATE", file)?,
            identity,
        })
    }

    /// The address without a password or a query, which may hold a token.
    pub fn shown_url(&self) -> String {
        let uri: Uri = self.url.parse().unwrap_or_default();
        let authority = uri.authority().map_or("", |authority| authority.as_str());
        let host = authority.rsplit('@').next().unwrap_or_default();
        format!("{}://{host}{}", uri.scheme_str().unwrap_or_default(), uri.path())
    }
}

/// The protocol goes with the variables' address. Beside another it may be meant for the program.
fn url_from_environment() -> Result<String> {
    read("PROTOCOL", |protocol| {
        let is_spoken = protocol.eq_ignore_ascii_case("http/protobuf");
        ensure!(is_spoken, "only http/protobuf is sent; give --push the collector's HTTP address");
        Ok(())
    })?;
    let whole = Variable::for_profiles("ENDPOINT").map(|variable| variable.value);
    let base = Variable::for_all_signals("ENDPOINT");
    whole
        .or(base.map(|base| with_path(&base.value)))
        .context("--push needs the collector's address, or OTEL_EXPORTER_OTLP_ENDPOINT")
}

fn with_path(base: &str) -> String {
    let (place, query) = base.split_at(base.find('?').unwrap_or(base.len()));
    let place = place.trim_end_matches('/');
    format!("{}{PATH}{query}", place.strip_suffix(PATH).unwrap_or(place))
}

fn check_url(url: &str) -> Result<()> {
    let uri: Uri = url.parse().unwrap_or_default();
    let host = uri.host().unwrap_or_default();
    let ends_with_host = uri.authority().is_some_and(|it| it.as_str().ends_with(host));
    ensure!(
        matches!(uri.scheme_str(), Some("http" | "https"))
            && !host.is_empty()
            && (ends_with_host || uri.port().is_some()),
        "the collector's address must be like http://localhost:4318 or https://HOST"
    );
    Ok(())
}

fn parse_headers(text: &str) -> Result<Vec<(String, String)>> {
    let headers = parse_pairs(text)?;
    for (name, value) in &headers {
        HeaderName::try_from(name)?;
        HeaderValue::try_from(value)?;
    }
    Ok(headers)
}
