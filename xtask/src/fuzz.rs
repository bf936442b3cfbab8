//! Builds the targets in fuzz/ with libFuzzer, and runs them.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{cargo, root, run, stems};

const FOUND: &str = "target/fuzz/found";
/// An input of 16 KB that passes one of these is a fault.
const LIMITS: [&str; 4] =
    ["-max_len=16384", "-timeout=10", "-rss_limit_mb=1500", "-print_final_stats=1"];

pub fn fuzz(target: Option<String>, seconds: u32, replay: Option<PathBuf>) -> Result<()> {
    let mut names = stems("fuzz/src/targets", "rs")?;
    if let Some(target) = target {
        ensure!(names.contains(&target), "the targets are {}", names.join(", "));
        names = vec![target];
    }
    let mut build = cargo("build --workspace --bin stackloom-fuzz -F stackloom-fuzz/libfuzzer");
    run(build.env("RUSTC_WORKSPACE_WRAPPER", root().join("fuzz/instrument.sh")))?;
    std::fs::create_dir_all(FOUND)?;
    for name in names {
        let (mut fuzzer, corpus) =
            (Command::new("target/debug/stackloom-fuzz"), format!("target/fuzz/corpus/{name}"));
        fuzzer.env("FUZZ_TARGET", &name).args(LIMITS);
        if let Some(input) = &replay {
            return run(fuzzer.env("RUST_BACKTRACE", "1").arg(input));
        }
        std::fs::create_dir_all(&corpus)?;
        fuzzer.arg(format!("-max_total_time={seconds}"));
        fuzzer.arg(format!("-artifact_prefix={FOUND}/{name}-"));
        run(fuzzer.env("FUZZ_CORPUS", &corpus).arg(&corpus))?;
    }
    Ok(())
}
