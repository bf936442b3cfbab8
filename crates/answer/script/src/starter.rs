//! The script that `-g python` writes.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::Result;
use stackloom_analysis::events::fields;
use stackloom_model::{Fields, Kind, Reader};
use stackloom_perfdata::{PROVIDER, attributes::ATTR};

use crate::{Definition, TableKind, definitions, format_of, handler_fields, handler_name};

const COMMON: [&str; 8] = [
    "event_name",
    "context",
    "common_cpu",
    "common_secs",
    "common_nsecs",
    "common_pid",
    "common_comm",
    "common_callchain",
];

const KEYWORDS: [&str; 35] = [
    "False", "None", "True", "and", "as", "assert", "async", "await", "break", "class", "continue",
    "def", "del", "elif", "else", "except", "finally", "for", "from", "global", "if", "import",
    "in", "is", "lambda", "nonlocal", "not", "or", "pass", "raise", "return", "try", "while",
    "with", "yield",
];

/// Marks can have any number of different fields.
const MAX_FIELDS: usize = 200;

const HEAD: &str = include_str!("starter.py.in");

/// A handler for each type of event in the source.
pub fn starter(mut reader: Reader) -> Result<String> {
    let mut handlers = BTreeMap::<String, (Vec<String>, String)>::new();
    // By type id: the handler of a type that has no format.
    let mut named = Vec::new();
    while let Some((trace, batch)) = reader.next_batch()? {
        for event_type in &batch.definitions.types {
            if let Some(format) = format_of(event_type) {
                let names = handler_fields(&format).into_iter().map(|field| field.0.name).collect();
                handlers.insert(handler_name(event_type), (names, format));
            }
        }
        named.extend(trace.tables.types[named.len()..].iter().map(|event_type| {
            let has_own_handler = event_type.provider != PROVIDER
                && !event_type.is_sample
                && format_of(event_type).is_none()
                && Fields::tagged(&event_type.attributes).get(ATTR).is_none();
            has_own_handler.then(|| handler_name(event_type))
        }));
        // Events of one type can have different fields, and its handler takes them all.
        for event in batch.events.iter().filter(|it| !matches!(it.kind, Kind::Counter { .. })) {
            let Some(name) = &named[event.event_type.index()] else { continue };
            let (known, _) = handlers.entry(name.clone()).or_default();
            for (field, _) in fields(event, batch, &trace.tables) {
                if known.len() < MAX_FIELDS && !known.iter().any(|it| it == field) {
                    known.push(field.into());
                }
            }
        }
    }
    let mut script = HEAD.to_string();
    for (name, (fields, format)) in handlers.iter().filter(|(name, _)| is_identifier(name)) {
        write_handler(&mut script, name, fields, format)?;
    }
    Ok(script)
}

/// Names come from the trace, so only plain ones get into the code.
fn is_identifier(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
}

fn write_handler(script: &mut String, name: &str, fields: &[String], format: &str) -> Result<()> {
    let tables = definitions(format);
    let reserved = ["perf_sample_dict", "show", "flag_str", "symbol_str"];
    let (mut parameters, mut shown) = (Vec::<String>::new(), String::new());
    for field in fields {
        let mut parameter = field.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        if !is_identifier(&parameter) {
            parameter.insert(0, '_');
        }
        let label = parameter.clone();
        while [&KEYWORDS[..], &COMMON, &reserved].concat().contains(&&*parameter)
            || parameters.contains(&parameter)
        {
            parameter.push('_');
        }
        let table = tables.iter().find_map(|definition| match definition {
            Definition::Field { kind, field: with_table, .. } if with_table == field => Some(kind),
            _ => None,
        });
        let value = match table {
            Some(TableKind::Flags) => format!("flag_str(event_name, \"{label}\", {parameter})"),
            Some(TableKind::Symbols) => format!("symbol_str(event_name, \"{label}\", {parameter})"),
            None => parameter.clone(),
        };
        writeln!(shown, "        \"{label}\": {value},")?;
        parameters.push(parameter);
    }
    parameters.push("perf_sample_dict".into());
    writeln!(
        script,
        "\n\ndef {name}(\n    {},\n    {},\n):",
        COMMON.join(", "),
        parameters.join(", ")
    )?;
    Ok(writeln!(script, "    show(event_name, perf_sample_dict, {{\n{shown}    }})")?)
}
