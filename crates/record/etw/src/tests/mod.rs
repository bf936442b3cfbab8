mod capture;
mod plan;
mod session;
mod stand_in;

use std::path::{Path, PathBuf};

use stackloom_wprp::{Mode, Plan, select};

use crate::{Options, SessionPlan};

/// The files of one folder of the corpus, which is no part of the project. The tests that call
/// this are ignored by default, and `cargo xtask test` runs them where the corpus is.
fn corpus(folder: &str, extension: &str) -> Vec<PathBuf> {
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../../shared");
    let shared = std::env::var_os("STACKLOOM_SHARED").map_or_else(beside, PathBuf::from);
    let entries = shared.join("corpus").join(folder).read_dir().expect("the corpus is there");
    let paths = entries.map(|entry| entry.unwrap().path());
    let paths: Vec<_> =
        paths.filter(|path| path.extension().is_some_and(|own| own == extension)).collect();
    assert!(!paths.is_empty(), "corpus/{folder} has no .{extension} file");
    paths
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
