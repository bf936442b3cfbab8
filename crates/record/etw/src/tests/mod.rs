mod capture;
mod plan;
mod session;
mod stand_in;

use std::path::{Path, PathBuf};

use stackloom_wprp::{Mode, Plan, select};

use crate::{Options, SessionPlan};

/// The files of one folder of the corpus, which is no part of the project.
fn corpus(folder: &str, extension: &str) -> Vec<PathBuf> {
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../../shared");
    let shared = std::env::var_os("STACKLOOM_SHARED").map_or_else(beside, PathBuf::from);
    let Ok(entries) = shared.join("corpus").join(folder).read_dir() else {
        eprintln!("skipped: {} has no corpus/{folder}", shared.display());
        return Vec::new();
    };
    let paths = entries.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|own| own == extension)).collect()
}

fn options() -> Options {
    Options { rate: 1000, total_memory: 16 << 30, served_elsewhere: Vec::new() }
}

fn compile(plan: &Plan) -> SessionPlan {
    SessionPlan::compile(plan, &options(), &|_| None)
}

fn default_profile() -> Plan {
    select(&["Default".into()], Mode::File).unwrap().plan
}
