//! The `--label KEY=VALUE` of OTLP profiles.

use anyhow::Result;
use stackloom_export::otlp::{Attributes, attributes_from_environment};

use crate::printing::wrong_call;

pub fn parse(labels: &[String]) -> Result<Attributes> {
    let parse = |label: &String| match label.split_once('=') {
        Some((key, value)) if !key.is_empty() => Ok((key.into(), value.into())),
        _ => Err(wrong_call("--label takes KEY=VALUE, such as service.name=shop")),
    };
    labels.iter().map(parse).collect()
}

/// The labels override OpenTelemetry's variables.
pub fn with_environment(labels: &[String]) -> Result<Attributes> {
    let labels = parse(labels)?;
    Ok(attributes_from_environment()?.into_iter().chain(labels).collect())
}
