use std::process::ExitCode;

use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;

use crate::printing::{stdout, write_json};

/// Print the JSON Schemas from which the Python API's and the viewer's types are generated
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {}

pub fn run(_: Args) -> anyhow::Result<ExitCode> {
    let shapes = serde_json::json!({
        "reports": definitions(stackloom_query::define_answers),
        "viewer": definitions(stackloom_viewer::define_answers),
    });
    write_json(&mut stdout(), &shapes)?;
    Ok(ExitCode::SUCCESS)
}

fn definitions(define: fn(&mut SchemaGenerator)) -> serde_json::Value {
    let mut generator = SchemaSettings::draft2020_12().for_serialize().into_generator();
    define(&mut generator);
    generator.take_definitions(true).into()
}
