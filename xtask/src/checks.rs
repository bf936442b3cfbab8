//! Tests, linters and benchmarks.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::shell::{Venv, cargo, run, stems};

pub fn test_venv() -> Result<Venv> {
    Venv::with("tests/requirements.txt")
}

pub fn test(exhaustive: bool, pytest: &[String]) -> Result<()> {
    let venv = test_venv()?;
    if pytest.is_empty() {
        run(&mut cargo("test --workspace --exclude xtask"))?;
        let shared = std::env::var_os("STACKLOOM_SHARED").unwrap_or("../shared".into());
        if Path::new(&shared).join("corpus").exists() {
            run(&mut cargo("test --workspace --exclude xtask --lib corpus -- --ignored"))?;
        }
    }
    run(Command::new("bash").arg("python/develop.sh"))?;
    run(venv.python("-m pytest").args(exhaustive.then_some("--exhaustive")).args(pytest))
}

pub fn lint() -> Result<()> {
    run(&mut cargo("fmt --all --check"))?;
    run(&mut cargo("clippy --workspace --all-targets -- -D warnings"))?;
    let venv = test_venv()?;
    run(&mut venv.python("-m ruff check"))?;
    run(&mut venv.python("-m ruff format --check"))?;
    run(&mut venv.python("-m mypy"))
}

pub fn bench(mut topics: Vec<String>) -> Result<()> {
    test_venv()?;
    let venv = Venv::with("bench/requirements.txt")?;
    run(&mut cargo("build --release"))?;
    if topics.is_empty() {
        topics = stems("bench", "py")?;
        topics.retain(|topic| topic != "harness");
    }
    for topic in topics {
        println!("\n## {topic}\n");
        run(venv.python("").arg(format!("bench/{topic}.py")))?;
    }
    Ok(())
}
