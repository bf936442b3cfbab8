use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use serde::Serialize;
use serde_json::json;
use stackloom_model::{CaptureKind, printable};
use stackloom_session::{Element, Support};
use stackloom_wprp::{BUILT_IN_PROFILES, Detail, Mode, Profile, ProfileFile};

use crate::printing::{print, say};
use crate::recording::messages::{account, capture_name};
use stackloom_analysis::text::bytes;

/// List profiles, resolved, and what this machine can record of each
#[derive(clap::Args)]
pub struct Args {
    /// A WPR profile file [default: the built-in profiles]
    #[arg(value_name = "FILE.wprp")]
    file: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print the built-in profiles' own text, to start a file from
    #[arg(long, exclusive = true)]
    source: bool,
}

#[derive(Serialize)]
struct Listing<'a> {
    id: &'a str,
    name: &'a str,
    description: &'a str,
    detail: Detail,
    mode: Mode,
    system_keywords: Vec<&'a str>,
    stacks: Vec<&'a str>,
    providers: Vec<serde_json::Value>,
    unsupported: Vec<String>,
    approximated: Vec<String>,
    elements: Vec<Element>,
    capture: CaptureKind,
    buffer_bytes: u64,
    collectors: Vec<serde_json::Value>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.source {
        std::io::stdout().write_all(BUILT_IN_PROFILES.as_bytes())?;
        return Ok(ExitCode::SUCCESS);
    }
    let file = args.file.as_deref().map_or_else(ProfileFile::built_in, ProfileFile::load)?;
    file.warnings.iter().for_each(say);
    let capture = stackloom_session::available_capture();
    let listings: Vec<_> = file.profiles.iter().map(|profile| listing(profile, capture)).collect();
    print(&listings, args.json, |out, listings| {
        writeln!(out, "With the {} capture, which this user has here:", capture_name(capture))?;
        for Listing { id, description, buffer_bytes, elements, .. } in listings {
            writeln!(out, "\n{}  {}", printable(id), printable(description))?;
            writeln!(out, "  buffers: at most {}", bytes(*buffer_bytes))?;
            for line in account(elements, usize::MAX) {
                writeln!(out, "  {}", printable(&line))?;
            }
        }
        Ok(())
    })?;
    Ok(ExitCode::SUCCESS)
}

fn listing(profile: &Profile, capture: CaptureKind) -> Listing<'_> {
    let Profile { id, name, description, detail, mode, plan, .. } = profile;
    let (elements, memory) =
        (stackloom_session::support(plan, capture), stackloom_session::total_memory());
    let [unsupported, approximated] =
        [Support::Unavailable, Support::Approximated].map(|support| {
            let alike = elements.iter().filter(|element| element.support == support);
            let names = alike.map(|Element { kind, name, .. }| match kind.as_str() {
                "stack" => format!("{name} stacks"),
                _ => name.clone(),
            });
            names.collect()
        });
    let providers = plan.providers().into_iter().map(|provider| {
        let mut value = json!(provider);
        value["keywords"] = format!("{:#x}", provider.keywords).into();
        value
    });
    let collectors = plan.collectors.iter().map(|collector| {
        json!({
            "name": collector.name,
            "kind": collector.kind,
            "buffer_kb": collector.buffer_kb,
            "buffer_bytes": collector.buffer_bytes(memory),
            "file_limit": collector.file_limit,
        })
    });
    Listing {
        id,
        name,
        description,
        detail: *detail,
        mode: *mode,
        system_keywords: plan.system_keywords(),
        stacks: plan.stacks(),
        providers: providers.collect(),
        unsupported,
        approximated,
        elements,
        capture,
        buffer_bytes: plan.buffer_bytes(memory),
        collectors: collectors.collect(),
    }
}
