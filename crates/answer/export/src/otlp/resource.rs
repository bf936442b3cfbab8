//! The attributes that say where a profile comes from.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use percent_encoding::percent_decode_str;
use stackloom_model::ProcessLabels;

const SERVICE_NAME: &str = "service.name";

pub type Attributes = BTreeMap<String, String>;

/// Those of OpenTelemetry's standard variables.
pub fn attributes_from_environment() -> Result<Attributes> {
    let variable = |name| std::env::var(name).unwrap_or_default();
    let pairs = parse_pairs(&variable("OTEL_RESOURCE_ATTRIBUTES"));
    let mut attributes = Attributes::from_iter(pairs.context("OTEL_RESOURCE_ATTRIBUTES is wrong")?);
    let service = variable("OTEL_SERVICE_NAME");
    if !service.is_empty() {
        attributes.insert(SERVICE_NAME.into(), service);
    }
    Ok(attributes)
}

/// Reads `key=value,…` with percent-encoding. An error quotes nothing, since it may be a secret.
pub fn parse_pairs(text: &str) -> Result<Vec<(String, String)>> {
    let decode = |text: &str| anyhow::Ok(percent_decode_str(text.trim()).decode_utf8()?.into());
    let parse = |pair: &str| {
        let (key, value) = pair.split_once('=').unwrap_or_default();
        ensure!(!key.trim().is_empty(), "write KEY=VALUE pairs with commas between them");
        Ok((decode(key)?, decode(value)?))
    };
    text.split(',').filter(|pair| !pair.trim().is_empty()).map(parse).collect()
}

/// What the user has `chosen` overrides the rest, and an empty value removes an attribute.
pub fn describe(
    host: &str,
    process_name: &str,
    labels: &ProcessLabels,
    chosen: &Attributes,
) -> Attributes {
    let unit = labels.systemd_unit.strip_suffix(".service");
    let found = [
        (SERVICE_NAME, unit.unwrap_or(process_name)),
        ("host.name", host),
        ("container.id", &labels.container_id),
    ];
    let mut attributes = Attributes::from(found.map(|(key, value)| (key.into(), value.into())));
    attributes.extend(chosen.clone());
    attributes.retain(|_, value| !value.is_empty());
    attributes.entry(SERVICE_NAME.into()).or_insert_with(|| "unknown_service".into());
    attributes
}
